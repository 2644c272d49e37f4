"""Reads the plan out of a Q/DQ model, whichever tool wrote it."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calib.graph.constants import fold_constants
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.layers import Edge, Layer, find_layers
from calib.graph.queries import constant, is_constant, name_of, operand, optional, producers
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FORMATS, INT8, Spec

_FORMATS = {each.dtype: each for each in FORMATS.values()} | {ir.DataType.UINT8: INT8}
_FLOATS = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


def read_qdq(model: Model) -> tuple[Model, Plan]:
    """The float model that is left without the Q/DQ nodes, and the plan that puts them back.

    Zero points are not read. Weights that are stored quantized become floats on their grid.
    """
    edited = model.copy_ir()
    graph, specs = edited.graph, {}
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is not None and (spec := _spec_of(value, through=has_trait(node, Trait.LAYER))):
                specs[node, index] = spec
    for node in [each for each in graph if operator(each) == "DequantizeLinear"]:
        _remove(graph, node)
    RemoveUnusedNodesPass()(edited)
    # Weights that were quantized before a Transpose are constants again.
    fold_constants(model.with_graph(edited))
    result = model.with_graph(edited)
    plan = Plan(
        {Edge.into(*place): spec for place, spec in specs.items() if place[0].graph},
        tuple(find_layers(graph)),
    )
    floats = {
        layer.name: layer.obstacle or "not both of its inputs are quantized"
        for layer in plan.layers
        if not _format_of(layer, plan)
    }
    return result, replace(plan, float_layers=floats)


def precisions(model: Model, plan: Plan) -> dict[str, str]:
    """What each layer multiplies in: int8, fp8, fp16, bf16 or fp32."""
    nodes = {name: node for graph in model.ir.graphs() for name, node in producers(graph).items()}
    return {
        layer.name: _FLOATS.get(operand(nodes[layer.output], 0).dtype, "fp32")  # type: ignore[arg-type]
        if layer.name in plan.float_layers
        else _format_of(layer, plan) or INT8.name
        for layer in plan.layers
    }


def _format_of(layer: Layer, plan: Plan) -> str | None:
    specs = [plan.specs.get(Edge(layer.output, index)) for index in (0, 1)]
    names = {spec.format.name if spec else None for spec in specs}
    return names.pop() if len(names) == 1 else None


def _spec_of(value: ir.Value, *, through: bool) -> Spec | None:
    """TensorRT moves a DequantizeLinear down `through` the nodes that only move data, to the layer behind them."""
    node, transposes = value.producer(), []
    while through and node is not None and has_trait(node, Trait.REARRANGES | Trait.SELECTS):
        transposes += [node] if node.op_type == "Transpose" else []
        node = operand(node, 0).producer()
    if node is None or operator(node) != "DequantizeLinear" or not is_constant(node.inputs[1]):
        return None
    stored = (optional(node, 2) or operand(node, 0)).dtype
    if stored not in _FORMATS:
        return None
    scales = constant(node.inputs[1]).astype(np.float32)
    if scales.size == 1:
        return Spec(_FORMATS[stored], scales.reshape(()))
    rank = len(operand(node, 0).shape or ()) or 2
    axis = node.attributes.get_int("axis", 1) % rank
    for each in reversed(transposes):
        order = list(each.attributes.get_ints("perm") or reversed(range(rank)))
        axis = order.index(axis) if axis in order else axis
    return Spec(_FORMATS[stored], scales, axis)


def _remove(graph: ir.Graph, dequantize: ir.Node) -> None:
    stored, result = operand(dequantize, 0), dequantize.outputs[0]
    quantize = stored.producer()
    if quantize is not None and operator(quantize) == "QuantizeLinear":
        source = operand(quantize, 0)
    elif is_constant(stored) and (spec := _spec_of(result, through=False)) and spec.scales.ndim < 2:
        shape = [-1 if axis == spec.axis else 1 for axis in range(constant(stored).ndim)]
        zero = (
            constant(dequantize.inputs[2]).reshape(shape)
            if is_constant(optional(dequantize, 2))
            else np.zeros(())
        )
        weights = (constant(stored).astype(np.float32) - zero.astype(np.float32)) * spec.scales.reshape(shape)
        tensor = ir.tensor(weights.astype(constant(dequantize.inputs[1]).dtype), name=name_of(result))
        source = ir.val(tensor.name, const_value=tensor)
        graph.register_initializer(source)
    else:
        return
    if result.is_graph_output():
        dequantize.op_type = "Identity"
        dequantize.attributes.clear()
        dequantize.replace_input_with(0, source)
        dequantize.resize_inputs(1)
    else:
        result.replace_all_uses_with(source)
        graph.remove(dequantize, safe=True)
