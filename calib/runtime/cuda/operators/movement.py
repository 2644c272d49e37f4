"""Operators that move values, or make them from shapes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calib.runtime.cuda.operators.registry import Ints, Scope, only_if, operator, scalar

# ONNX Runtime takes these ends of a Slice for "as far as it goes", backwards too.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Identity", scope=Scope.VALUE)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", literal=[1, 2])
def dropout(x: Tensor, ratio: Any = None, training: Any = False, *, seed: int = 0, outputs: int) -> Tensor:
    only_if(outputs == 1 and not scalar(training))
    return x


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@operator("ConstantOfShape", literal=[0])
def constant_of_shape(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


@operator("Range")
def arithmetic_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    steps = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return start + delta * torch.arange(steps, dtype=start.dtype, device=start.device)


@operator("Reshape", literal=[1])
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", literal=[1])
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None or axes == []:
        return x.squeeze()
    axes = [axes] if isinstance(axes, int) else axes
    only_if(all(x.shape[axis] == 1 for axis in axes))  # PyTorch would pass over what ONNX refuses.
    return x.squeeze(axes)


@operator("Unsqueeze", literal=[1])
def unsqueeze(x: Tensor, axes: Ints | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@operator("Expand", literal=[1])
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile", literal=[1])
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@operator("Split", literal=[1])
def split_up(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    size = x.shape[axis]
    part = math.ceil(size / outputs)
    return x.split(split or [*[part] * (outputs - 1), size - part * (outputs - 1)], axis)


@operator("Slice", literal=[1, 2, 3, 4])
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    spans = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in spans:
        size = x.shape[axis]
        if step < 0:  # PyTorch has no negative steps.
            stop = None if end in _OPEN_ENDS else end
            start, end, step = slice(max(start, -size), stop, step).indices(size)
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(*slice(start, end, step).indices(size)),)]
    return x


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("Pad", literal=[1, 2, 3])
def pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    half = len(pads) // 2
    widths = {axis % x.ndim: (pads[i], pads[i + half]) for i, axis in enumerate(axes or range(half))}
    last_first = [width for axis in reversed(range(x.ndim)) for width in widths.get(axis, (0, 0))]
    if mode == "constant":
        return functional.pad(x, last_first, value=scalar(value or 0))
    only_if(mode in ("reflect", "edge") and x.ndim > 2 and not any(last_first[-4:]) and min(pads) >= 0)
    return functional.pad(x, last_first[:-4], mode="reflect" if mode == "reflect" else "replicate")


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    return (
        functional.pixel_unshuffle(x, blocksize)
        .unflatten(1, (-1, blocksize**2))
        .transpose(1, 2)
        .flatten(1, 2)
    )


@operator("Trilu", literal=[1])
def triangle(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    return x.triu(scalar(k or 0)) if upper else x.tril(scalar(k or 0))
