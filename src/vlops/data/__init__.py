"""Reading, checking, splitting and storing labelled data."""
