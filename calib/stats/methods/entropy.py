"""TensorRT's entropy rule: the range whose 128 levels lose the least information, by KL divergence."""

import math
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from calib.stats.histogram import NEGATIVE, Counts, Floats, Histogram, upper_edges

BINS = 2048
LEVELS = 128
# Equal divergences differ in their last bits here, and the first of them must win.
_TIE = 1e-12


def folded(histogram: Histogram, span: float) -> Counts:
    """Counts of |x| in 2,048 equal bins (low, high] over [0, `span`]. Exact when `span` is a power of two."""
    places = np.ceil(upper_edges(histogram.keys & (NEGATIVE - 1)) * (BINS / span)).astype(np.intp) - 1
    linear = np.zeros(BINS, np.int64)
    np.add.at(linear, places.clip(0, BINS - 1), histogram.counts)
    return linear


def span_of(histogram: Histogram) -> float:
    """The least power of two that holds the values."""
    mantissa, exponent = math.frexp(histogram.peak)
    return math.ldexp(1, exponent - (mantissa == 0.5))


def entropy_threshold(histogram: Histogram) -> float:
    span = span_of(histogram)
    return min(least_divergent(folded(histogram, span), span), histogram.peak)


def entropy_curve(histogram: Histogram) -> tuple[Floats, Floats]:
    """Each candidate threshold and its divergence, which is infinite where the rule skips it."""
    span = span_of(histogram)
    return _thresholds(span), divergences(folded(histogram, span))


def least_divergent(linear: Counts, span: float) -> float:
    curve = divergences(linear)
    return float(_thresholds(span)[np.argmax(curve <= curve.min() + _TIE)])


def divergences(linear: Counts) -> Floats:
    """KL(P || Q) for keeping the first 128, 129, ... 2,048 bins.

    P is the kept bins, with the clipped tail added to the last. Q spreads each of 128 groups' counts evenly
    over its occupied bins. So the sum of P log Q has one term a group, and each possible group's term is
    worked out once, from prefix sums.
    """
    counts = linear.astype(np.float64)
    counts[0] = 0
    mass, occupied = _prefix_sums(counts), _prefix_sums(counts > 0)
    total = mass[-1]
    if not total:
        return np.zeros(BINS - LEVELS + 1)

    starts, ends, groups = _groups()
    group_mass = mass.take(ends) - mass.take(starts)
    group_log = _log(group_mass / np.maximum(occupied.take(ends) - occupied.take(starts), 1))

    kept, last = mass[LEVELS:], counts[LEVELS - 1 :]
    tail = total - kept
    p_log_p = _prefix_sums(counts * _log(counts))[LEVELS - 1 : -1] + (last + tail) * _log(last + tail)
    p_log_q = (group_mass * group_log).take(groups, mode="clip").sum(axis=1)
    p_log_q += tail * group_log.take(groups[:, -1])
    curve = (p_log_p - p_log_q) / total + np.log(np.maximum(kept, 1) / total)
    curve[(tail > 0) & ((last == 0) | (occupied[LEVELS:] == 1))] = np.inf
    return curve


@cache
def _groups() -> tuple[NDArray[np.intp], ...]:
    """Where each group that any candidate has starts and ends, and which 128 of them each candidate has."""
    bounds = -(-np.outer(np.arange(LEVELS, BINS + 1), np.arange(LEVELS + 1)) // LEVELS)
    codes = np.diff(bounds) * BINS + bounds[:, :-1]
    is_used = np.bincount(codes.ravel()) > 0
    widths, starts = np.divmod(np.flatnonzero(is_used), BINS)
    return starts, starts + widths, (is_used.cumsum() - 1)[codes]


def _thresholds(span: float) -> Floats:
    return (np.arange(LEVELS, BINS + 1) + 0.5) * (span / BINS)


def _prefix_sums(values: NDArray[np.generic]) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values)])


def _log(counts: Floats) -> Floats:
    """With log 0 taken as 0, since it is only ever multiplied by a count of 0."""
    return np.log(np.maximum(counts, 1))


@dataclass(frozen=True, eq=False)
class Replay:
    """TensorRT's own histogram: 2,048 equal bins of |x| over [0, `span`].

    The first batch that holds anything but zeros sets the span, which doubles when a later one outgrows it.
    """

    span: float = 0.0
    counts: Counts = field(default_factory=lambda: np.zeros(BINS, np.int64), repr=False)

    def grown(self, peak: float) -> "Replay":
        """Ready for a batch whose largest magnitude is `peak`."""
        span, counts = self.span or peak, self.counts
        while peak > span:
            span, counts = 2 * span, np.pad(counts.reshape(-1, 2).sum(axis=1), (0, BINS // 2))
        return Replay(span, counts)

    @property
    def anchor(self) -> float:
        """What to divide a batch by, so that its histogram folds exactly into these bins."""
        return min(self.span, float(np.finfo(np.float32).max)) or 1.0

    def added(self, anchored: Histogram) -> "Replay":
        return Replay(self.span, self.counts + folded(anchored, 1))

    def threshold(self) -> float:
        return least_divergent(self.counts, self.span)
