"""Operators that work on each value alone, and reductions."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from onnx_ir import DataType
from torch import Tensor
from torch.nn import functional

from calib.runtime.cuda.operators.registry import DTYPES, Ints, Scope, along, only_if, operator, scalar

QUANTIZED_RANGES = {DataType.INT8: (-128, 127), DataType.UINT8: (0, 255), DataType.FLOAT8E4M3FN: (-448, 448)}
_AS_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Atan": torch.atan,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
_PAIRWISE: dict[str, Callable[..., Tensor]] = {"Max": torch.maximum, "Min": torch.minimum, "Sum": torch.add}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, axes, keepdim: x.abs().sum(axes, keepdim),
    "ReduceL2": lambda x, axes, keepdim: x.square().sum(axes, keepdim).sqrt(),
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes, keepdim: x.square().sum(axes, keepdim),
}


def _directly(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*inputs)


def _pairwise(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return reduce(function, inputs)


def _reduced(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    only_if(x.ndim and (axes or not noop_with_empty_axes))
    wide = x.float() if x.dtype == torch.float16 else x  # A square can overflow where the result does not.
    return function(wide, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)


for _name, _function in _AS_IN_TORCH.items():
    operator(_name, scope=Scope.VALUE)(partial(_directly, _function))
for _name, _function in _PAIRWISE.items():
    operator(_name, scope=Scope.VALUE)(partial(_pairwise, _function))
for _name, _function in _REDUCTIONS.items():
    operator(_name, literal=[1])(partial(_reduced, _function))


@operator("Div", scope=Scope.VALUE)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@operator("Mod", scope=Scope.VALUE)
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow", scope=Scope.VALUE)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(base, exponent).to(base.dtype)


@operator("Clip", literal=[1, 2], scope=Scope.VALUE)
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A bound that is left out is the type's own, which an infinity exceeds."""
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    return torch.clamp(
        x, limits.min if min is None else scalar(min), limits.max if max is None else scalar(max)
    )


@operator("LeakyRelu", scope=Scope.VALUE)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu", scope=Scope.VALUE)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("Elu", scope=Scope.VALUE)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("HardSigmoid", scope=Scope.VALUE)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@operator("Gelu", scope=Scope.VALUE)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("Cast", scope=Scope.VALUE)
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    only_if(to in DTYPES)
    return x.to(DTYPES[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return x.to(like.dtype)


@operator("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    only_if(not select_last_index)
    return x.argmax(axis, bool(keepdims))


@operator("CumSum", literal=[1])
def cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    only_if(not exclusive and not reverse)
    return x.cumsum(scalar(axis), dtype=x.dtype)


@operator("TopK", literal=[1])
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    only_if(sorted)
    # ONNX gives a tie to the lower index, which torch.topk does not promise.
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(part.narrow(axis, 0, scalar(k)) for part in ranked)


def _per_axis(parameter: Tensor, axis: int, x: Tensor) -> Tensor:
    if not parameter.ndim:
        return parameter
    return parameter.reshape(()) if parameter.numel() == 1 else along(parameter, axis, x.ndim)


@operator("QuantizeLinear")
def quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, saturate: int = 1
) -> Tensor:
    dtype = torch.uint8 if zero_point is None else zero_point.dtype
    levels = torch.round(x.float() / _per_axis(scale.float(), axis, x))
    if zero_point is not None:
        levels = levels + _per_axis(zero_point, axis, x)
    return levels.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("DequantizeLinear")
def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    levels = x.float() if zero_point is None else x.float() - _per_axis(zero_point, axis, x)
    return (levels * _per_axis(scale, axis, x)).to(scale.dtype)


def fake_quantize(scale: float, zero_point: int, dtype: DataType, x: Tensor) -> Tensor:
    """A Q/DQ pair. For integers it is one kernel, where the two operators above launch nine."""
    if dtype != DataType.FLOAT8E4M3FN:
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *QUANTIZED_RANGES[dtype])
    levels = (x.float() / scale).clamp_(*QUANTIZED_RANGES[dtype]).to(torch.float8_e4m3fn)
    return levels.float().mul_(scale).to(x.dtype)
