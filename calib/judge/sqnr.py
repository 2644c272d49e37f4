"""The signal-to-quantization-noise ratio (SQNR) of a model's outputs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from calib.judge.layouts.layout import MAX_QUERIES
from calib.runtime.device import Device


def decibels(ratio: float) -> float:
    """The SQNR in decibels, for a ratio of noise to signal."""
    return math.inf if ratio == 0 else -10 * math.log10(ratio)


@dataclass
class Energies:
    """Sums over every value of one output."""

    signal: float = 0.0
    noise: float = 0.0
    result_energy: float = 0.0
    product: float = 0.0

    def add(self, reference: np.ndarray, result: np.ndarray, device: Device) -> None:
        """Values that are not finite in float, such as masks, are left out."""
        if reference.shape != result.shape:
            # A different number of boxes, say: nothing pairs up, so both count wholly as noise.
            self.add(reference, np.zeros_like(reference), device)
            self.add(np.zeros_like(result), result, device)
            return
        finite = np.isfinite(reference)
        a, b = reference[finite].astype(np.float64), result[finite].astype(np.float64)
        if not np.isfinite(b).all():
            self.noise, b = math.inf, np.nan_to_num(b, posinf=0, neginf=0)
        self.signal += float(a @ a)
        self.noise += float(device.minkowski(a[None], b[None], 2)[0]) ** 2 if a.size else 0
        self.result_energy += float(b @ b)
        self.product += float(a @ b)

    @property
    def ratio(self) -> float:
        return self.noise / self.signal if self.signal else math.inf if self.noise else 0.0

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal * self.result_energy)
        return min(1.0, self.product / norms) if norms else float(not self.noise)


@dataclass
class Noise:
    """The noise of several outputs, each against its own signal so that large numbers do not outweigh small ones.

    A softmax ignores what is added to all of a sample's logits, so a classifier's are `centred` first.
    """

    device: Device
    centred: bool = False
    outputs: dict[str, Energies] = field(default_factory=dict)

    def add(self, reference: Mapping[str, np.ndarray], result: Mapping[str, np.ndarray]) -> None:
        for name, array in reference.items():
            exact, rounded = (centre(each) if self.centred else each for each in (array, result[name]))
            self.outputs.setdefault(name, Energies()).add(exact, rounded, self.device)

    @property
    def ratio(self) -> float:
        ratios = [energies.ratio for energies in self.outputs.values() if energies.signal]
        return sum(ratios) / len(ratios) if ratios else 0.0


def aligned(
    reference: Mapping[str, np.ndarray], result: Mapping[str, np.ndarray], names: Collection[str]
) -> dict[str, np.ndarray]:
    """`result`, with the rows of the tensors in `names` in the order that best matches those of `reference`."""
    return {
        name: _in_order_of(reference[name], array) if name in names else array
        for name, array in result.items()
    }


def _in_order_of(reference: np.ndarray, result: np.ndarray) -> np.ndarray:
    """For [batch, rows, columns]. Any other shape is left as it is."""
    from scipy.optimize import linear_sum_assignment

    if result.shape != reference.shape or result.ndim != 3 or result.shape[1] > MAX_QUERIES:
        return result
    # The pairing with the largest sum of products has the least squared error.
    products = np.nan_to_num(reference.astype(np.float64) @ result.swapaxes(1, 2), posinf=0, neginf=0)
    orders = np.array([linear_sum_assignment(each, maximize=True)[1] for each in products], np.intp)
    return np.take_along_axis(result, orders.reshape(*result.shape[:2], 1), 1)


def centre(logits: np.ndarray) -> np.ndarray:
    rows = logits.reshape(len(logits), -1).astype(np.float64)
    finite = np.isfinite(rows)
    return rows - rows.sum(1, keepdims=True, where=finite) / np.maximum(finite.sum(1, keepdims=True), 1)
