"""The threshold of least total |x - q(x)|^p, where q rounds to int8. With p = 2 that is least squares."""

import math
from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from calib.stats.histogram import INT8_MAX, Floats, Histogram

_STEPS_AN_OCTAVE = 24
_COARSE_STEP = 2 ** (-1 / _STEPS_AN_OCTAVE)
_OCTAVES = 40
# Falling from 1, in units of the peak.
_COARSE_GRID = np.cumprod([1.0, *[_COARSE_STEP] * (_OCTAVES * _STEPS_AN_OCTAVE)]).astype(np.float64)
_FINE_STEPS = 40

# The terms of a higher power cancel too much to leave a useful estimate.
POWERS = (1, 2, 3, 4)


def minkowski_threshold(histogram: Histogram, p: float, *, screen: bool = True) -> float:
    """Searches a coarse grid, and then a fine one around its best point.

    With `screen`, estimates rule out most points first, where `p` allows it. The result is the same.
    """
    edges, whole_counts = histogram.magnitudes()
    values, counts = edges / histogram.peak, whole_counts.astype(np.float64)
    errors = partial(_log_errors, values, counts, p)

    def least(thresholds: Iterable[float]) -> float:
        first, *others = dict.fromkeys(thresholds)
        return min(first, *others, key=lambda each: errors(each)[0]) if others else first

    if screen and p in POWERS:
        moments = Moments(values, counts, int(p))
        fine = _fine_grid(least(moments.shortlist(_COARSE_GRID, _STEPS_AN_OCTAVE)))
        return float(least(moments.shortlist(fine, fine.size))) * histogram.peak

    best, lowest = 1.0, np.inf
    for threshold in _COARSE_GRID:
        whole, clipped = errors(threshold)
        if whole < lowest:
            best, lowest = threshold, whole
        if clipped >= lowest:  # The clipping error only grows as the threshold falls.
            break
    return float(least(_fine_grid(best))) * histogram.peak


def _fine_grid(best: float) -> Floats:
    """`best` comes first, so that it wins a tie."""
    return np.append(best, np.geomspace(min(1, best / _COARSE_STEP), best * _COARSE_STEP, _FINE_STEPS + 1))


def _log_errors(values: Floats, counts: Floats, p: float, threshold: float) -> tuple[float, float]:
    """The logarithms of the whole error, and of the part that clipping causes."""
    scale = threshold / INT8_MAX
    errors = np.abs(values - np.minimum(np.rint(values / scale), INT8_MAX) * scale)
    # In units of the largest error, so that a large p cannot underflow.
    unit = max(float(errors.max()), 1e-300)
    terms = counts * (errors / unit) ** p
    with np.errstate(divide="ignore"):
        whole, clipped = np.log([terms.sum(), terms[np.searchsorted(values, threshold) :].sum()])
    return whole + p * np.log(unit), clipped + p * np.log(unit)


class Moments:
    """Estimates the error of many thresholds at once, from magnitudes in rising order and the count of each.

    For a whole number p, the error is a polynomial in x between one int8 level or midpoint and the next. So its
    total follows from running sums of x^0 ... x^p, read at those breakpoints alone.
    """

    def __init__(self, values: Floats, counts: Floats, p: int) -> None:
        self._values, self._p = values, p
        # Summed from the top down, or the many small values would drown the few large ones.
        self._tails = np.zeros((p + 1, values.size + 1))
        terms = counts
        for tail in self._tails:
            np.cumsum(terms[::-1], out=tail[-2::-1])
            terms = terms * values
        # A bound on an estimate's rounding error: that of each running sum, and that of combining them.
        highest = self._tails[p]
        self._tolerance = 3**p * np.finfo(np.float64).eps * (highest.sum() + 4096 * highest[0])

    def shortlist(self, thresholds: Floats, step: int) -> Floats:
        """Those of `thresholds` that may have the least error, in their order.

        They are tried `step` at a time until clipping alone costs too much, so each lot must lie below the last.
        """
        errors = np.empty(0)
        for start in range(0, thresholds.size, step):
            lot = thresholds[start : start + step]
            errors = np.append(errors, self._errors(lot))
            limit = errors.min() + 2 * self._tolerance
            if self._clipping_error(lot[-1]) > limit:
                break
        return thresholds[np.flatnonzero(errors <= limit)]

    def _errors(self, thresholds: Floats) -> Floats:
        scales = thresholds / INT8_MAX
        breakpoints, jumps = _pieces(self._p)
        places = np.searchsorted(self._values, np.outer(breakpoints, scales))
        return np.sum(
            [
                np.einsum("b,bt->t", jump, tail.take(places)) * scales ** (self._p - power)
                for power, (jump, tail) in enumerate(zip(jumps, self._tails, strict=True))
            ],
            axis=0,
        )

    def _clipping_error(self, threshold: float) -> float:
        beyond = self._tails[:, np.searchsorted(self._values, threshold)]
        return float((beyond * _expanded(threshold, self._p)).sum())


@cache
def _pieces(p: int) -> tuple[Floats, Floats]:
    """Where the polynomial changes, in units of the scale, and by how much each power's coefficient does."""
    starts = np.arange(2 * INT8_MAX + 1) / 2
    levels = np.ceil(starts)
    coefficients = np.where(starts < levels, (-1) ** p, 1) * _expanded(levels, p)
    jumps = np.diff(coefficients, prepend=0)
    changes = jumps.any(axis=0)
    return starts[changes], jumps[:, changes]


def _expanded(level: float | Floats, p: int) -> Floats:
    """The coefficients of (x - level)^p, from that of x^0 up."""
    return np.array([math.comb(p, power) * (-level) ** (p - power) for power in range(p + 1)])
