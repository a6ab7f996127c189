"""The append-only record of datasets, versions, gates and releases."""
