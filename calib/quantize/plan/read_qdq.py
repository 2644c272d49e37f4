"""Reads the plan out of a Q/DQ model, whichever tool wrote it."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.passes.folds import fold_constants
from calib.graph.patterns.layers import Edge, Layer, find_layers
from calib.graph.qdq import Quantizer, quantizers
from calib.graph.queries import constant, is_constant, operand, producers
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
    for quantizer in quantizers(graph):
        if quantizer.dequantizes and quantizer.node.graph is graph:
            _remove(graph, quantizer)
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
    quantizer = Quantizer.of(node)
    if not (quantizer and quantizer.dequantizes) or (scales := quantizer.scales) is None:
        return None
    if (format := _FORMATS.get(quantizer.dtype or INT8.dtype)) is None:
        return None
    if scales.size == 1:
        return Spec(format, scales.reshape(()))
    axis, rank = quantizer.axis, len(quantizer.tensor.shape or ()) or 2
    for each in reversed(transposes):
        order = list(each.attributes.get_ints("perm") or reversed(range(rank)))
        axis = order.index(axis) if axis in order else axis
    return Spec(format, scales, axis)


def _remove(graph: ir.Graph, quantizer: Quantizer) -> None:
    dequantize, source = quantizer.node, quantizer.tensor
    result = dequantize.outputs[0]
    if quantizer.partner is None:
        if (weights := _dequantized(quantizer)) is None:
            return
        source = ir.val(result.name, const_value=ir.tensor(weights, name=result.name))
        graph.register_initializer(source)
    if result.is_graph_output():
        dequantize.op_type = "Identity"
        dequantize.attributes.clear()
        dequantize.replace_input_with(0, source)
        dequantize.resize_inputs(1)
    else:
        result.replace_all_uses_with(source)
        graph.remove(dequantize, safe=True)


def _dequantized(quantizer: Quantizer) -> np.ndarray | None:
    """Weights or a bias that are stored as integers, as floats. Scales for blocks of weights are not read."""
    scales, zeros = quantizer.scales, quantizer.zero_points
    if not is_constant(quantizer.tensor) or scales is None or zeros is None or scales.ndim > 1:
        return None
    stored = constant(quantizer.tensor)
    if scales.size > 1 and quantizer.node.attributes.get_int("block_size"):
        return None
    shape = [-1 if axis == quantizer.axis else 1 for axis in range(stored.ndim)]
    weights = (stored.astype(np.float32) - zeros.reshape(shape)) * scales.reshape(shape)
    return np.asarray(weights, constant(quantizer.node.inputs[1]).dtype)
