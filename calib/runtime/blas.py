"""Holds NumPy's and SciPy's linear algebra to the threads that a job may use.

BLAS starts a thread for each core of the host, whatever `--threads` or a container's quota allows, and they spin
after every call.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from calib.runtime.resources import usable_cores

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def blas_threads(most: int) -> AbstractContextManager[object]:
    """For the libraries that are loaded by now. A lower limit of the user's own stays."""
    if not 0 < most < (os.cpu_count() or 1):
        return nullcontext()
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas")
    return libraries.limit(limits=min([most, *(each["num_threads"] for each in libraries.info())]))


def within_threads(job: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A decorator for a function that takes the keyword `threads`."""

    @wraps(job)
    def limited(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        threads: Any = kwargs.get("threads")
        with blas_threads(threads or usable_cores()):
            return job(*args, **kwargs)

    return limited
