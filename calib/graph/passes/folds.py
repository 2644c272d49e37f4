"""Folds constants into initializers, and BatchNormalization and zero padding into layers, as TensorRT would."""

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.patterns.fusion import padded_convolution
from calib.graph.plugins import is_native
from calib.graph.queries import (
    bodies,
    constant,
    is_constant,
    name_of,
    operand,
    optional,
    reads,
    sole_reader,
    writes,
)
from calib.graph.weights import has_plain_weights, read_bias, scale_outputs

# Quantized weights must stay quantized.
_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear", "Sequence", "Optional")
_FIRST_TYPE_BEYOND_NUMPY = ir.DataType.BFLOAT16


def fold_constants(model: Model) -> None:
    """Edits `model.ir` in place, so that weights and pads can simply be read. Each constant keeps its name."""
    graph = model.ir.graph
    constant = set(graph.initializers.values())
    folded: dict[ir.Node, None] = {}
    for node in graph:
        if constant.issuperset(reads(node)) and _is_foldable(node, model):
            folded[node] = None
            constant.update(writes(node))

    # The tensor of a dense Constant node needs no session to be read. Any other is None here.
    tensors = {
        value: None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(value)
        for node in folded
        for value in writes(node)
        if any(user not in folded for user in value.consumers())
    }
    computed = [name_of(value) for value, tensor in tensors.items() if tensor is None]
    arrays = OrtRunner(model, computed, optimise=False)({})
    for value, stated in tensors.items():
        tensor = stated if stated is not None else ir.tensor(np.asarray(arrays[name_of(value)]))
        tensor.name = value.name
        weight = ir.val(value.name, const_value=tensor)
        value.replace_all_uses_with(weight)
        graph.register_initializer(weight)

    sources = {value for node in folded for value in reads(node) if value.is_initializer()}
    graph.remove(list(folded), safe=True)
    for value in sources:
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name_of(value)]
            value.const_value = None  # The value itself is in a cycle, and waits for the garbage collector.


def _is_foldable(node: ir.Node, model: Model) -> bool:
    return (
        is_native(node)
        and node.op_type not in model.references
        and not any(word in node.op_type for word in _NEVER_FOLDED)
        and not bodies(node)
        and not has_trait(node, Trait.RANDOM)
        and not (node.op_type == "Cast" and node.attributes.get_int("to", 0) >= _FIRST_TYPE_BEYOND_NUMPY)
        and not any(value.is_graph_output() for value in node.outputs)
    )


def fold_batch_norm(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in list(graph):
        if operator(node) == "BatchNormalization":
            _fold_batch_norm(editor, node)


def _fold_batch_norm(editor: Editor, norm: ir.Node) -> None:
    raw, result = operand(norm, 0), norm.outputs[0]
    layer = raw.producer()
    if layer is None or operator(layer) == "MatMul" or not has_plain_weights(layer):
        return
    if sole_reader(raw) is not norm or len(norm.outputs) > 1 or not all(map(is_constant, norm.inputs[1:])):
        return
    gamma, beta, mean, variance = (constant(value).astype(np.float64) for value in norm.inputs[1:])
    gains = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    bias = (read_bias(layer) - mean) * gains + beta
    scale_outputs(editor, layer, gains)
    editor.set_constant(layer, 2, bias.astype(constant(layer.inputs[1]).dtype))
    result.replace_all_uses_with(raw, replace_graph_outputs=True)
    editor.remove(norm)
    # The layer now makes what the table knows under the BatchNormalization's name.
    raw.name, raw.shape = result.name, result.shape or raw.shape


def fold_pad(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in list(graph):
        if operator(node) == "Pad":
            _fold_pad(editor, node)


def _fold_pad(editor: Editor, pad: ir.Node) -> None:
    conv = padded_convolution(pad)
    if conv is None or conv.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return
    if optional(pad, 3) is not None or not is_constant(pad.inputs[1]):
        return
    widths = constant(pad.inputs[1]).reshape(2, -1)
    if widths[:, :2].any() or (widths < 0).any():
        return
    spatial = widths[:, 2:].ravel()
    total = spatial + np.array(conv.attributes.get_ints("pads", [0] * spatial.size))
    conv.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
    conv.replace_input_with(0, pad.inputs[0])
    editor.remove(pad)
