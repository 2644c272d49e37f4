"""The threshold of least total |x - q(x)|^p, where q rounds to int8. With p = 2 that is least squares."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from calib.stats.histogram import INT8_MAX, Floats, Histogram
from calib.stats.methods.moments import POWERS, Moments

_STEPS_AN_OCTAVE = 24
_COARSE_STEP = 2 ** (-1 / _STEPS_AN_OCTAVE)
_OCTAVES = 40
# Falling from 1, in units of the peak.
_COARSE_GRID = np.cumprod([1.0, *[_COARSE_STEP] * (_OCTAVES * _STEPS_AN_OCTAVE)]).astype(np.float64)
_FINE_STEPS = 40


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
