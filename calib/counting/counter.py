"""Opens the counter that suits a device."""

from typing import TYPE_CHECKING, cast

from calib.counting.counters import Counters
from calib.counting.cpu import CpuCounter
from calib.counting.job import Job
from calib.runtime.device import Device

if TYPE_CHECKING:
    from calib.counting.cuda.counter import CudaCounter, GpuCounters
    from calib.runtime.cuda.gpu import Gpu


def counters_on(device: Device) -> "Counters | GpuCounters":
    """One tensor's running count, for arrays that are on `device`."""
    if type(device) is Device:
        return Counters()
    from calib.counting.cuda.counter import GpuCounters

    return GpuCounters(cast("Gpu", device).cuda)


def counter_on(device: Device, job: Job) -> "CpuCounter | CudaCounter":
    if type(device) is Device:
        return CpuCounter(job, device.threads)
    # These import PyTorch, which takes seconds.
    from calib.counting.cuda.counter import CudaCounter

    return CudaCounter(cast("Gpu", device), job)
