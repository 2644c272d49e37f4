"""`--method auto`: a table whose ranges are chosen by their measured effect, when it is used as a cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib.data.batch_stream import BatchStream
from calib.data.sample import Sample
from calib.graph.model import Model
from calib.graph.patterns.layers import find_layers
from calib.graph.queries import name_of
from calib.judge.rules import Rules, labelled
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.plan import Plan, value_at
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import prepare
from calib.quantize.reference import Reference
from calib.quantize.steps.algorithm import Candidate, Context
from calib.quantize.steps.range_search import range_search
from calib.quantize.steps.validation import Score, Validation
from calib.runtime.blas import blas_threads
from calib.runtime.dataset import Dataset, shuffled
from calib.runtime.device import Device
from calib.runtime.resources import quick_collections
from calib.stats.methods.method import METHODS
from calib.stats.statistics import Statistics

SAMPLES = 32
# All methods are tried on the first few samples, and only the best of them on the rest.
_TRIAL_SAMPLES, _FINALISTS = 8, 2
_RANGES_PROBED = 3


@dataclass(frozen=True)
class Measured:
    """The scales that did best. They started from those of `method`, and `moved` of them were then changed."""

    scales: Mapping[str, float]
    method: str
    moved: int
    samples: int
    scores: Mapping[str, Score]

    def to_dict(self) -> dict[str, Any]:
        """`results` has the figures of `auto`, and of the plain methods that were run on all the samples."""
        results = {name: score.figures for name, score in self.scores.items()}
        return {
            "samples": self.samples,
            "based_on": self.method,
            "ranges_moved": self.moved,
            "results": results,
        }


class Sampling(BatchStream):
    """A stream that keeps a random few of the samples that pass through it, since a pipe cannot be read again."""

    def __init__(self, stream: BatchStream) -> None:
        vars(self).update(vars(stream))
        self.kept: list[Sample] = []

    def samples(self, **options: Any) -> Iterator[Sample]:
        random = np.random.default_rng(0)
        self.kept.clear()
        for seen, sample in enumerate(super().samples(**options), start=1):
            if seen <= SAMPLES:
                self.kept.append(sample)
            elif (slot := random.integers(seen)) < SAMPLES:
                self.kept[slot] = sample
            yield sample


@quick_collections()
def measure_on(
    model: Model, stream: Sampling, statistics: Statistics, lines: Sequence[str], device: Device
) -> Measured:
    """For `run`, once `stream` has been counted. The table is to have `lines`."""
    kept = shuffled(stream.kept)  # Taken first, since looking for labels starts another pass.
    fitted, rules = labelled(model, stream, None, Rules())
    data = Dataset(device, model, fitted, kept, device.memory.samples)
    prepared = prepare(Reference(model, [data[0].feeds]))
    validation = Validation(device, model, data, replace(rules, box_labels=None))
    every = {method: statistics.table(method, quantize_head=True) for method in METHODS}
    tables = {method: {name: table[name] for name in lines} for method, table in every.items()}
    context = Context(device, data, validation.objective, validation, statistics.histograms)
    with blas_threads(device.threads):
        return _best_of(prepared.model, tables, context)


def moved_ranges(model: Model, cache: Plan, context: Context) -> dict[str, float]:
    """New scales for the few tensors of `cache` whose ranges are the least certain."""
    searched = range_search(Candidate(model, cache), context, _RANGES_PROBED, SAMPLES).plan
    return {
        name_of(value_at(model, edge)): float(spec.scales)
        for edge, spec in searched.activations.items()
        if not math.isclose(spec.range, cache.specs[edge].range)
    }


def _best_of(model: Model, tables: Mapping[str, Mapping[str, float]], context: Context) -> Measured:
    """Entropy's table is scored in any case, for the user to compare with."""
    layers, validation = find_layers(model.ir.graph), context.validation
    plans = {method: place_as_cache(model, layers, scales) for method, scales in tables.items()}
    trial, whole = map(context.data.count_for, (_TRIAL_SAMPLES, SAMPLES))
    losses = {
        method: validation.score(simulated(model, plans[method]), trial).losses.sum() for method in plans
    }
    finalists = sorted(losses, key=losses.__getitem__)[:_FINALISTS]
    scores = {
        method: validation.score(simulated(model, plans[method]), whole)
        for method in dict.fromkeys([*finalists, "entropy"])
    }
    method = min(scores, key=lambda each: scores[each].losses.sum())
    best, moved = scores[method], moved_ranges(model, plans[method], context)
    changed = place_as_cache(model, layers, {**tables[method], **moved})
    if moved and (score := validation.score(simulated(model, changed), whole)).beats(best):
        best = score
    else:
        moved = {}
    samples = sum(len(validation.batches[index].samples) for index in range(len(best.losses)))
    return Measured({**tables[method], **moved}, method, len(moved), samples, {"auto": best, **scores})
