"""Counts the values of a candidate's tensors, leaving out a text model's padding."""

from collections.abc import Collection, Sequence
from typing import cast

import numpy as np

from calib.data.batching import Batch
from calib.data.padding import token_mask, without_padding
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.patterns.attention import find_attention
from calib.graph.queries import name_of
from calib.progress import progress_bar
from calib.runtime.device import Device
from calib.runtime.runner import stacked_by_shape
from calib.stats.counting.collect import collect
from calib.stats.counting.counter import counters_on
from calib.stats.counting.derivation import derivations_for
from calib.stats.histogram import Histogram
from calib.stats.records import Provenance
from calib.stats.statistics import Statistics

# Where Q, K transposed, the probabilities and V have their tokens. A head may be as long as a sentence.
_TOKEN_AXES = ([-2], [-1], [-2], [-2])


def statistics_of(model: Model, device: Device, batches: Sequence[Batch]) -> Statistics:
    """Of every float tensor."""
    is_text = any("mask" in spec.name.lower() for spec in model.inputs)
    if not is_text or all(token_mask(batch.feeds) is None for batch in batches):
        feeds = (batch.trimmed(batch.feeds) for batch in batches)
        # A device in place of its name keeps the GPU from checking the model a second time.
        return collect(model, feeds, device=cast(str, device), memory=device.memory.stated)
    derivations = derivations_for(model, derive=False)
    tensors = [name for name in derivations.measured if name in model.activations]
    histograms, _ = count_values(device, model, tensors, batches, range(len(batches)))
    halves = histograms, dict.fromkeys(histograms, Histogram())
    return Statistics(derivations.tensors(histograms), halves, Provenance(model.name, model.sha256, "", ()))


def count_values(
    device: Device, model: Model, tensors: Collection[str], batches: Sequence[Batch], indices: Sequence[int]
) -> tuple[dict[str, Histogram], np.ndarray]:
    """The histograms of `tensors` over the batches at `indices`, and their peaks, with one row a batch."""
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
    peaks: dict[str, list[float]] = {name: [] for name in tensors}
    with progress_bar("Counting values", len(indices), unit="batches") as advance:
        for results in device.map_stacks(values_in, indices, batches.__getitem__):
            for name in tensors:
                for stack in stacked_by_shape(each[name] for each in results):
                    counters[name].add(rows := stack.reshape(len(stack), stack.size // len(stack)))
                    peaks[name] += np.maximum(rows.max(1, initial=0), -rows.min(1, initial=0)).tolist()
            advance(len(results))
    return {name: counters.pop(name).histogram() for name in tensors}, np.array([*peaks.values()], float).T
