"""One pass for what histograms cannot say: which channels hold the large values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from calib.data.batching import Batch
from calib.data.padding import token_mask, without_padding
from calib.graph.model import Model
from calib.progress import progress_bar
from calib.quantize.steps.algorithm import Context
from calib.runtime.runner import stacked_by_shape

# One batch's peaks and energies, and its number of positions.
_Summary = tuple[np.ndarray, np.ndarray, int]


@dataclass(frozen=True)
class ChannelStats:
    """`peaks` has a row for each batch. `energies` are the sums of squares over all `positions`."""

    peaks: np.ndarray
    energies: np.ndarray
    positions: int


def measure_channels(
    model: Model, axes: Mapping[str, int], context: Context, samples: int
) -> dict[str, ChannelStats]:
    """For each tensor in `axes`, which says where its channels are."""
    run = context.device.runner(model, list(axes), resident=True)

    def measure(batches: list[Batch]) -> Iterator[tuple[_Summary, ...]]:
        feeds = [batch.feeds for batch in batches]
        results, masks = run.together(feeds), list(map(token_mask, feeds))
        columns = (_summaries([each[name] for each in results], axis, masks) for name, axis in axes.items())
        return zip(*columns, strict=True)

    rows, count = [], context.data.count_for(samples)
    with progress_bar("Measuring channels", count, unit="batches") as advance:
        for row in context.device.map_stacks(measure, range(count), context.data.__getitem__):
            rows.append(row)
            advance(1)
    columns = (zip(*column, strict=True) for column in zip(*rows, strict=True))
    return {
        name: ChannelStats(np.array(peaks), np.array(energies, np.float64).sum(0), sum(positions))
        for name, (peaks, energies, positions) in zip(axes, columns, strict=True)
    }


def _summaries(arrays: list[np.ndarray], axis: int, masks: list[np.ndarray | None]) -> Iterator[_Summary]:
    if axis == -1:
        pairs = zip(arrays, map(without_padding, arrays, masks), strict=True)
        arrays = [real if real.ndim > 1 else array for array, real in pairs]
    for stack in stacked_by_shape(arrays):
        count, *shape = stack.shape
        before, after = math.prod(shape[:axis]), math.prod(shape[axis:][1:])
        blocks = stack.astype(np.float32, copy=False).reshape(count, before, shape[axis], after)
        peaks = np.maximum(blocks.max((1, 3), initial=0), -blocks.min((1, 3), initial=0))
        energies = np.einsum("sacb,sacb->sc", blocks, blocks)
        yield from zip(np.asarray(peaks), np.asarray(energies), repeat(before * after))
