"""Moved to `calib.runtime.device`."""

from calib.runtime.device import Runner, stacked_by_shape  # noqa: F401
