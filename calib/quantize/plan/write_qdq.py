"""Writes a plan into a graph, as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.layers import OUTPUT, Edge, selected_from
from calib.graph.queries import constant, is_constant, name_of, operand, producers
from calib.graph.weights import DerivedWeight
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import SCALE_FLOOR, NumberFormat, Spec


def simulated(model: Model, plan: Plan) -> Model:
    """A copy of `model` that computes, in float, what an engine that follows `plan` would."""
    edited = model.copy_ir()
    simulate(edited.graph, plan)
    return model.with_graph(edited)


def simulate(graph: ir.Graph, plan: Plan) -> None:
    """As `write_qdq`, but weights are rounded by their spec, which ONNX Runtime takes ten times as long to do."""
    editor, nodes, rest = Editor(graph), producers(graph), []
    for edge, spec in plan.specs.items():
        is_input = edge.reader in nodes and edge.index != OUTPUT
        weight = operand(nodes[edge.reader], edge.index).const_value if is_input else None
        if weight is not None and weight.dtype == ir.DataType.FLOAT:
            editor.set_constant(nodes[edge.reader], edge.index, DerivedWeight(weight, spec.fake_quantize))
        else:
            rest.append(edge)
    write_qdq(graph, plan.only(rest))


def write_qdq(graph: ir.Graph, plan: Plan, nodes: Mapping[str, ir.Node] | None = None) -> None:
    """Carry out the part of `plan` that falls within `graph`.

    `nodes` are the graph's nodes under the names that the plan knows, where their outputs have been renamed since.
    """
    editor, nodes = Editor(graph), nodes or producers(graph)
    order = {node: position for position, node in enumerate(graph)}
    outputs = {name_of(value): value for value in graph.outputs}
    pairs: dict[tuple[ir.Value, tuple[NumberFormat, int | None, bytes]], ir.Value] = {}

    def position(edge: Edge) -> tuple[bool, int, int]:
        return edge.index == OUTPUT, order[nodes[edge.reader]], edge.index

    for edge in sorted((each for each in plan.specs if each.reader in nodes), key=position):
        node, spec = nodes[edge.reader], plan.specs[edge]
        if edge.index != OUTPUT:
            key = operand(node, edge.index), (spec.format, spec.axis, spec.scales.tobytes())
            if key not in pairs:
                pairs[key] = _add_pair(editor, key[0], spec, before=node)
            node.replace_input_with(edge.index, pairs[key])
        elif (value := outputs.get(edge.reader)) is not None:
            editor.replace_output(value, _add_pair(editor, value, spec, before=None))
    _protect_clamps(editor, [value for value, (format, *_) in pairs if not format.is_uniform])


def _protect_clamps(editor: Editor, quantized: Sequence[ir.Value]) -> None:
    """ONNX Runtime takes an FP8 QuantizeLinear for an unsigned one, and drops or fails on a Relu or Clip before it.

    It leaves one that has a second reader, so each gets a Size node, which nothing reads and TensorRT discards.
    """
    for value in dict.fromkeys(source for each in quantized for source in selected_from(each)):
        if has_trait(value.producer(), Trait.CLAMPS):
            editor.add_node_after(value, "Size", [value], f"{name_of(value)}_size")


def _add_pair(editor: Editor, value: ir.Value, spec: Spec, *, before: ir.Node | None) -> ir.Value:
    """`value` quantized and dequantized again. With no node to go `before`, the pair comes last."""
    name, dtype = name_of(value), value.dtype or ir.DataType.FLOAT
    scales = spec.scales
    if dtype == ir.DataType.FLOAT16:
        scales = np.asarray(np.clip(scales, SCALE_FLOOR, float(np.finfo(np.float16).max)), np.float16)
    grid = [
        editor.add_constant(f"{name}_scale", scales),
        editor.add_constant(f"{name}_zero_point", np.zeros(scales.shape, spec.format.dtype.numpy())),
    ]
    axis = {} if spec.axis is None else {"axis": spec.axis}
    quantize = editor.make_node("QuantizeLinear", [value, *grid], f"{name}_{spec.format.name}", **axis)
    # With default options ONNX Runtime fails on a DequantizeLinear's zero point for a stack of matrices, and on any
    # from opset 21 on. It is optional there, and zero all the same.
    is_stack = (
        before is not None and before.op_type == "MatMul" and is_constant(value) and constant(value).ndim > 2
    )
    grid = grid[:1] if is_stack or editor.graph.opset_imports[""] >= 21 else grid
    dequantize = editor.make_node("DequantizeLinear", [quantize.outputs[0], *grid], f"{name}_qdq", **axis)
    if before is None:
        editor.graph.extend([quantize, dequantize])
    else:
        editor.graph.insert_before(before, [quantize, dequantize])
    for node, result_type in ((quantize, spec.format.dtype), (dequantize, dtype)):
        node.outputs[0].dtype, node.outputs[0].shape = result_type, value.shape
    return dequantize.outputs[0]
