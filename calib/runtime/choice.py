"""Chooses a device. `auto` estimates from the size of the job whether the GPU would finish it sooner."""

import ctypes
import math
from dataclasses import dataclass

from calib.data.batching import batched
from calib.data.dataset import Dataset
from calib.errors import CalibError, notify, option
from calib.graph.model import Model
from calib.graph.shapes import multiply_adds_of, tensor_shapes
from calib.runtime.cuda.opening import DRIVER_LIBRARY, open_context
from calib.runtime.device import Device
from calib.runtime.resources import Budget, hide_new_imports, usable_cores

DEVICES = ("auto", "cpu", "cuda")

# Measured on a Xeon beside an H100. They are constants, so that a command always picks the same device.
_CPU_SECONDS_PER_MAC = 2.5e-11
_CPU_SECONDS_PER_VALUE = 1e-9
_GPU_SECONDS_PER_PASS = 5e-4
_GPU_START_SECONDS = 4


@dataclass(frozen=True)
class Workload:
    """So many forward `passes` of `model` for each of `samples` from `dataset`, or for each that it has."""

    model: Model
    dataset: Dataset
    passes: int = 1
    samples: int | None = None

    def is_faster_on_gpu(self, threads: int) -> bool:
        """A job of unknown size, such as a pipe, is taken to be large."""
        if self.dataset.count is None or (seconds := self._seconds_per_pass()) is None:
            return True
        passes = self.passes * min(self.samples or self.dataset.count, self.dataset.count)
        return passes * seconds / threads > _GPU_START_SECONDS + passes * _GPU_SECONDS_PER_PASS

    def _seconds_per_pass(self) -> float | None:
        """On one core, for one sample of the first one's size."""
        try:
            (batch,) = batched(
                [self.dataset.feeder.decode(next(self.dataset.samples()))], self.model.batch or 1
            )
        except (CalibError, StopIteration):  # The job itself reports that.
            return None
        shapes = tensor_shapes(self.model, batch.feeds)
        macs = sum(multiply_adds_of(node, shapes) or 0 for node in self.model.ir.graph)
        values = sum(math.prod(shapes.get(name, ())) for name in self.model.activations)
        return (macs * _CPU_SECONDS_PER_MAC + values * _CPU_SECONDS_PER_VALUE) / batch.size


def choose_device(
    device: str | Device = "auto",
    threads: int | None = None,
    memory: int | None = None,
    workload: Workload | None = None,
) -> Device:
    """With `auto`, the GPU if it works and would finish `workload` sooner than the CPU."""
    if isinstance(device, Device):
        return device
    if device not in DEVICES:
        raise CalibError(f"There is no device '{device}'. Choose one of: {', '.join(DEVICES)}.")
    if threads is not None and threads < 1:
        raise CalibError(
            f"{option('threads')} is {threads}. Give 1 or more, or leave it out to use every core."
        )
    threads, budget = threads or usable_cores(), Budget(memory)
    if device == "cpu":
        return Device(threads, budget)
    if device == "auto" and workload and _has_driver() and not workload.is_faster_on_gpu(threads):
        notify("Using the CPU, which should finish a job this small sooner than the GPU.", expected=True)
        return Device(threads, budget)
    try:
        return _open_cuda(threads, budget)
    except CalibError as error:
        if device == "cuda":
            raise CalibError(
                f"calib cannot use the GPU. {error} To run on the CPU, set {option('device')} to cpu."
            ) from error
        notify(f"Using the CPU. {error}", expected=not _has_driver())
        return Device(threads, budget)


def _open_cuda(threads: int, memory: Budget) -> Device:
    if not _has_driver():
        raise CalibError("No NVIDIA driver is installed, so there is no GPU to use.")
    cuda = open_context()
    from calib.runtime.cuda.gpu import Gpu  # It imports PyTorch, which only now is known to be there.

    hide_new_imports()
    return Gpu(cuda, threads, memory)


def _has_driver() -> bool:
    """Asked first, since importing PyTorch only to hear no takes seconds."""
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True
