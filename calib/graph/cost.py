"""How many multiply-adds a layer takes."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from calib.graph.queries import operand


def sized_by(layer: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The tensors whose shapes `multiply_add_count` takes."""
    return operand(layer, 0), operand(layer, 1), layer.outputs[0]


def multiply_add_count(
    layer: ir.Node, first: Sequence[int], second: Sequence[int], result: Sequence[int]
) -> int:
    if layer.op_type == "Conv":
        return math.prod(result) * math.prod(second[1:])
    if layer.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    if layer.op_type == "Attention":
        return (math.prod(first) + math.prod(result)) * second[-2]
    return math.prod(result) * first[0 if layer.attributes.get_int("transA") else -1]
