"""Moved to `calib.runtime.resources`."""

from calib.runtime.resources import trim_heap  # noqa: F401
