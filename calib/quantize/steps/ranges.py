"""Chooses the ranges that cause the most loss by trying others, and measuring what each does to the outputs.

A method weighs every error alike, and the model does not. In one tensor the outliers are what matters, and in the next
nothing reads them, while a range that holds them rounds all else to zero. No histogram can tell the two apart.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from calib.graph.patterns.layers import Edge
from calib.graph.queries import name_of
from calib.progress import progress_bar
from calib.quantize.plan.plan import Plan, value_at
from calib.quantize.plan.spec import Spec
from calib.quantize.steps.measuring import count_values
from calib.quantize.steps.probe import Part, Prober
from calib.quantize.steps.step import Candidate, Context, Step, Trial
from calib.stats.histogram import Histogram
from calib.stats.methods.method import Method

# Probes are costly, so only the ranges that cause the most loss get any.
_MOST_SUSPECTS = 64
# A range is left alone if it causes less than this share of the loss, or of a good model's.
_NEGLIGIBLE = 0.03
# A rewritten model's tensors are counted again, on so many samples.
_SAMPLES_TO_COUNT = 128
_METHODS = [Method(name) for name in ("mse", "entropy", "minmax")]
# From the best of the methods' ranges, the search goes on by this factor while that helps.
_STRIDE, _MOST_STRIDES = 1.4, 12
# It does so only for a loss of so many times the negligible.
_WORTH_STRIDES = 4
# The best of several tries on a few samples is often luck, so a try must win by this much.
_STANDARD_ERRORS, _LEAST_GAIN = 1.5, 0.1
# Beyond this loss the outputs are noise, and a model with one fault fewer does not look any better.
_RUINED = 10


def best_range(
    start: float, histogram: Histogram, losses_at: Callable[[float], np.ndarray], negligible: float = 0
) -> float:
    """`losses_at` gives each sample's loss with a range. The search ends early if their sum is `negligible`."""
    tried = {start: losses_at(start)}

    def better(rival: float, range_: float) -> float:
        if any(abs(math.log(range_ / each)) < math.log(_STRIDE) / 3 for each in tried):
            return rival
        tried[range_] = losses_at(range_)
        old, new = (np.nan_to_num(tried[each], posinf=1e9) for each in (rival, range_))
        gains = old - new
        is_sure = gains.sum() > _STANDARD_ERRORS * gains.std() * math.sqrt(len(gains))
        return range_ if gains.sum() > (_LEAST_GAIN if is_sure else 0.5) * old.sum() else rival

    found = start
    for method in _METHODS:
        if tried[found].sum() > negligible:
            found = better(found, method.threshold(histogram))
    if tried[found].sum() <= _WORTH_STRIDES * negligible:
        return found
    for factor in (1 / _STRIDE, _STRIDE):
        for _ in range(_MOST_STRIDES):
            if (stepped := better(found, min(found * factor, histogram.peak))) == found:
                break
            found = stepped
    return found


def _search_ranges(candidate: Candidate, context: Context) -> Candidate:
    model = candidate.model
    movable = context.target.movable(candidate)
    losses = context.survey(candidate) if movable else {}
    negligible = _NEGLIGIBLE * min(1, sum(losses.values()))
    if not (suspects := _suspects(movable, losses, negligible)):
        return candidate
    tensors = {spec: {name_of(value_at(model, edge)) for edge in edges} for spec, edges in suspects.items()}
    names, histograms = sorted(set().union(*tensors.values())), context.histograms
    if model is not context.target.model or not histograms.keys() >= set(names):
        histograms = count_values(context.device, model, names, context.data.first(_SAMPLES_TO_COUNT))

    moved: dict[Edge, Spec] = {}
    with progress_bar("Choosing", len(suspects), unit="ranges") as advance:
        for spec, edges in suspects.items():
            histogram = sum((histograms[name] for name in tensors[spec]), Histogram())
            losses_at = partial(_losses, context.prober(model), spec, edges)
            best = best_range(spec.range, histogram, losses_at, negligible) if histogram.peak else spec.range
            if best != spec.range:
                moved |= dict.fromkeys(edges, Spec.for_range(spec.format, best))
            advance(1)
    return context.target.with_specs(candidate, moved) if moved else candidate


def _losses(prober: Prober, spec: Spec, edges: list[Edge], range_: float) -> np.ndarray:
    return prober.losses(Plan(dict.fromkeys(edges, Spec.for_range(spec.format, range_))))


def _suspects(
    movable: Mapping[Edge, Spec], losses: Mapping[Part, float], negligible: float
) -> Mapping[Spec, list[Edge]]:
    """The ranges of the parts that cause the most loss, each with all the edges that share it."""
    # A part that the survey did not take apart has several ranges, among which its loss is shared.
    shares: dict[Spec, float] = {}
    for part, loss in losses.items():
        specs = dict.fromkeys(movable[edge] for edge in part.edges if edge in movable)
        for spec in specs:
            shares[spec] = shares.get(spec, 0) + loss / len(specs)
    worst = sorted(
        (spec for spec in shares if shares[spec] > negligible), key=shares.__getitem__, reverse=True
    )
    return {spec: [edge for edge in movable if movable[edge] is spec] for spec in worst[:_MOST_SUSPECTS]}


def _is_kept(new: Trial, old: Trial, _: Context) -> bool:
    return new.beats(old) or old.loss > _RUINED


RANGES = Step("ranges", _search_ranges, _is_kept, fewest_samples=4, is_repair=True)
