"""Fits every quantized layer in turn, on the inputs that the layers fitted before it really give."""

from collections.abc import Callable, Sequence
from itertools import dropwhile, zip_longest

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.operators import weight_axis
from calib.graph.patterns.layers import Edge, Layer
from calib.graph.queries import constant
from calib.graph.weights import bias_slot, read_bias, read_matrix, write_bias, write_matrix
from calib.progress import progress_bar
from calib.quantize.plan.plan import SENSITIVE, Plan
from calib.quantize.plan.spec import NumberFormat, Spec, scales_for
from calib.quantize.steps.im2col import Columns
from calib.quantize.steps.step import Candidate, Context
from calib.quantize.steps.walk import Walk
from calib.runtime.resources import trim_heap
from calib.runtime.segments import Segments

_OUTLIER = 4

# From weights (group, channel, feature) to weights on their grid, and their scales. It gets centred columns to fit on
# and to check on, whose outputs are what the weights still get wrong. A float layer has no format.
Rounding = Callable[[np.ndarray, Columns, Columns, NumberFormat | None], tuple[np.ndarray, np.ndarray]]


def fit_layers(candidate: Candidate, context: Context, rounding: Rounding) -> Candidate:
    """Each layer's weights are put on their grid by `rounding`, and its bias takes up the mean error."""
    context.tidy()
    plan, fitted = candidate.plan, candidate.model.with_graph(candidate.model.copy_ir())
    exact, rounded = (
        Segments(context.device, each, context.scorer.panel.tensors) for each in (candidate.model, fitted)
    )
    walk = Walk(exact, rounded, context)
    layers = [layer for layer in _layers_to_fit(plan) if walk.can_fit(layer)]
    if not layers:
        return candidate
    starts = [exact.liveness.made_at(layer.output) for layer in layers]
    # Fitted weights are on their grid already, so the walk need not round them again.
    walking = plan.only(plan.specs.keys() - {layer.weights for layer in layers})
    editor, specs = Editor(fitted.ir.graph), dict(plan.specs)
    with progress_bar("Fitting weights", len(layers), unit="layers") as advance:
        for layer, start, following in zip_longest(layers, starts, starts[1:]):
            walk.admit(start, walking)
            stop, node = following or start + 1, rounded.nodes[start]
            spec = None if layer.name in plan.float_layers else plan.specs[layer.inputs[0]]
            fitting, checking = walk.observe(start, stop, spec)
            trim_heap()
            if fitting.patches.size:  # A second stage may get no rows from any of the samples.
                with context.device.blas_for(fitting.multiply_adds):
                    specs |= _fit(editor, node, fitting, checking, spec.format if spec else None, rounding)
            del fitting, checking  # They are the largest arrays of the search.
            walk.advance(start, stop, walking)
            trim_heap()
            advance(1)
    return Candidate(fitted.with_graph(fitted.ir), plan.with_specs(specs), is_fitted=True)


def fit_matrix(
    weights: np.ndarray,
    fitting: Columns,
    checking: Columns,
    format: NumberFormat | None,
    rounding: Rounding,
    *,
    has_bias: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rounded weights, their scales and what to add to the bias. The columns lack it, and are overwritten."""
    parts = (fitting, checking)
    for part in parts:
        part.outputs[...] -= weights @ part.patches
    influences = _influences(parts)
    means = _centre(parts, influences) if has_bias else None
    for part, influence in zip(parts, influences, strict=True):
        part.patches[...] *= np.sqrt(influence)
        part.outputs[...] *= np.sqrt(influence)
    rounded, scales = map(np.asarray, rounding(weights, fitting, checking, format))
    shift = means.errors(rounded - weights) if means else np.zeros_like(scales)
    return rounded, scales.ravel(), shift.ravel()


def nearest(
    weights: np.ndarray, _: Columns, __: Columns, format: NumberFormat | None
) -> tuple[np.ndarray, np.ndarray]:
    if format is None:
        return weights, np.ones_like(weights[..., :1])
    scales = scales_for(format, np.abs(weights).max(-1, keepdims=True))
    return format.round(weights / scales) * scales, scales


def _layers_to_fit(plan: Plan) -> list[Layer]:
    """A layer that the search left in float can undo earlier layers' errors. One that the user excluded is kept."""
    ours = (each for each in plan.layers if plan.float_layers.get(each.name, SENSITIVE) == SENSITIVE)
    return list(dropwhile(lambda each: each.name in plan.float_layers, ours))


def _fit(
    editor: Editor,
    node: ir.Node,
    fitting: Columns,
    checking: Columns,
    format: NumberFormat | None,
    rounding: Rounding,
) -> dict[Edge, Spec]:
    matrix, bias = read_matrix(node), read_bias(node)
    if node.op_type != "MatMul":
        for part in (fitting, checking):
            part.outputs[...] -= bias.reshape(len(matrix), -1, 1)
    flat, has_bias = matrix.reshape(*matrix.shape[:2], -1), bias_slot(node) is not None
    weights, scales, shift = fit_matrix(flat, fitting, checking, format, rounding, has_bias=has_bias)
    write_matrix(editor, node, weights.reshape(matrix.shape))
    write_bias(editor, node, bias + shift)
    axis = weight_axis(node, 1, constant(node.inputs[1]).ndim)
    return {Edge.into(node, 1): Spec(format, scales, axis)} if format else {}


def _influences(parts: Sequence[Columns]) -> list[np.ndarray]:
    """How much each place counts: fully, unless its error is far beyond the usual.

    A transformer has a few tokens with huge values. Least squares would harm all the others to suit them.
    """
    energies = [np.asarray(np.square(part.outputs).sum((0, 1))) for part in parts]
    limit = _OUTLIER * np.quantile(np.concatenate(energies), 0.75)
    return [
        np.divide(limit, each, out=np.ones_like(each), where=(each > limit) & (limit > 0))
        for each in energies
    ]


def _centre(parts: Sequence[Columns], influences: Sequence[np.ndarray]) -> Columns:
    """Take out the means, which are the bias's to match, and return them."""
    total = sum(each.sum() for each in influences)
    patches = sum(part.patches @ each[:, None] for part, each in zip(parts, influences, strict=True)) / total
    outputs = sum(part.outputs @ each[:, None] for part, each in zip(parts, influences, strict=True)) / total
    for part in parts:
        part.patches[...] -= patches
        part.outputs[...] -= outputs
    return Columns(np.asarray(patches), np.asarray(outputs))
