"""Signal-to-quantization-noise ratios (SQNR): of a tensor as it is, and less each channel's offset."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# A variance this far below the mean square is rounding, in a channel that is constant.
_CONSTANT = 1e-12


def decibels(ratio: float) -> float:
    """The SQNR in decibels, for a ratio of noise to signal."""
    return math.inf if ratio == 0 else -10 * math.log10(ratio)


def ratio_of(noise: float, signal: float) -> float:
    return float(noise / signal) if signal else math.inf if noise else 0.0


def energy(values: np.ndarray) -> float:
    return _dot(values, values)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Without BLAS, whose threads would spin after each call on the cores that run the next samples."""
    return float(np.einsum("i,i", a.ravel(), b.ravel(), dtype=np.float64))


@dataclass
class Noise:
    """Sums over every value of one tensor."""

    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0

    def add(self, fp32: np.ndarray, quantized: np.ndarray) -> None:
        self.signal += energy(fp32)
        self.noise += energy(np.subtract(fp32, quantized, dtype=np.float64))
        self.product += _dot(fp32, quantized)

    @property
    def ratio(self) -> float:
        return ratio_of(self.noise, self.signal)

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal * max(0, self.noise - self.signal + 2 * self.product))
        return min(1.0, self.product / norms) if norms else float(not self.noise)


class Spread:
    """The noise in rows of channels, against how much each channel varies from row to row.

    An offset is no signal: a regressor that always answers 37 is useless, however near to 37 the truth lies.
    """

    def __init__(self, rows: Iterable[np.ndarray] = ()) -> None:
        # By the number of channels, which may differ between samples: the count, sum, squares and noise of each.
        self._sums: dict[int, np.ndarray] = {}
        for each in rows:
            self.add(each, each)

    def add(self, fp32: np.ndarray, quantized: np.ndarray) -> None:
        if fp32.size:
            sums = self._sums.setdefault(fp32.shape[1], np.zeros((4, fp32.shape[1])))
            sums[0] += len(fp32)
            sums[1] += fp32.sum(0, dtype=np.float64)
            sums[2] += _squares(fp32)
            sums[3] += _squares(quantized - fp32)

    @property
    def ratio(self) -> float:
        """Over all channels. Where none varies, as in a single sample, the offsets are all the signal there is."""
        noise, variation, squares = self._channels.sum(1)
        return ratio_of(noise, variation or squares)

    @property
    def rows(self) -> int:
        return int(sum(sums[0, 0] for sums in self._sums.values()))

    @property
    def width(self) -> int:
        return max(self._sums, default=0)

    @property
    def channel_ratios(self) -> np.ndarray:
        """For each channel that varies."""
        noise, variation, _ = self._channels
        return noise[variation > 0] / variation[variation > 0]

    def energies(self, fp32: np.ndarray, quantized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's noise and signal in other rows, with the offsets that were seen here."""
        sums = self._sums.get(fp32.shape[1])
        offsets = sums[1] / sums[0] if sums is not None and _variation(sums).any() else np.zeros(1)
        return _squares(quantized - fp32), _squares(fp32 - offsets.astype(fp32.dtype))

    def weights(self, channels: int) -> np.ndarray:
        """What makes each channel count alike, and one that does not vary not at all."""
        variation = _variation(self._sums[channels]) if channels in self._sums else np.zeros(channels)
        return np.divide(1, variation, out=np.zeros(channels), where=variation > 0)

    @property
    def _channels(self) -> np.ndarray:
        each = [np.stack([sums[3], _variation(sums), sums[2]]) for sums in self._sums.values()]
        return np.hstack([np.zeros((3, 0)), *each])


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("rc,rc->c", rows, rows, dtype=np.float64))


def _variation(sums: np.ndarray) -> np.ndarray:
    count, total, squares, _ = sums
    variation = squares - total**2 / count
    return np.where(variation > _CONSTANT * squares, variation, 0)
