"""Gating, promoting and rolling back versions."""
