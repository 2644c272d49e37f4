"""Chooses each tensor's range by what its rounding and its clipping do to the model's outputs.

The plain methods weigh an error the same whatever its kind. The model does not: rounding errors average out,
while clipping always pulls one way and hits the values that matter. Two probes on a few samples measure the
weight of each, and the histogram of all the samples says how much of each any range would cause.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from calib.graph.patterns.layers import Edge
from calib.graph.queries import name_of
from calib.heap import trim_heap
from calib.progress import progress_bar
from calib.quantize.plan.plan import Plan, value_at
from calib.quantize.plan.spec import Spec
from calib.quantize.steps.algorithm import Candidate, Context
from calib.quantize.steps.histograms import count_values
from calib.quantize.steps.probe import PROBE_SAMPLES, Prober
from calib.stats.histogram import Histogram

# Some of the probes' samples are the extreme ones: only they can show what clipping rare values does.
_EXTREME_SAMPLES = 4
_SAMPLES_TO_SHORTLIST = 16
# Sixteen candidates an octave, from the peak down to a 65,536th of it.
_FRACTIONS = 2.0 ** -np.arange(0, 16, 1 / 16)
# The clipping probe causes this many times the error of the rounding probe, so that it stands out.
_CLIPPING_DEPTH = 4
# A few samples can neither show that clipping is harmless, nor measure a weight beyond this.
_CLIPPING_WEIGHTS = (1 / 8, 256)
# A tensor with less than this share of the mean tensor's noise keeps the range that it has.
_NEGLIGIBLE = 0.1
_MOST_REFINED = 3
_MOST_HALVINGS = 12
_NEIGHBOURS = (0.8, 1.06, 1.25)
# The best of several tries on a few samples is often luck, so a try must win by this much.
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class _Family:
    """Edges that share a scale, and their histograms over the prober's samples and over all."""

    prober: Prober
    edges: Sequence[Edge]
    spec: Spec
    probed: Histogram
    whole: Histogram

    def noise_at(self, range_: float) -> float:
        return float(self._noises_at(range_).sum())

    @cached_property
    def rounding_noise(self) -> float:
        """The outputs' noise with nothing clipped, or 0 where that cannot be told."""
        noise = self.noise_at(self.probed.peak) if self.probed.peak else 0
        return noise if noise < np.inf else 0

    @cached_property
    def weights(self) -> tuple[float, float]:
        """The outputs' noise for a unit of mean squared error from rounding, and from clipping."""
        ranges = self.probed.peak * _FRACTIONS
        rounding, clipping = self._errors(self.probed, ranges)
        deep = np.argmax(clipping >= min(_CLIPPING_DEPTH * rounding[0], clipping[-1]))
        of_rounding = self.rounding_noise / rounding[0]
        of_clipping = (self.noise_at(ranges[deep]) - of_rounding * rounding[deep]) / clipping[deep]
        return of_rounding, of_rounding * float(np.clip(of_clipping / of_rounding, *_CLIPPING_WEIGHTS))

    @property
    def saw_the_extremes(self) -> bool:
        return self.probed.peak >= 0.75 * self.whole.peak

    def predicted_best(self) -> float:
        """Clipping passes for milder than rounding only if the probes have met the values that it would hit."""
        ranges, (of_rounding, of_clipping) = self.whole.peak * _FRACTIONS, self.weights
        rounding, clipping = self._errors(self.whole, ranges)
        of_clipping = of_clipping if self.saw_the_extremes else max(self.weights)
        return float(ranges[np.argmin(of_rounding * rounding + of_clipping * clipping)])

    def measured_best(self) -> float:
        """Tries ranges outright, which finds what no histogram shows, such as outliers that nothing reads."""
        noises = cache(self._expected_noises)

        def is_better(range_: float, rival: float, errors: float) -> bool:
            gains = noises(rival) - noises(range_)
            return bool(gains.sum() > errors * gains.std() * np.sqrt(len(gains)))

        start, predicted = self.spec.range, self.predicted_best()
        found = predicted if is_better(predicted, start, 0) else start
        if not self.saw_the_extremes:
            return found
        for _ in range(_MOST_HALVINGS):
            if not is_better(found / 2, found, _STANDARD_ERRORS):
                break
            found /= 2
        for range_ in [found * factor for factor in _NEIGHBOURS if found != start]:
            found = range_ if is_better(range_, found, _STANDARD_ERRORS) else found
        return found

    def _expected_noises(self, range_: float) -> np.ndarray:
        """The few samples miss the rare large values, or have too many. The histograms say by how much."""
        noises = self._noises_at(range_)
        seen, usual = (self._errors(each, np.array([range_]))[1][0] for each in (self.probed, self.whole))
        weight = min(self.weights[1], noises.sum() / seen) if seen else self.weights[1]
        return noises + weight * (usual - seen) / len(noises)

    def _errors(self, histogram: Histogram, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return errors_by_range(histogram, ranges, self.spec.format.largest)

    def _noises_at(self, range_: float) -> np.ndarray:
        trim_heap()  # Each probe has a session of its own, and the last one's memory is not reused.
        return self.prober.losses(Plan(dict.fromkeys(self.edges, Spec.for_range(self.spec.format, range_))))


def range_search(candidate: Candidate, context: Context, most: int = 8, samples: int = 128) -> Candidate:
    """Probes are costly, so only `most` ranges get any: those whose tensors have the most error of their own."""
    model, plan, data = candidate.model, candidate.plan, context.data
    attention = {edge for layer in plan.layers if layer.block for edge in layer.inputs}
    tensors = {
        edge: name
        for edge, spec in plan.activations.items()
        if spec.format.is_uniform
        and edge not in attention
        and (name := name_of(value_at(model, edge))) not in model.blocked
    }
    if not tensors:
        return candidate
    members: dict[Spec, list[Edge]] = {}
    for edge in tensors:
        members.setdefault(plan.specs[edge], []).append(edge)

    def histogram_of(spec: Spec, histograms: Mapping[str, Histogram]) -> Histogram:
        return sum((histograms[name] for name in {tensors[edge] for edge in members[spec]}), Histogram())

    def most_doubtful(histograms: Mapping[str, Histogram]) -> dict[Spec, list[Edge]]:
        errors = {spec: _own_error(spec, histogram_of(spec, histograms)) for spec in members}
        # What enters a head is mostly background, which its Sigmoid ignores, and it is cheap to probe.
        last = [
            spec
            for spec in members
            if any(tensors[edge] in context.validation.sqnr.tensors for edge in members[spec])
        ]
        return {
            spec: members[spec]
            for spec in (*sorted(errors, key=errors.__getitem__, reverse=True)[:most], *last)
        }

    def counted(names: Collection[str], batches: Sequence[int]) -> tuple[dict[str, Histogram], np.ndarray]:
        found = count_values(context.device, model, names, data, batches)
        context.validation.tidy()
        return found

    context.validation.tidy()
    few = range(data.count_for(_SAMPLES_TO_SHORTLIST))
    members = most_doubtful(context.histograms or counted(dict.fromkeys(tensors.values()), few)[0])
    suspects = dict.fromkeys(tensors[edge] for edges in members.values() for edge in edges)
    whole, peaks = counted(suspects, range(data.count_for(samples)))
    whole = dict(context.histograms or whole)
    chosen = _extreme_batches(
        peaks, *map(data.count_for, (PROBE_SAMPLES - _EXTREME_SAMPLES, _EXTREME_SAMPLES))
    )
    # They are counted before the prober holds its sessions, and again only if it has no memory for some.
    probed, _ = counted(suspects, chosen)
    prober = Prober(model, context.objective, (data[index] for index in chosen))
    if len(prober.batches) < len(chosen):
        probed, _ = counted(suspects, chosen[: len(prober.batches)])
    ranges = _best_ranges(
        [
            _Family(prober, edges, spec, histogram_of(spec, probed), histogram_of(spec, whole))
            for spec, edges in members.items()
        ]
    )
    moved = {
        spec: Spec.for_range(spec.format, range_) for spec, range_ in ranges.items() if range_ != spec.range
    }
    if not moved:
        return candidate
    return replace(
        candidate, plan=plan.with_specs({edge: moved.get(spec, spec) for edge, spec in plan.specs.items()})
    )


def _best_ranges(families: Sequence[_Family]) -> Mapping[Spec, float]:
    noises, ranges = [], {}
    with progress_bar("Choosing ranges", 2 * len(families), unit="steps") as advance:
        for family in families:
            noises.append(family.rounding_noise)
            advance(1)
        for rank, index in enumerate(np.argsort(noises, kind="stable")[::-1]):
            if noises[index] > _NEGLIGIBLE * np.mean(noises):
                family = families[index]
                ranges[family.spec] = (
                    family.measured_best() if rank < _MOST_REFINED else family.predicted_best()
                )
            advance(1)
    return ranges


def _own_error(spec: Spec, histogram: Histogram) -> float:
    """The error that `spec` makes in a tensor, over its signal."""
    if not histogram.peak:
        return 0
    rounding, clipping = errors_by_range(histogram, np.array([spec.range, 0]), spec.format.largest)
    return float((rounding[0] + clipping[0]) / clipping[1]) if clipping[1] else 0


def _extreme_batches(peaks: np.ndarray, given: int, more: int) -> list[int]:
    """The first `given` batches, and up to `more` that bring the tensors nearest to their peaks.

    The extreme ones lead, in case there is not memory for all.
    """
    finite = np.nan_to_num(peaks, posinf=0)
    reach = (finite / np.maximum(finite.max(0), np.finfo(float).tiny)) ** 2
    chosen = list(range(min(given, len(reach))))
    for _ in range(min(more, len(reach) - len(chosen))):
        gains = np.maximum(reach - reach[chosen].max(0), 0).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
    return chosen[::-1]


def errors_by_range(histogram: Histogram, ranges: np.ndarray, levels: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean squared error from rounding, and that from clipping, at each range."""
    values, counts = histogram.magnitudes()
    shares = counts / histogram.total
    share, first, second = (np.append(0, np.cumsum(shares * values**power)) for power in (0, 1, 2))
    noise = (ranges / levels) ** 2 / 12
    # A value that rounds to zero loses no more than itself.
    small, inside = (np.searchsorted(values, limit, "right") for limit in (np.sqrt(noise), ranges))
    rounding = second[small] + (share[inside] - share[small]) * noise
    share, first, second = (sums[-1] - sums[inside] for sums in (share, first, second))
    return rounding, np.maximum(second - 2 * ranges * first + ranges**2 * share, 0)
