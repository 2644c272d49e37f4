"""The table of operators.

An operator is a function that takes a node's inputs by position and its attributes by keyword, so an
attribute that a later opset turned into an input needs one parameter for both. A parameter named `opset`
or `outputs` receives the model's opset or the node's number of outputs. Whatever a function does not
cover, it leaves to the CPU by raising `NotImplementedError`, or by not taking the attribute.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from onnx_ir import DataType

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int]

DTYPES: dict[int, torch.dtype] = {
    DataType.FLOAT: torch.float32,
    DataType.FLOAT16: torch.float16,
    DataType.DOUBLE: torch.float64,
    DataType.BOOL: torch.bool,
    DataType.UINT8: torch.uint8,
    DataType.INT8: torch.int8,
    DataType.INT16: torch.int16,
    DataType.INT32: torch.int32,
    DataType.INT64: torch.int64,
}


class Scope(Enum):
    """How much of its input one value of an operator's output can depend on."""

    VALUE = auto()
    MATRIX = auto()
    SAMPLE = auto()
    TENSOR = auto()


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    # The inputs, by position, that arrive as Python numbers or lists: shapes, axes and the like.
    literal: Collection[int] = ()
    scope: Scope = Scope.TENSOR


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, literal: Collection[int] = (), scope: Scope = Scope.TENSOR
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, literal, scope)))
        return function

    return register


def only_if(supported: object) -> None:
    if not supported:
        raise NotImplementedError


def scalar(value: Any) -> Any:
    """Exporters write a scalar as often with one axis as with none."""
    return value[0] if isinstance(value, list) else value


def along(values: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor with `rank` axes."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))
