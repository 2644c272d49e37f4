"""95% confidence intervals for figures of samples."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy

_Z = 1.959964
_RESAMPLES = 200

Interval = tuple[float, float]


def share_interval(hits: int, total: int) -> Interval:
    """Wilson's interval, which stays valid at 0% and 100%."""
    if not total:
        return 0.0, 1.0
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    return 0.0 if hits == 0 else centre - reach, 1.0 if hits == total else centre + reach


def drop_interval(lost: int, won: int, total: int) -> Interval:
    """Bonett and Price's interval for the difference of two shares of the same samples.

    Only the samples on which the two disagree count, so it is much narrower than either share's own.
    """
    down, up = (lost + 1) / (total + 2), (won + 1) / (total + 2)
    reach = _Z * math.sqrt((down + up - (down - up) ** 2) / (total + 2))
    return max(-1.0, down - up - reach), min(1.0, down - up + reach)


def least_mean(values: Sequence[float]) -> float:
    """The lower end of the interval of a mean."""
    return float(np.mean(values) - _Z * np.std(values) / math.sqrt(max(1, len(values) - 1)))


def least_noise(ratio: float, rows: int) -> float:
    """The lower end of the interval of a ratio of noise to variance, both measured on so many rows."""
    return float(ratio / scipy.special.fdtri(max(1, rows), max(1, rows - 1), 0.975))


def bootstrap_interval(figure: Callable[[np.ndarray], float], total: int) -> Interval:
    """The percentile interval of a `figure` that is told how often each sample was drawn, and may be NaN."""
    draws = np.random.default_rng(0).multinomial(total, np.full(total, 1 / total), _RESAMPLES)
    low, high = np.nanpercentile([figure(each) for each in draws], (2.5, 97.5))
    return float(low), float(high)
