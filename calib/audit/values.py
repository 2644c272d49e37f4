"""The values that a tensor took: what a range does to them, and their histogram in few enough bins to draw."""

from dataclasses import dataclass

import numpy as np

from calib.stats.histogram import Floats, Histogram

# A range is a float32 scale times 127, so rounding can leave it just short of the peak that it was made from.
_ROUNDING = 1 + 1e-6
# Past this ratio of the peak to the bulk, a linear axis would squeeze the bulk into its first bins.
_LONG_TAIL = 40


@dataclass(frozen=True)
class RangeEffect:
    """`clipped` is the share of the values that lie beyond the range."""

    range: float
    clipped: float
    sqnr_db: float


def range_effect(histogram: Histogram, range_: float) -> RangeEffect:
    beyond = histogram.edges() > range_ * _ROUNDING
    clipped = float(histogram.counts[beyond].sum() / histogram.total) if beyond.any() else 0.0
    return RangeEffect(range_, clipped, histogram.sqnr_db(range_))


@dataclass(frozen=True)
class Bins:
    """Counts of the non-zero magnitudes. If `is_log`, the bins skip the smallest 1% and grow geometrically."""

    edges: Floats
    counts: Floats
    is_log: bool


def binned(histogram: Histogram, count: int) -> Bins:
    magnitudes, counts = nonzero_magnitudes(histogram)
    if not counts.size:
        return Bins(np.linspace(0, 1, count + 1), np.zeros(count), is_log=False)
    peak = histogram.peak
    bulk, quartile = (quantile(magnitudes, counts, share) for share in (0.9, 0.25))
    is_log = peak > _LONG_TAIL * bulk or peak > 1e5 * quartile
    low = min(quantile(magnitudes, counts, 0.01), peak / 100)
    edges = np.geomspace(low, peak, count + 1) if is_log else np.linspace(0, peak, count + 1)
    return Bins(edges, np.histogram(np.minimum(magnitudes, edges[-1]), edges, weights=counts)[0], is_log)


def nonzero_magnitudes(histogram: Histogram) -> tuple[Floats, Floats]:
    magnitudes, counts = histogram.magnitudes()
    return magnitudes[magnitudes > 0], counts[magnitudes > 0].astype(np.float64)


def quantile(magnitudes: Floats, counts: Floats, share: float) -> float:
    return float(magnitudes[np.searchsorted(np.cumsum(counts), share * counts.sum())])
