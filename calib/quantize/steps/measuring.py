"""Measures a candidate's tensors, as histograms or channel by channel, and leaves out a text model's padding."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from calib.data.batching import Batch
from calib.data.padding import token_mask, without_padding
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.patterns.attention import find_attention
from calib.graph.queries import name_of
from calib.progress import progress_bar
from calib.runtime.device import Device, stacked_by_shape
from calib.stats.counting.counter import counters_on
from calib.stats.histogram import Histogram

# Where Q, K transposed, the probabilities and V have their tokens. A head may be as long as a sentence.
_TOKEN_AXES = ([-2], [-1], [-2], [-2])
# One batch's peaks and energies, and its number of positions.
_Summary = tuple[np.ndarray, np.ndarray, int]


@dataclass(frozen=True)
class ChannelStats:
    """`peaks` has a row for each batch. `energies` are the sums of squares over all `positions`."""

    peaks: np.ndarray
    energies: np.ndarray
    positions: int


def is_padded(model: Model, batches: Sequence[Batch]) -> bool:
    takes_text = any("mask" in spec.name.lower() for spec in model.inputs)
    return takes_text and any(token_mask(batch.feeds) is not None for batch in batches)


def count_values(
    device: Device, model: Model, tensors: Collection[str], batches: Sequence[Batch]
) -> dict[str, Histogram]:
    run = device.runner(model, list(tensors), resident=True)
    axes = {
        name_of(value): along
        for block in find_attention(model.ir.graph)
        for value, along in zip(block.operands, _TOKEN_AXES, strict=True)
    }

    def real_values(batch: Batch, results: Feeds) -> Feeds:
        mask = token_mask(batch.trimmed(batch.feeds))
        return {
            name: without_padding(array, mask, axes.get(name))
            for name, array in batch.trimmed(results).items()
        }

    def values_in(stack: list[Batch]) -> list[list[Feeds]]:
        return [list(map(real_values, stack, run.together([batch.feeds for batch in stack])))]

    counters = {name: counters_on(device) for name in tensors}
    with progress_bar("Counting values", len(batches), unit="batches") as advance:
        for results in device.map_stacks(values_in, range(len(batches)), batches.__getitem__):
            for name in tensors:
                for stack in stacked_by_shape(each[name] for each in results):
                    counters[name].add(stack.reshape(len(stack), stack.size // len(stack)))
            advance(len(results))
    return {name: counters.pop(name).histogram() for name in tensors}


def measure_channels(
    device: Device, model: Model, axes: Mapping[str, int], batches: Sequence[Batch]
) -> dict[str, ChannelStats]:
    """For each tensor in `axes`, which says where its channels are."""
    run = device.runner(model, list(axes), resident=True)

    def measure(stack: list[Batch]) -> Iterator[tuple[_Summary, ...]]:
        feeds = [batch.feeds for batch in stack]
        results, masks = run.together(feeds), list(map(token_mask, feeds))
        columns = (_summaries([each[name] for each in results], axis, masks) for name, axis in axes.items())
        return zip(*columns, strict=True)

    rows, count = [], len(batches)
    with progress_bar("Measuring channels", count, unit="batches") as advance:
        for row in device.map_stacks(measure, range(count), batches.__getitem__):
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
