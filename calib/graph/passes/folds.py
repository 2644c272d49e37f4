"""Folds BatchNormalization and zero padding into the layers beside them, as TensorRT would."""

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.operators import operator
from calib.graph.patterns.fusion import padded_convolution
from calib.graph.queries import constant, is_constant, operand, optional, sole_reader
from calib.graph.weights import has_plain_weights, read_bias, scale_outputs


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
