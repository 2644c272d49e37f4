"""The running count of one tensor's values."""

import mmap
import sys
from contextlib import suppress
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.stats.counting.kernel import DIGITS, LANES, MAGNITUDE, NO_EXTREMES, SLOTS, kernel
from calib.stats.histogram import DROPPED_BITS, KEYS, NEGATIVE, ROUND_UP, Counts, Histogram, Keys
from calib.stats.summaries import ABOVE, BELOW, LEVELS, MEAN

_LAYOUT = np.dtype(
    [
        ("extremes", np.uint32, (3, LANES)),
        ("levels", np.float32, len(LEVELS)),
        *((f"digit{i}", f"u{bits // 8}", SLOTS) for i, bits in enumerate(DIGITS)),
    ],
    align=True,
)
# Fewer values than this are counted in less time than it takes to hand the GIL over and get it back.
_WORTH_RELEASING_GIL = 2**14


class Counters:
    """Exact up to 2^48 values in a bin. For one thread at a time."""

    def __init__(self) -> None:
        self._kernel = kernel()
        memory = _untouched_zeros(_LAYOUT)
        self._extremes, self._levels, *self._digits = (memory[name][0] for name in _LAYOUT.names or ())
        self._extremes.T[:] = NO_EXTREMES
        self._addresses = [each.ctypes.data for each in (self._extremes, self._levels, *self._digits)]
        self._finite = 0
        self._non_finite = [0, 0, 0]

    def add(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Counts an array of any shape, as float32. Returns its levels, which the next call overwrites."""
        if values.dtype != np.float32 or not values.flags.aligned:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        values = values.ravel("K")
        count = self._kernel.holding_gil if values.size < _WORTH_RELEASING_GIL else self._kernel.releasing_gil
        done = count(values.ctypes.data, values.size, *self._addresses)
        self._finite += done
        if done < values.size:
            rest = values[done:]
            kinds = [np.count_nonzero(found) for found in (np.isnan(rest), rest == inf, rest == -inf)]
            self._non_finite = [
                int(known + more) for known, more in zip(self._non_finite, kinds, strict=True)
            ]
            levels = np.maximum(self._levels.copy(), self.add(rest[np.isfinite(rest)]))
            levels[[ABOVE, BELOW]] += [inf if kinds[0] or infinities else 0 for infinities in kinds[1:]]
            levels[MEAN] = inf
            return levels
        return self._levels

    def histogram(self) -> Histogram:
        """Of all that has been added."""
        signed, unsigned = int(self._extremes[0].view(np.int32).max()), int(self._extremes[1].max())
        smallest = int(self._extremes[2].min()) + 1
        # Only the keys between the smallest magnitude and each sign's largest can be occupied.
        first = smallest >> DROPPED_BITS
        spans = (
            slice(KEYS, SLOTS),
            slice(first, (max(signed, 0) + ROUND_UP >> DROPPED_BITS) + 1),
            slice(NEGATIVE + first, (unsigned + ROUND_UP >> DROPPED_BITS) + 1),
        )
        # Reading an array maps its pages, so the higher digits are read only if some values are missing.
        for digits in range(1, len(DIGITS) + 1):
            keys, counts = self._occupied(spans, digits)
            if counts.sum() == self._finite:
                break
        if zero_lanes := np.count_nonzero(keys[:LANES] >= KEYS):
            keys[zero_lanes - 1], counts[zero_lanes - 1] = 0, counts[:zero_lanes].sum()
            keys, counts = keys[zero_lanes - 1 :], counts[zero_lanes - 1 :]

        minimum, maximum = inf, -inf
        if self._finite:
            nearest_zero = 0.0 if zero_lanes else _as_float(smallest)
            minimum = _as_float(unsigned) if unsigned > MAGNITUDE else nearest_zero
            maximum = _as_float(signed) if signed >= 0 else -nearest_zero
        return Histogram(keys, counts, minimum, maximum, *self._non_finite)

    def _occupied(self, spans: tuple[slice, ...], digits: int) -> tuple[Keys, Counts]:
        keys, counts = [], []
        for span in spans:
            totals: NDArray[Any] = self._digits[0][span]
            for place in range(1, digits):
                totals = totals + (self._digits[place][span].astype(np.int64) << sum(DIGITS[:place]))
            places = (totals != 0).nonzero()[0]
            keys.append(places + span.start)
            counts.append(totals.take(places))
        return np.concatenate(keys, dtype=np.int32), np.concatenate(counts, dtype=np.int64)


def _as_float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


def _untouched_zeros(dtype: np.dtype[Any]) -> NDArray[Any]:
    """One element of zeros, which take memory only where they are written. A tensor uses a tenth of its keys."""
    if sys.platform != "linux":
        return np.zeros(1, dtype)
    pages = mmap.mmap(-1, dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A Linux without huge pages refuses the advice.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype)
