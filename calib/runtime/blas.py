"""Holds NumPy's and SciPy's linear algebra to the threads that a job may use.

BLAS starts a thread for each core of the host, whatever `--threads` or a container's quota allows, and they spin
after every call.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from threading import Lock
from typing import Any, ParamSpec, TypeVar

from calib.runtime.resources import usable_cores

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A limit holds for the whole process, so the last job to end lifts them all.
_limits, _jobs, _lock = ExitStack(), 0, Lock()


@contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """For the libraries that are loaded by now. A lower limit of the user's own stays."""
    global _jobs
    if not 1 <= most < (os.cpu_count() or 1):
        yield
        return
    from threadpoolctl import ThreadpoolController

    with _lock:
        libraries = ThreadpoolController().select(user_api="blas")
        lowest = min([int(most), *(each["num_threads"] for each in libraries.info())])
        _limits.enter_context(libraries.limit(limits=lowest))
        _jobs += 1
    try:
        yield
    finally:
        with _lock:
            _jobs -= 1
            if not _jobs:
                _limits.close()


def within_threads(job: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A decorator for a function that takes the keyword `threads`."""

    @wraps(job)
    def limited(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        threads: Any = kwargs.get("threads")
        with blas_threads(threads or usable_cores()):
            return job(*args, **kwargs)

    return limited
