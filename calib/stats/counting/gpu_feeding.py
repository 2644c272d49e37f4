"""Gathers forward passes into stacks of a depth that fills the GPU, and uploads each stack."""

from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from calib.data.feeder import Feeder
from calib.data.preprocess import Preprocess
from calib.graph.inputs import Feeds
from calib.runtime.cuda.context import CudaContext, as_tensor, torch_dtype
from calib.runtime.cuda.steps import Schedule
from calib.stats.counting.gpu_decoding import PIXELS
from calib.stats.counting.job import CountingJob, Pass

Stack = Sequence[Pass]

# With this many values for each step, the GPU is slower than its launches. A deeper stack would only take memory.
_BUSY_VALUES_PER_STEP = 2**24
_MAX_DEPTH = 256
# Four for the value, and as much again for a convolution's workspace.
_BYTES_PER_VALUE = 8


def size_of(each: Pass) -> int:
    return max(sum(array.size for array in each.feeds.values()), 1)


class Stacker:
    """Holds passes back until enough have the same shapes and go to the same histograms."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[Pass]] = {}
        self._held = 0

    def add(self, each: Pass, capacity: int) -> Stack | None:
        """A stack holds up to `capacity` input values, so one of larger images holds fewer."""
        kind = (each.half, each.copies, *((name, x.shape, x.dtype) for name, x in each.feeds.items()))
        stack = self._waiting.setdefault(kind, [])
        stack.append(each)
        self._held += size_of(each)
        if (len(stack) + 1) * size_of(each) > capacity:
            return self._take(kind)
        # Images of many sizes may never fill a stack.
        return self.take_fullest() if self._held > 4 * capacity else None

    def take_fullest(self) -> Stack | None:
        if not self._waiting:
            return None
        return self._take(max(self._waiting, key=lambda kind: len(self._waiting[kind])))

    def _take(self, kind: Hashable) -> Stack:
        stack = self._waiting.pop(kind)
        self._held -= len(stack) * size_of(stack[0])
        return stack


class Uploader:
    """8-bit images are uploaded as they are, at a quarter of the size, and are normalised on the GPU."""

    def __init__(self, cuda: CudaContext, feeder: Feeder) -> None:
        self._cuda, self._feeder = cuda, feeder
        self._levels: dict[int, Tensor] = {}

    def on_gpu(self, stack: Stack) -> dict[str, Tensor]:
        feeds = {name: self._cuda.upload([each.feeds[name] for each in stack]) for name in stack[0].feeds}
        return self._normalised(feeds[PIXELS]) if PIXELS in feeds else feeds

    def on_host(self, each: Pass) -> Feeds:
        """The same feeds, as the CPU makes them."""
        if PIXELS not in each.feeds:
            return each.feeds
        name = self._feeder.image.spec.name
        return {
            name: np.concatenate([self._feeder.normalised(pixels)[name] for pixels in each.feeds[PIXELS]])
        }

    def _normalised(self, pixels: Tensor) -> dict[str, Tensor]:
        image, recipe = self._feeder.image, self._feeder.preprocess
        assert isinstance(recipe, Preprocess)
        levels = self._levels_for(pixels.shape[-1])
        planes = self._cuda.kernels.to_planes(pixels.flatten(0, 1), levels, swap=recipe.bgr)
        values = planes.unflatten(0, pixels.shape[:2])
        if image.axes.endswith("C"):
            values = values.movedim(2, -1)
        if "C" not in image.axes:
            values = values.squeeze(2)
        return {image.spec.name: values.to(torch_dtype(image.spec.dtype))}

    def _levels_for(self, channels: int) -> Tensor:
        """What the CPU makes of each level in each channel."""
        if channels not in self._levels:
            ramp = np.tile(np.arange(256, dtype=np.uint8)[:, np.newaxis], (1, 1, channels))
            (made,) = self._feeder.normalised(ramp).values()
            levels = (
                made.reshape(256, -1).T if self._feeder.image.axes.endswith("C") else made.reshape(-1, 256)
            )
            self._levels[channels] = as_tensor(levels.astype(np.float32, order="C")).to(self._cuda.device)
        return self._levels[channels]


def depth_for(job: CountingJob, schedule: Schedule, sizes: dict[str, int], free_bytes: int) -> int:
    """`sizes` has the number of values in each tensor of one pass."""
    peak_values = schedule.liveness.peak({name: sizes.get(name, 0) for name in schedule.stacked})
    fitting = (job.memory or free_bytes // 2) // (_BYTES_PER_VALUE * peak_values or 1)
    if job.batch_size:
        return max(min(job.batch_size // (job.model.batch or 1), fitting), 1)
    values = sum(sizes.get(name, 0) for name in schedule.stacked)
    busy = _BUSY_VALUES_PER_STEP * max(len(schedule.steps), 1) // (values or 1)
    # A power of two, so that a little more or less free memory seldom changes the batches.
    return 2 ** (max(min(busy, fitting, _MAX_DEPTH), 1).bit_length() - 1)
