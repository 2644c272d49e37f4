"""Convolutions, pools, matrix products and normalisations."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from calib.runtime.cuda.operators.registry import Ints, Scope, along, only_if, operator


def _for_rank(name: str, x: Tensor) -> Callable[..., Tensor]:
    only_if(3 <= x.ndim <= 5)
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _padding(
    x: Tensor, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints | None, auto_pad: str
) -> tuple[Ints, Ints]:
    """The padding before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        pads = pads if pads and auto_pad != "VALID" else [0, 0] * len(kernel)
        return pads[: len(kernel)], pads[len(kernel) :]
    totals = [
        (math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size
        for size, width, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    only_if(min(totals) >= -1)  # Below that, ONNX Runtime crops the input.
    totals = [max(total, 0) for total in totals]
    lesser, greater = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (lesser, greater) if auto_pad == "SAME_UPPER" else (greater, lesser)


def _padded(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    return functional.pad(x, widths, value=value)


@operator("Conv", scope=Scope.SAMPLE)
def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    ones = [1] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    before, after = _padding(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = _padded(x, before, after), [0] * len(ones)
    return _for_rank("conv", x)(x, weights, bias, strides, before, dilations, group)


@operator("ConvTranspose", scope=Scope.SAMPLE)
def convolve_transposed(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    only_if(not auto_pad.startswith("SAME"))
    ones = [1] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    before, after = _padding(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    convolution = _for_rank("conv_transpose", x)
    if before == after:
        return convolution(x, weights, bias, strides, before, output_padding or 0, group, dilations)
    whole = convolution(x, weights, bias, strides, 0, output_padding or 0, group, dilations)
    return _padded(whole, [-width for width in before], [-width for width in after])


def _torch_can_pad(kernel: Ints, before: Ints, after: Ints) -> bool:
    return before == after and all(2 * pad <= width for pad, width in zip(before, kernel, strict=True))


@operator("MaxPool", scope=Scope.SAMPLE)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: int,
) -> Tensor:
    ones = [1] * len(kernel_shape)
    strides, dilations = strides or ones, dilations or ones
    only_if(outputs == 1 and (auto_pad == "NOTSET" or dilations == ones))
    before, after = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not _torch_can_pad(kernel_shape, before, after):
        only_if(not ceil_mode)
        x, before = _padded(x, before, after, -math.inf), [0] * len(ones)
    return _for_rank("max_pool", x)(x, kernel_shape, strides, before, dilations, bool(ceil_mode))


@operator("AveragePool", scope=Scope.SAMPLE)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    ones = [1] * len(kernel_shape)
    only_if(dilations in (None, ones))
    pool, strides = _for_rank("avg_pool", x), strides or ones
    before, after = _padding(x, kernel_shape, strides, ones, pads, auto_pad)
    if _torch_can_pad(kernel_shape, before, after):
        return pool(x, kernel_shape, strides, before, bool(ceil_mode), bool(count_include_pad))
    only_if(not ceil_mode)
    means = pool(_padded(x, before, after), kernel_shape, strides)
    if count_include_pad:
        return means
    return means / pool(_padded(torch.ones_like(x[:1, :1]), before, after), kernel_shape, strides)


@operator("GlobalAveragePool", scope=Scope.SAMPLE)
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool", scope=Scope.SAMPLE)
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("MatMul", scope=Scope.MATRIX)
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def general_product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.T if transA else a) @ (b.T if transB else b)
    if alpha != 1:
        product = product * alpha
    return product if c is None or not beta else product.add(c, alpha=beta)


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs)


@operator("BatchNormalization", scope=Scope.SAMPLE)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Tensor:
    only_if(outputs == 1 and spatial and not training_mode)
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("InstanceNormalization", scope=Scope.SAMPLE)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normal = functional.layer_norm(x, x.shape[2:], eps=epsilon)
    return normal * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Tensor:
    only_if(outputs == 1)
    if bias is not None and scale.shape == bias.shape == x.shape[axis:]:
        return functional.layer_norm(x, scale.shape, scale, bias, epsilon)
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _normalised(function: Callable[..., Tensor], x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    # Older opsets take the axis and all after it as one.
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


operator("Softmax")(partial(_normalised, torch.softmax))
operator("LogSoftmax")(partial(_normalised, torch.log_softmax))
