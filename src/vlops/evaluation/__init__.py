"""Scoring a bundle on a dataset."""
