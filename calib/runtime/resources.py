"""The cores and the memory that a job may use, inside a container or a Slurm job too."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, wraps
from numbers import Real
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import joblib
import psutil
from threadpoolctl import ThreadpoolController

from calib.errors import CalibError
from calib.graph.inputs import Feeds

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# More gains no accuracy, and a fixed default gives every large machine the same result.
_ENOUGH_TO_KEEP = 2**29
# Python 3.12 starts with a few hundred frozen objects. A program that calls `gc.freeze` has many thousands.
_FROZEN_BY_PYTHON = 2000
_is_freezing = ContextVar("is_freezing", default=False)


def usable_cores() -> int:
    return int(joblib.cpu_count())


def blas_threads(most: int) -> AbstractContextManager[Any]:
    """Limits the BLAS libraries that are loaded by now. A lower limit of the user's own stays.

    BLAS starts a thread for each core of the host, whatever a container's quota, and they spin after every call.
    """
    libraries = ThreadpoolController().select(user_api="blas")
    return libraries.limit(
        limits=min([max(int(most), 1), *(each["num_threads"] for each in libraries.info())])
    )


def within_threads(job: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Holds BLAS to the keyword `threads` of the decorated function."""

    @wraps(job)
    def limited(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        threads: Any = kwargs.get("threads")
        with blas_threads(threads or usable_cores()):
            return job(*args, **kwargs)

    return limited


def usable_memory() -> int:
    """The machine's, or the lowest limit on this process's control group and its parents."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return int(min(limits))


@dataclass(frozen=True)
class Budget:
    """Bytes for samples and activations. The model's weights come on top. `stated` is the user's own figure."""

    stated: int | None = None

    def __post_init__(self) -> None:
        if self.stated is not None and not (isinstance(self.stated, Real) and self.stated > 0):
            raise CalibError(f"memory is {self.stated!r}. Give a number of bytes, such as 4 * 2**30.")

    @cached_property
    def total(self) -> int:
        """For the forward passes that run at one time."""
        return int(self.stated or usable_memory() // 2)

    @property
    def samples(self) -> int:
        """For decoded samples that many passes will read."""
        return self._to_keep // 4

    @property
    def activations(self) -> int:
        """For tensors that are kept, so that the layers before them need not run again."""
        return self._to_keep // 2

    @property
    def outputs(self) -> int:
        """For the float model's outputs, with which every candidate is compared."""
        return self._to_keep // 4

    @property
    def _to_keep(self) -> int:
        return self.total if self.stated else min(self.total, _ENOUGH_TO_KEEP)


def bytes_in(tensors: Feeds) -> int:
    """ONNX Runtime returns a sequence as a list, of arrays or of maps."""
    items = (item for each in tensors.values() for item in (each if isinstance(each, list) else [each]))
    return sum(item.nbytes if hasattr(item, "nbytes") else sys.getsizeof(item) for item in items)


@contextmanager
def quick_collections() -> Iterator[None]:
    """Hide from the garbage collector all that exists already. Walking the imported modules takes 0.1 s each time."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        # The host program has frozen objects of its own, and unfreezing is all or nothing.
        yield
        return
    gc.freeze()
    token = _is_freezing.set(True)
    try:
        yield
    finally:
        _is_freezing.reset(token)
        gc.unfreeze()


def hide_new_imports() -> None:
    """Inside `quick_collections`, hide what has come since it began."""
    if _is_freezing.get():
        gc.freeze()


def return_freed_memory() -> None:
    """Graphs hold cycles, so a discarded one keeps its weights until the collector runs."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps what is freed between long-lived blocks."""
    if hasattr(psutil, "heap_trim"):  # musl has none.
        psutil.heap_trim()
