"""Moved to `calib.runtime.choice`."""

from calib.runtime.choice import Workload  # noqa: F401
