"""Preprocessing settings from the files that users already have: one module per kind of file."""
