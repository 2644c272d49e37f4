"""Finds the PyTorch function for a node."""

import inspect
from dataclasses import replace
from functools import cache, partial
from typing import Any

import onnx_ir as ir
import torch

from calib.graph.operators import operator as operator_name
from calib.runtime.cuda.operators import arithmetic, layers, movement, resampling  # noqa: F401
from calib.runtime.cuda.operators.registry import OPERATORS, Operator, Scope

_signature = cache(inspect.signature)


def operator_for(node: ir.Node, opset: int) -> Operator | None:
    """The node's operator with its attributes bound, or None where we lack the operator or an attribute."""
    if node.domain or node.op_type not in OPERATORS:
        return None
    operator = OPERATORS[node.op_type]
    signature = _signature(operator.function)
    context = {"opset": opset, "outputs": len(node.outputs)}
    try:
        keywords = {name: _value_of(attribute) for name, attribute in node.attributes.items()}
        keywords |= {name: value for name, value in context.items() if name in signature.parameters}
        signature.bind(*node.inputs, **keywords)
    except TypeError:
        return None
    return replace(operator, function=partial(operator.function, **keywords))


def fused_qdq(node: ir.Node) -> Operator | None:
    """One operator for a DequantizeLinear and the QuantizeLinear before it, if they share one constant scale."""
    quantize = (
        node.inputs[0].producer() if operator_name(node) == "DequantizeLinear" and node.inputs[0] else None
    )
    if quantize is None or operator_name(quantize) != "QuantizeLinear":
        return None
    parameters = _scale_and_zero_point(quantize)
    if parameters is None or parameters != _scale_and_zero_point(node):
        return None
    zero_point = quantize.inputs[2] if len(quantize.inputs) > 2 else None
    dtype = zero_point.dtype if zero_point else ir.DataType.UINT8
    if dtype not in arithmetic.QUANTIZED_RANGES:
        return None
    return Operator(partial(arithmetic.fake_quantize, *parameters, dtype), scope=Scope.VALUE)


def _scale_and_zero_point(node: ir.Node) -> tuple[float, int] | None:
    tensors = [value.const_value for value in node.inputs[1:] if value]
    numbers = [tensor.numpy().item() for tensor in tensors if tensor is not None and tensor.size == 1]
    if len(numbers) < len(tensors) or node.attributes.keys() - {"axis"}:
        return None
    return numbers[0], int(sum(numbers[1:]))


def _value_of(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return torch.from_numpy(attribute.value.numpy().copy())
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value
