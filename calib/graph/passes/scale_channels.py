"""Multiplies each channel of some layers' input by a gain, and divides their weights by it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.layers import reshaped_from
from calib.graph.queries import activation_inputs, constant, data_readers, is_constant, name_of, operand
from calib.graph.weights import (
    channel_axis,
    has_plain_weights,
    read_bias,
    read_matrix,
    scale_inputs,
    scale_outputs,
    write_bias,
)

_Fold = Callable[[Editor, np.ndarray], None]
# For the output of each attention block, its V.
Values = Mapping[ir.Value, ir.Value]


def scale_channels(editor: Editor, layers: Sequence[ir.Node], gains: np.ndarray, values: Values) -> None:
    """`layers` read one tensor. The gains are folded into constants before it, or else go into a Mul of their own."""
    if (folds := folds_for(layers, values)) is not None:
        for fold in folds:
            fold(editor, gains)
    else:
        given, dtype = operand(layers[0], 0), constant(layers[0].inputs[1]).dtype
        factors = editor.add_constant(
            f"{name_of(given)}_gains", _spread(gains, _trailing_axes(layers[0])).astype(dtype)
        )
        smoothed = editor.add_node_after(given, "Mul", [given, factors], f"{name_of(given)}_smoothed")
        smoothed.type, smoothed.shape = ir.TensorType(ir.DataType.from_numpy(dtype)), given.shape
        for layer in layers:
            layer.replace_input_with(0, smoothed)
    for layer in layers:
        scale_inputs(editor, layer, 1 / gains)


def folds_for(layers: Sequence[ir.Node], values: Values) -> list[_Fold] | None:
    """The edits that apply gains to the input of `layers` with no new node, or None if there are none."""
    groups, _, inputs, _ = read_matrix(layers[0]).shape
    return _Search(_trailing_axes(layers[0]), groups * inputs, values).folds(operand(layers[0], 0), layers)


class _Search:
    """For gains on `channels` channels, whose axis has `trailing` others after it."""

    def __init__(self, trailing: int, channels: int, values: Values) -> None:
        self._trailing, self._channels, self._values = trailing, channels, values

    def folds(self, value: ir.Value, readers: Sequence[ir.Node]) -> list[_Fold] | None:
        """Only `readers` may see the gains, and each only once."""
        node = value.producer()
        seen_by = [use.node for use in value.uses() if not has_trait(use.node, Trait.MEASURES)]
        if node is None or value.is_graph_output() or Counter(seen_by) != Counter(readers):
            return None
        if value in self._values and not self._trailing:
            return self._through_attention(self._values[value])
        if has_plain_weights(node):
            fits = _trailing_axes(node) == self._trailing and read_bias(node).size == self._channels
            return [partial(_scale_layer, node)] if fits else None
        fixed = [index for index, each in enumerate(node.inputs) if is_constant(each)]
        scaled: list[_Fold] = [partial(_scale_constant, node, index, self._trailing) for index in fixed]
        active = activation_inputs(node)
        match operator(node):
            case "LayerNormalization" | "RMSNormalization" if len(active) == 1 and not self._trailing:
                return scaled
            case "Mul" if fixed and constant(node.inputs[fixed[0]]).size > 1:
                return scaled
            case "Add" if len(fixed) == 1:
                before = self.folds(active[0], [node])
                return before and before + scaled
            case "Mul":  # Of a gated MLP's two factors, either will do.
                return next(filter(None, (self.folds(each, [node]) for each in active)), None)
            case "Relu" | "LeakyRelu" | "Identity" | "Cast":
                return self.folds(active[0], [node])
        return None

    def _through_attention(self, value: ir.Value) -> list[_Fold] | None:
        """Attention mixes tokens and not channels, so the gains can go to the layer that makes V."""
        chain = reshaped_from(value)
        if any(len(data_readers(each)) != 1 or each.is_graph_output() for each in chain):
            return None
        return self.folds(chain[-1], data_readers(chain[-1]))


def _trailing_axes(layer: ir.Node) -> int:
    return 0 if channel_axis(layer) == -1 else constant(layer.inputs[1]).ndim - 2


def _spread(gains: np.ndarray, trailing: int) -> np.ndarray:
    return gains.reshape(-1, *[1] * trailing)


def _scale_constant(node: ir.Node, index: int, trailing: int, editor: Editor, gains: np.ndarray) -> None:
    old = constant(node.inputs[index])
    editor.set_constant(node, index, (old * _spread(gains, trailing)).astype(old.dtype))


def _scale_layer(layer: ir.Node, editor: Editor, gains: np.ndarray) -> None:
    if layer.op_type != "MatMul":  # A MatMul's bias is on an Add, which has a fold of its own.
        write_bias(editor, layer, read_bias(layer) * gains)
    scale_outputs(editor, layer, gains)
