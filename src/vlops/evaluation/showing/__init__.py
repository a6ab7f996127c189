"""Showing results to people: as pictures, as a page, and as files for other tools."""
