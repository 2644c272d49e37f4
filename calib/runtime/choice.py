"""Chooses the device that `--device` asks for."""

import ctypes

from calib.errors import CalibError, notify
from calib.runtime.cuda.opening import DRIVER_LIBRARY, open_context
from calib.runtime.device import Device
from calib.runtime.memory import Budget
from calib.runtime.resources import usable_cores
from calib.runtime.workload import Workload

DEVICES = ("auto", "cpu", "cuda")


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
        raise CalibError(f"threads is {threads}. Give 1 or more, or leave it out to use every core.")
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
                f"calib cannot use --device cuda. {error} To run on the CPU, pass --device cpu."
            ) from error
        notify(f"Using the CPU. {error}", expected=not _has_driver())
        return Device(threads, budget)


def _open_cuda(threads: int, memory: Budget) -> Device:
    if not _has_driver():
        raise CalibError("No NVIDIA driver is installed, so there is no GPU to use.")
    cuda = open_context()
    from calib.runtime.cuda.gpu import Gpu  # It imports PyTorch, which only now is known to be there.

    return Gpu(cuda, threads, memory)


def _has_driver() -> bool:
    """Asked first, since importing PyTorch only to hear no takes seconds."""
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True
