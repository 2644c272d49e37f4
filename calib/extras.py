"""Moved to `calib.errors`."""

from calib.errors import require  # noqa: F401
