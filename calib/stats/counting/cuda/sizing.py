"""How many forward passes go into one stack."""

from calib.runtime.cuda.steps import Schedule
from calib.stats.counting.job import Job

# With this many values for each step, the GPU is slower than its launches. A deeper stack would only take memory.
_BUSY_VALUES_PER_STEP = 2**24
_MAX_DEPTH = 256
# Four for the value, and as much again for a convolution's workspace.
_BYTES_PER_VALUE = 8


def depth_for(job: Job, schedule: Schedule, sizes: dict[str, int], free_bytes: int) -> int:
    """`sizes` has the number of values in each tensor of one pass."""
    peak_values = schedule.liveness.peak({name: sizes.get(name, 0) for name in schedule.stacked})
    fitting = (job.memory or free_bytes // 2) // (_BYTES_PER_VALUE * peak_values or 1)
    if job.batch_size:
        return max(min(job.batch_size // (job.model.batch or 1), fitting), 1)
    values = sum(sizes.get(name, 0) for name in schedule.stacked)
    busy = _BUSY_VALUES_PER_STEP * max(len(schedule.steps), 1) // (values or 1)
    # A power of two, so that a little more or less free memory seldom changes the batches.
    return 2 ** (max(min(busy, fitting, _MAX_DEPTH), 1).bit_length() - 1)
