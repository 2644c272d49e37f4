"""Moved to `rows`."""

from calib.table.formats.rows import entry  # noqa: F401
