"""Moved to `calib.runtime.resources`."""

from calib.runtime.resources import blas_threads, within_threads  # noqa: F401
