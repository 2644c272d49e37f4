"""How many cores and how much memory this process may use, inside a container or a Slurm job too."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calib.heap import trim_heap

_ASSUMED_MEMORY = 8 * 2**30
# Python 3.12 starts with a few hundred frozen objects. A program that calls `gc.freeze` has many thousands.
_FROZEN_BY_PYTHON = 2000


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (math.ceil(quota / period) for quota, period in _control_group_limits("cpu.max"))
    return min([cores, *quotas])


def usable_memory() -> int:
    physical = _ASSUMED_MEMORY
    with suppress(AttributeError, ValueError, OSError):
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for (limit,) in _control_group_limits("memory.max"))])


def _control_group_limits(name: str) -> list[tuple[int, ...]]:
    """The numbers in that file of this process's control group and of its parents, where any are set."""
    limits = []
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):
                limits.append(tuple(map(int, Path("/sys/fs/cgroup", group, name).read_text().split())))
    return limits


@contextmanager
def quick_collections() -> Iterator[None]:
    """Hide from the garbage collector all that exists already. Walking the imported modules takes 0.1 s each time."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        # The host program has frozen objects of its own, and unfreezing is all or nothing.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def return_freed_memory() -> None:
    """Graphs hold cycles, so a discarded one keeps its weights until the collector runs."""
    gc.collect()
    trim_heap()
