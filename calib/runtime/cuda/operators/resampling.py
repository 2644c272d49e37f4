"""Resize and its kin. PyTorch's `interpolate` has few of ONNX's conventions, so each axis is gathered."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from calib.runtime.cuda.operators.registry import Ints, along, only_if, operator

_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Convention:
    mode: str
    coordinates: str = "asymmetric"
    rounding: str = "floor"
    cubic_coefficient: float = -0.75


def _places(before: int, after: int, scale: float, coordinates: str) -> NDArray[np.float32]:
    """Where each output lies in the input. In float32, since ONNX Runtime's rounding picks the neighbour."""
    outputs, factor, half = np.arange(after, dtype=np.float32), np.float32(scale), np.float32(0.5)
    if coordinates == "asymmetric":
        return outputs / factor
    if coordinates == "align_corners":
        return outputs * np.float32(before - 1) / np.float32(max(after - 1, 1))
    if coordinates == "pytorch_half_pixel" and after == 1:
        return outputs
    only_if(coordinates in ("half_pixel", "pytorch_half_pixel"))
    return (outputs + half) / factor - half


def _cubic(distance: NDArray[Any], a: float) -> NDArray[Any]:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


@cache  # Never evicted, since a CUDA graph may read them.
def _taps(
    before: int, after: int, scale: float, how: _Convention, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The inputs that make each output, and their weights: a row for each neighbour."""
    places = _places(before, after, scale, how.coordinates)
    if how.mode == "nearest":
        # Whether a place that all but lies on a tie counts as one depends on ONNX Runtime's version.
        off_tie = np.abs(places % 1 - 0.5)
        only_if(how.rounding in ("floor", "ceil") or not ((off_tie > 0) & (off_tie <= 1e-6)).any())
        indices, weights = _ROUNDINGS[how.rounding](places)[None], np.ones((1, after))
    elif how.mode == "linear":
        indices = np.floor(places) + np.arange(2)[:, None]
        weights = 1 - np.abs(indices - places)
    else:
        indices = np.floor(places) + np.arange(-1, 3)[:, None]
        weights = _cubic(np.abs(indices - places), how.cubic_coefficient)
    indices = indices.clip(0, before - 1).astype(np.int64)
    return torch.from_numpy(indices).to(device), torch.from_numpy(weights.astype(np.float32)).to(device)


def _resample(
    x: Tensor, axes: Ints, scales: list[float] | None, sizes: Ints | None, how: _Convention
) -> Tensor:
    only_if(how.mode == "nearest" or (how.mode in ("linear", "cubic") and x.is_floating_point()))
    befores = [x.shape[axis] for axis in axes]
    afters = sizes or (np.array(befores, np.float32) * np.array(scales, np.float32)).astype(int).tolist()
    if afters == befores:  # ONNX Runtime copies, whatever the scales.
        return x
    for i, (axis, before, after) in enumerate(zip(axes, befores, afters, strict=True)):
        scale = scales[i] if scales and not sizes else after / before
        if scale == 1:
            continue
        indices, weights = _taps(before, after, scale, how, x.device)
        neighbours = [x.index_select(axis, row) for row in indices]
        if how.mode == "nearest":
            x = neighbours[0]
        else:
            terms = [part * along(row, axis, x.ndim) for part, row in zip(neighbours, weights, strict=True)]
            x = sum(terms[1:], terms[0]).to(x.dtype)
    return x


@operator("Upsample", literal=[1])
def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    only_if(min(scales) >= 1)
    return _resample(x, list(range(x.ndim)), scales, None, _Convention(mode))


@operator("Resize", literal=[1, 2, 3])
def resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # Its second input was the scales then.
        return upsample(x, roi, mode=mode)
    only_if(not antialias and not exclude_outside and keep_aspect_ratio_policy == "stretch")
    how = _Convention(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a)
    return _resample(x, axes or list(range(x.ndim)), scales, sizes, how)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    only_if(mode in ("linear", "bilinear", "nearest"))
    mode = "nearest" if mode == "nearest" else "bilinear"
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
