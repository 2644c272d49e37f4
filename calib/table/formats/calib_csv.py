"""Moved to `rows`."""

from calib.table.formats.rows import as_cell, csv_text  # noqa: F401
