"""A histogram keyed on the top 19 bits of a float32: sign, exponent and ten bits of mantissa.

It has no range to choose, so it depends on the values alone and merging is addition. Magnitudes round
up, so a bin is (low, high] and zero has a bin of its own.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

DROPPED_BITS = 13
ROUND_UP = (1 << DROPPED_BITS) - 1
NEGATIVE = 1 << 18
KEYS = 2 * NEGATIVE
INFINITY_BITS = 0x7F800000
# Finite values just under float32's limit round up into the bin whose upper edge would be infinity.
LAST_MAGNITUDE = INFINITY_BITS >> DROPPED_BITS
INT8_MAX = 127

Keys = NDArray[np.int32]
Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


def keys_of(values: ArrayLike) -> Keys:
    """The bin of each finite value."""
    bits = np.asarray(values, dtype=np.float32).view(np.int32)
    magnitudes = ((bits & 0x7FFFFFFF) + ROUND_UP) >> DROPPED_BITS
    return np.where((bits < 0) & (magnitudes > 0), magnitudes | NEGATIVE, magnitudes).astype(np.int32)


def upper_edges(magnitudes: Keys) -> Floats:
    """The largest magnitude in each bin, in float64 because the last one overflows float32."""
    return np.minimum((magnitudes << DROPPED_BITS).view(np.float32).astype(np.float64), 2.0**128)


def summed(keys: Keys, counts: Counts) -> tuple[Keys, Counts]:
    """Sorted distinct keys, and the total count of each."""
    if (keys[1:] > keys[:-1]).all():
        return keys, counts
    order = np.argsort(keys, kind="stable")
    keys = keys.take(order)
    lasts = np.flatnonzero(np.append(keys[1:] != keys[:-1], True))
    totals = counts.take(order).cumsum().take(lasts)
    totals[1:] -= totals[:-1].copy()
    return keys.take(lasts), totals


class _NarrowCounts:
    """A field that reads as int64, but is kept in the narrowest type that holds it, which halves a histogram."""

    def __get__(self, histogram: "Histogram | None", _: type) -> Counts:
        """The dataclass asks the class for the field's default, which is None."""
        return cast(Counts, histogram and vars(histogram)["counts"].astype(np.int64))

    def __set__(self, histogram: "Histogram", counts: Counts | None) -> None:
        counts = np.empty(0, np.int64) if counts is None else counts
        vars(histogram)["counts"] = counts.astype(np.min_scalar_type(counts.max(initial=0)))


@dataclass(frozen=True, eq=False)
class Histogram:
    """The occupied bins in order of key, and the exact extremes of the finite values."""

    keys: Keys = field(default_factory=lambda: np.empty(0, np.int32), repr=False)
    counts: _NarrowCounts = _NarrowCounts()
    minimum: float = math.inf
    maximum: float = -math.inf
    nans: int = 0
    positive_infinities: int = 0
    negative_infinities: int = 0

    def __post_init__(self) -> None:
        # Adding zero turns -0.0 into 0.0, whose order of arrival must not show.
        object.__setattr__(self, "minimum", float(self.minimum) + 0.0)
        object.__setattr__(self, "maximum", float(self.maximum) + 0.0)

    @classmethod
    def of(cls, values: ArrayLike) -> "Histogram":
        """Count an array in plain NumPy. The fast kernels are held to this."""
        flat = np.asarray(values, dtype=np.float32).ravel()
        finite = flat[np.isfinite(flat)]
        keys, counts = np.unique(keys_of(finite), return_counts=True)
        return cls(
            keys,
            counts.astype(np.int64),
            float(finite.min(initial=math.inf)),
            float(finite.max(initial=-math.inf)),
            int(np.isnan(flat).sum()),
            int(np.isposinf(flat).sum()),
            int(np.isneginf(flat).sum()),
        )

    def __add__(self, other: "Histogram") -> "Histogram":
        if not other.total and not other.non_finite:
            return self
        if not self.total and not self.non_finite:
            return other
        return Histogram(
            *summed(np.concatenate([self.keys, other.keys]), np.concatenate([self.counts, other.counts])),
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.nans + other.nans,
            self.positive_infinities + other.positive_infinities,
            self.negative_infinities + other.negative_infinities,
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Histogram)
            and self.scalars() == other.scalars()
            and np.array_equal(self.keys, other.keys)
            and np.array_equal(self.counts, other.counts)
        )

    def scalars(self) -> tuple[float, float, int, int, int]:
        return self.minimum, self.maximum, self.nans, self.positive_infinities, self.negative_infinities

    @cached_property
    def total(self) -> int:
        """How many finite values were counted."""
        return int(self.counts.sum())

    @property
    def non_finite(self) -> int:
        return self.nans + self.positive_infinities + self.negative_infinities

    @property
    def zeros(self) -> int:
        return int(self.counts[0]) if self.keys.size and self.keys[0] == 0 else 0

    @property
    def peak(self) -> float:
        """The largest finite magnitude, or 0 when there was none."""
        return max(0.0, self.maximum, -self.minimum)

    def edges(self) -> Floats:
        """For each of `counts`, the largest magnitude that its bin can hold, capped at the peak."""
        return np.minimum(upper_edges(self.keys & (NEGATIVE - 1)), self.peak)

    def magnitudes(self) -> tuple[Floats, Counts]:
        """The edges and counts of |x|, with both signs' bins joined, in rising order."""
        keys, counts = summed(self.keys & (NEGATIVE - 1), self.counts)
        return np.minimum(upper_edges(keys), self.peak), counts

    def tails(self, count: int) -> "Histogram":
        """Of each sign, the outermost bins that hold at least `count` values, or else all of its bins."""
        totals, negatives = self.counts.cumsum(), int(self.keys.searchsorted(NEGATIVE))
        kept = [
            np.arange(max(start, int(totals.searchsorted(totals[stop - 1] - count, "right"))), stop)
            for start, stop in ((0, negatives), (negatives, self.keys.size))
            if start < stop
        ]
        bins = np.concatenate(kept)
        return replace(self, keys=self.keys[bins], counts=self.counts[bins])

    def clipped_share(self, range: float) -> float:
        """The share of finite values that lie beyond ±`range`."""
        return float(self.counts[self.edges() > range].sum() / self.total) if self.total else 0.0

    def sqnr_db(self, range: float) -> float:
        """Signal over noise, in dB, when the values are rounded to int8 over ±`range`."""
        edges, counts = self.edges(), self.counts
        signal = float((counts * edges**2).sum())
        if not signal:
            return math.inf
        if not 0 < range < math.inf:
            return 0.0
        scale = range / INT8_MAX
        errors = edges - np.minimum(np.rint(edges / scale), INT8_MAX) * scale
        noise = float((counts * errors**2).sum())
        return 10 * math.log10(signal / noise) if noise else math.inf

    def clamped(self, low: float, high: float) -> "Histogram":
        """Exactly the histogram of `clip(x, low, high)`: a bound's own bin takes all that lies beyond it."""
        low = min(low, high)
        result = self
        if math.isfinite(low):
            result = replace(result, negative_infinities=0) + repeated(low, self.negative_infinities)
        if math.isfinite(high):
            result = replace(result, positive_infinities=0) + repeated(high, self.positive_infinities)
        if not result.total:
            return result
        minimum, maximum = np.clip([result.minimum, result.maximum], low, high)
        ranks = np.clip(_ranks(result.keys), *_ranks(keys_of([minimum, maximum])))
        keys, counts = summed(np.where(ranks < 0, NEGATIVE - ranks, ranks).astype(np.int32), result.counts)
        return replace(result, keys=keys, counts=counts, minimum=minimum, maximum=maximum)

    def divided(self, copies: int) -> "Histogram":
        """The histogram of one of `copies` equal samples. It rounds up, so that no bin is lost."""
        if copies == 1:
            return self
        nans, above, below = (-(-count // copies) for count in self.scalars()[2:])
        return Histogram(self.keys, -(-self.counts // copies), self.minimum, self.maximum, nans, above, below)


def repeated(value: float, times: int) -> Histogram:
    """The histogram of one finite value, seen `times` times."""
    if not times:
        return Histogram()
    return Histogram(keys_of([value]), np.array([times], np.int64), value, value)


def _ranks(keys: Keys) -> Keys:
    """Keys renumbered to rise with the signed value."""
    return np.where(keys >= NEGATIVE, NEGATIVE - keys, keys)
