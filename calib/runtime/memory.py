"""Moved to `calib.runtime.resources`."""

from calib.runtime.resources import Budget, bytes_in  # noqa: F401
