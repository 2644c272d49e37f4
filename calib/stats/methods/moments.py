"""Estimates the total of |x - q(x)|^p for many thresholds at once, without a pass over the bins for each.

For a whole number p, the error is a polynomial in x between one int8 level or midpoint and the next. So its
total follows from running sums of x^0 ... x^p, read at those breakpoints alone.
"""

import math
from functools import cache

import numpy as np

from calib.stats.histogram import INT8_MAX, Floats

# The terms of a higher power cancel too much to leave a useful estimate.
POWERS = (1, 2, 3, 4)


class Moments:
    """For magnitudes in rising order, and the count of each."""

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
