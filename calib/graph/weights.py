"""A layer's weights: one matrix form for all four operators, and the bias beside it."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.operators import Trait, has_trait, operator, weight_axis
from calib.graph.queries import constant, is_constant, optional, sole_reader


class DerivedWeight(ir.LazyTensor):
    """`function` of `source`, with the same shape and type. The device that runs the model computes it on first use."""

    def __init__(self, source: ir.TensorProtocol, function: Callable[[np.ndarray], np.ndarray]) -> None:
        shape = ir.Shape(source.shape.numpy())
        super().__init__(
            lambda: ir.tensor(np.asarray(function(source.numpy()), order="C")),
            source.dtype,
            shape,
            cache=True,
        )
        self.source, self.function = source, function


def channel_peaks(weights: np.ndarray, axis: int) -> np.ndarray:
    others = tuple(each for each in range(weights.ndim) if each != axis)
    return np.maximum(weights.max(others, initial=0), -weights.min(others, initial=0)).astype(np.float32)


def has_plain_weights(node: ir.Node) -> bool:
    """Whether `node` is its first input times constant weights, plus at most one constant per channel."""
    op = operator(node)
    if not has_trait(node, Trait.LAYER) or not is_constant(node.inputs[1]):
        return False
    bias = optional(node, 2)
    if is_constant(node.inputs[0]) or not (bias is None or is_constant(bias)):
        return False
    if op == "Gemm":
        factors = [node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")]
        one_row = bias is None or constant(bias).shape[:-1] in ((), (1,))
        return factors == [1, 1] and one_row and not node.attributes.get_int("transA", 0)
    return has_trait(node, Trait.CONVOLUTION) or constant(node.inputs[1]).ndim == 2


def channel_axis(layer: ir.Node) -> int:
    """The axis of a plain layer's input and output that counts their channels."""
    return 1 if has_trait(layer, Trait.CONVOLUTION) else -1


def groups_of(node: ir.Node) -> int:
    return node.attributes.get_int("group", 1)


def read_matrix(node: ir.Node) -> np.ndarray:
    """Plain weights in float32, with the axes group, output channel, input channel and kernel tap."""
    weights = constant(node.inputs[1]).astype(np.float32, copy=False)
    groups = groups_of(node)
    matrix = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return matrix.swapaxes(1, 2) if weight_axis(node, 1, 2) else matrix


def write_matrix(editor: Editor, node: ir.Node, matrix: np.ndarray) -> None:
    old = constant(node.inputs[1])
    stored = matrix.swapaxes(1, 2) if weight_axis(node, 1, 2) else matrix
    editor.set_constant(node, 1, stored.reshape(old.shape).astype(old.dtype, copy=False))


def bias_slot(node: ir.Node) -> tuple[ir.Node, int] | None:
    """The input that holds a plain layer's bias, or could. A MatMul's is on the Add that follows it."""
    if node.op_type != "MatMul":
        return node, 2
    add = sole_reader(node.outputs[0])
    if add is None or operator(add) != "Add":
        return None
    index = 1 - add.inputs.index(node.outputs[0])
    bias, width = add.inputs[index], constant(node.inputs[1]).shape[1]
    return (add, index) if is_constant(bias) and constant(bias).shape == (width,) else None


def read_bias(node: ir.Node) -> np.ndarray:
    """A plain layer's bias, one float32 an output channel."""
    groups, outputs = read_matrix(node).shape[:2]
    slot = bias_slot(node)
    bias = optional(*slot) if slot else None
    return np.zeros(groups * outputs, np.float32) + (0 if bias is None else constant(bias).ravel())


def write_bias(editor: Editor, node: ir.Node, bias: np.ndarray) -> None:
    if slot := bias_slot(node):
        editor.set_constant(*slot, bias.astype(constant(node.inputs[1]).dtype))


def scale_outputs(editor: Editor, node: ir.Node, gains: np.ndarray) -> None:
    """Multiply the weights of each output channel by its gain."""
    matrix = read_matrix(node)
    write_matrix(editor, node, matrix * gains.reshape(len(matrix), -1, 1, 1))


def scale_inputs(editor: Editor, node: ir.Node, gains: np.ndarray) -> None:
    """Multiply the weights of each input channel by its gain."""
    matrix = read_matrix(node)
    write_matrix(editor, node, matrix * gains.reshape(len(matrix), 1, -1, 1))
