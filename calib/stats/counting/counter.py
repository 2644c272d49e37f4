"""Opens the counter that suits a device."""

from typing import TYPE_CHECKING, cast

from calib.runtime.device import Device
from calib.stats.counting.cpu import CpuCounter
from calib.stats.counting.job import CountingJob
from calib.stats.counting.kernel import Counters

if TYPE_CHECKING:
    from calib.runtime.cuda.gpu import Gpu
    from calib.stats.counting.gpu import CudaCounter, GpuCounters


def counters_on(device: Device) -> "Counters | GpuCounters":
    """One tensor's running count, for arrays that are on `device`."""
    if type(device) is Device:
        return Counters()
    from calib.stats.counting.gpu import GpuCounters

    return GpuCounters(cast("Gpu", device).cuda)


def counter_on(device: Device, job: CountingJob) -> "CpuCounter | CudaCounter":
    if type(device) is Device:
        return CpuCounter(job, device.threads)
    # These import PyTorch, which takes seconds.
    from calib.stats.counting.gpu import CudaCounter

    return CudaCounter(cast("Gpu", device), job)
