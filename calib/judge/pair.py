"""One sample, with what the float model and a quantized one made of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy

from calib.data.batching import Batch
from calib.data.padding import token_mask
from calib.data.resize import Geometry
from calib.data.sample import Sample
from calib.graph.inputs import Feeds

# More rows than a model has queries, and too many to match one to one.
_MOST_ROWS_TO_MATCH = 1000
_LEAST_IMAGE_SIDE, _LEAST_MAP_SIDE = 32, 8


@dataclass(frozen=True)
class Pair:
    """`fp32` and `quantized` are as the models gave them. The rows of the `reordered` tensors may come in any order."""

    sample: Sample
    geometry: Geometry
    feeds: Feeds
    fp32: Feeds
    quantized: Feeds
    reordered: frozenset[str] = frozenset()
    _cleaned: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, repr=False)

    def both(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A tensor of each model, fit to compare: finite, of one shape and order, and without padded tokens."""
        if name not in self._cleaned:
            fp32, quantized = _finite(*_of_one_shape(self.fp32[name], self.quantized[name]))
            if name in self.reordered:
                quantized = _in_order_of(fp32, quantized)
            self._cleaned[name] = self.unpadded(fp32), self.unpadded(quantized)
        return self._cleaned[name]

    def is_broken(self, name: str) -> bool:
        """Whether quantizing made NaN or infinity of a number."""
        fp32, quantized = self.fp32[name], self.quantized[name]
        if quantized.dtype.kind != "f" or (finite := np.isfinite(quantized)).all():
            return False
        return fp32.shape != quantized.shape or bool((np.isfinite(fp32) & ~finite).any())

    @property
    def takes_image(self) -> bool:
        """An image may lack its batch axis or its channels, and then has the rank of a sequence."""
        return any(
            each.ndim > 3 or (each.ndim == 3 and (len(each) > 1 or min(each.shape[1:]) >= _LEAST_IMAGE_SIDE))
            for each in self.feeds.values()
        )

    def is_map(self, name: str) -> bool:
        """Whether an output is one plane with the image's proportions, as a mask or a depth map is."""
        sides, (height, width) = self.fp32[name].squeeze().shape, self.geometry.canvas
        if len(sides) != 2 or min(sides) < _LEAST_MAP_SIDE or not self.takes_image:
            return False
        return abs(sides[0] * width - sides[1] * height) < max(height, width)

    def unpadded(self, array: np.ndarray) -> np.ndarray:
        if (real := self._real_tokens) is None:
            return array
        # The last axis of floats holds classes or features, even if there are as many as there are tokens.
        axes = range(1, array.ndim - (array.dtype.kind == "f"))
        axis = next((axis for axis in axes if array.shape[axis] == len(real)), None)
        return array if axis is None else array.compress(real, axis)

    @cached_property
    def _real_tokens(self) -> np.ndarray | None:
        mask = token_mask(self.feeds)
        return mask[0] if mask is not None and len(mask) == 1 else None


def pairs_of(
    batch: Batch, fp32: Feeds, quantized: Feeds, reordered: frozenset[str] = frozenset()
) -> Iterator[Pair]:
    sides = (batch.split(_joined(each)) for each in (batch.feeds, fp32, quantized))
    for sample, geometry, feeds, exact, rounded in zip(batch.samples, batch.geometries, *sides, strict=True):
        yield Pair(sample, geometry or _filling(feeds), feeds, exact, rounded, reordered)


def shapes_of(outputs: Feeds) -> str:
    return ", ".join(f"'{name}' {list(array.shape)}" for name, array in outputs.items())


def _joined(tensors: Feeds) -> Feeds:
    """ONNX Runtime gives a sequence as a list, of arrays or of maps. It is compared as one column of its values."""

    def column(items: list[np.ndarray | dict[object, float]]) -> np.ndarray:
        parts = [np.ravel(list(item.values()) if isinstance(item, dict) else item) for item in items]
        return np.concatenate(parts or [np.zeros(0)]).reshape(1, -1, 1)

    return {
        name: column(each) if isinstance(each, list) else np.asarray(each) for name, each in tensors.items()
    }


def _filling(feeds: Feeds) -> Geometry:
    """Arrays, and images that the user's own function made, are taken to fill the input."""
    shape = (1, *max(feeds.values(), key=lambda array: array.ndim).shape)
    height, width = shape[-3:-1] if len(shape) > 3 and shape[-1] in (1, 3) else shape[-2:]
    return Geometry((height, width), (height, width), (0, 0), (height, width))


def _of_one_shape(fp32: np.ndarray, quantized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of outputs with different numbers of rows nothing pairs up, so each is set against zeros."""
    if fp32.shape == quantized.shape:
        return fp32, quantized
    if fp32.size == quantized.size:
        return fp32, quantized.reshape(fp32.shape)
    axes = [
        axis for axis, sizes in enumerate(zip(fp32.shape, quantized.shape, strict=False)) if len({*sizes}) > 1
    ]
    if fp32.ndim != quantized.ndim or len(axes) > 1:
        return fp32, np.zeros_like(fp32)
    return (
        np.concatenate([fp32, np.zeros_like(quantized)], axes[0]),
        np.concatenate([np.zeros_like(fp32), quantized], axes[0]),
    )


def _finite(fp32: np.ndarray, quantized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the float model masks out with an infinity becomes its least value, in both."""
    if fp32.dtype.kind != "f":
        return fp32, quantized
    wide = np.promote_types(fp32.dtype, np.float32)
    fp32, quantized = fp32.astype(wide, copy=False), quantized.astype(wide, copy=False)
    if not (finite := np.isfinite(fp32)).all():
        least = fp32[finite].min(initial=0)
        fp32, quantized = np.where(finite, fp32, least), np.where(finite, quantized, least)
    return fp32, quantized if np.isfinite(quantized).all() else np.nan_to_num(quantized, posinf=0, neginf=0)


def _in_order_of(fp32: np.ndarray, quantized: np.ndarray) -> np.ndarray:
    """For [1, rows, columns]. Any other shape is left as it is."""
    if fp32.ndim != 3 or len(fp32) != 1 or fp32.shape[1] > _MOST_ROWS_TO_MATCH:
        return quantized
    # The pairing with the largest sum of products has the least squared error.
    return quantized[
        :, scipy.optimize.linear_sum_assignment(fp32[0].astype(np.float64) @ quantized[0].T, maximize=True)[1]
    ]
