"""Chooses each tensor's range by what its rounding and its clipping do to the model's outputs.

The plain methods weigh an error the same whatever its kind. The model does not: rounding errors average out,
while clipping always pulls one way and hits the values that matter. Two probes on a few samples measure the
weight of each, and the histogram of all the samples says how much of each any range would cause.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calib.graph.patterns.layers import Edge
from calib.graph.queries import name_of
from calib.progress import progress_bar
from calib.quantize.plan.plan import Plan, value_at
from calib.quantize.plan.spec import Spec
from calib.quantize.steps.measuring import count_values
from calib.quantize.steps.probe import Prober
from calib.quantize.steps.step import Candidate, Context, Step
from calib.stats.histogram import Histogram

# Probes are costly, so only the ranges that cause the most loss get any, and fewer still get many.
_MOST_MOVED, _MOST_REFINED = 16, 4
# A part with less than this share of the loss keeps the ranges that it has.
_NEGLIGIBLE = 0.01
# A rewritten model's tensors are counted again, on so many samples.
_SAMPLES_TO_COUNT = 128
# Sixteen candidates an octave, from the peak down to a 65,536th of it.
_FRACTIONS = 2.0 ** -np.arange(0, 16, 1 / 16)
# The clipping probe causes this many times the error of the rounding probe, so that it stands out.
_CLIPPING_DEPTH = 4
# A few samples can neither show that clipping is harmless, nor measure a weight beyond this.
_CLIPPING_WEIGHTS = (1 / 8, 256)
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
        noises = self._expected_noises

        def is_better(range_: float, rival: float, errors: float) -> bool:
            gains = noises(rival) - noises(range_)
            return bool(gains.sum() > errors * gains.std() * np.sqrt(len(gains)))

        start, predicted = self.spec.range, self.predicted_best()
        found = predicted if is_better(predicted, start, 0) else start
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
        return self.prober.losses(Plan(dict.fromkeys(self.edges, Spec.for_range(self.spec.format, range_))))


def _search_ranges(candidate: Candidate, context: Context) -> Candidate:
    model, movable = candidate.model, context.target.movable(candidate)
    if not (suspects := _suspects(candidate, context, movable)):
        return candidate
    tensors = {spec: {name_of(value_at(model, edge)) for edge in edges} for spec, edges in suspects.items()}
    names, prober = sorted(set().union(*tensors.values())), context.prober(model)
    probed = count_values(context.device, model, names, prober.batches)
    whole = context.histograms
    if model is not context.target.model or not whole.keys() >= set(names):
        whole = count_values(context.device, model, names, context.data.first(_SAMPLES_TO_COUNT))

    moved: dict[Edge, Spec] = {}
    with progress_bar("Choosing", len(suspects), unit="ranges") as advance:
        for rank, (spec, edges) in enumerate(suspects.items()):
            histograms = (
                sum((each[name] for name in tensors[spec]), Histogram()) for each in (probed, whole)
            )
            family = _Family(prober, edges, spec, *histograms)
            if family.rounding_noise:
                best = family.measured_best() if rank < _MOST_REFINED else family.predicted_best()
                moved |= dict.fromkeys(edges, Spec.for_range(spec.format, best)) if best != spec.range else {}
            advance(1)
    return context.target.with_specs(candidate, moved) if moved else candidate


def _suspects(candidate: Candidate, context: Context, movable: Mapping[Edge, Spec]) -> dict[Spec, list[Edge]]:
    """The ranges of the parts that cause the most loss, each with all the edges that share it."""
    losses = context.survey(candidate) if movable else {}
    least = _NEGLIGIBLE * min(1, sum(losses.values()))
    # A part that the survey did not take apart has several ranges, among which its loss is shared.
    shares: dict[Spec, float] = {}
    for part, loss in losses.items():
        specs = dict.fromkeys(movable[edge] for edge in part.edges if edge in movable)
        for spec in specs:
            shares[spec] = shares.get(spec, 0) + loss / len(specs)
    worst = sorted((spec for spec in shares if shares[spec] > least), key=shares.__getitem__, reverse=True)
    return {spec: [edge for edge in movable if movable[edge] is spec] for spec in worst[:_MOST_MOVED]}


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


RANGES = Step("ranges", _search_ranges, fewest_samples=4)
