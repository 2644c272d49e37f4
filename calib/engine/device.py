"""Where the arithmetic happens."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from calib.engine.cpu import Cpu
from calib.engine.job import DeviceCounter, Job
from calib.engine.resources import usable_cores
from calib.errors import CalibError, notify
from calib.model.inputs import Feeds
from calib.model.model import Model

DEVICES = ("auto", "cpu", "cuda")


class Forward(Protocol):
    """A model on a device. Any number of threads may call it."""

    def __call__(self, feeds: Feeds) -> Feeds: ...

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        """The results of a call for each pass, sooner where the device can run them at once."""


class Device(Protocol):
    @property
    def name(self) -> str:
        """Its kind and whatever else decides the last bits of an activation."""

    @property
    def batch(self) -> int:
        """How many samples to give a runner `together`."""

    def runner(self, model: Model, outputs: Sequence[str]) -> Forward: ...

    def minkowski(self, a: NDArray[Any], b: NDArray[Any], p: float) -> NDArray[np.float64]:
        """The distance between each pair of samples along axis 0."""

    def counter(self, job: Job) -> DeviceCounter: ...


def choose_device(name: str = "auto", threads: int | None = None) -> Device:
    if name not in DEVICES:
        raise CalibError(f"There is no device '{name}'. Choose one of: {', '.join(DEVICES)}.")
    if threads is not None and threads < 1:
        raise CalibError(f"threads is {threads}. Give 1 or more, or leave it out to use every core.")
    threads = threads or usable_cores()
    if name == "cpu":
        return Cpu(threads)
    try:
        return _open_cuda(threads)
    except CalibError as error:
        if name == "cuda":
            raise CalibError(f"--device cuda: {error} Or pass --device cpu.") from error
        notify(f"Using the CPU. {error}", expected=not _has_driver())
        return Cpu(threads)


def _open_cuda(threads: int) -> Device:
    if not _has_driver():
        raise CalibError("No NVIDIA driver is installed, so there is no GPU to use.")
    from calib.engine.cuda.device import open_cuda

    return open_cuda(threads)


def _has_driver() -> bool:
    """Asked first, since importing PyTorch only to hear no takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
