"""How large a model's tensors get, and how many multiply-adds its layers take."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError
from calib.graph.edits import Editor
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.queries import name_of, operand
from calib.graph.shapes import inferred_shapes

Shapes = Mapping[str, Sequence[int]]


def tensor_shapes(model: Model, feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """The shapes of the weights and float tensors when the model is given `feeds`, as far as they can be known.

    An input that `feeds` lacks is taken to be one sample of ones, if the model states its size.
    """
    feeds = {
        spec.name: np.ones([size or 1 for size in spec.shape], spec.dtype)
        for spec in model.inputs
        if spec.shape is not None and None not in spec.shape[1:]
    } | dict(feeds)
    shapes = inferred_shapes(model.ir, {name: array.shape for name, array in feeds.items()})
    # Shape inference loses track in a transformer's Reshapes, so the model may have to run once.
    unknown = [name for name in model.activations if name not in shapes and name not in model.blocked]
    if unknown and len(feeds) >= len(model.inputs):
        with suppress(CalibError):
            shapes |= _shapes_in_a_run(model, unknown, feeds)
    return shapes


def multiply_adds(model: Model, feeds: Feeds) -> dict[ir.Node, int | None]:
    """Each layer's count for the whole of `feeds`, or None where it cannot be known."""
    shapes = tensor_shapes(model, feeds)
    return {
        node: multiply_adds_of(node, shapes)
        for node in model.ir.graph.all_nodes()
        if has_trait(node, Trait.LAYER | Trait.OPAQUE_LAYER)
    }


def multiply_adds_of(layer: ir.Node, shapes: Shapes) -> int | None:
    if not (has_trait(layer, Trait.LAYER) or operator(layer) == "Attention"):
        return None
    first, second, result = (
        shapes.get(name_of(value)) for value in (operand(layer, 0), operand(layer, 1), layer.outputs[0])
    )
    if not (first and second) or result is None:
        return None
    if layer.op_type == "Conv":
        return math.prod(result) * math.prod(second[1:])
    if layer.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    if layer.op_type == "Attention":
        return (math.prod(first) + math.prod(result)) * second[-2]
    return math.prod(result) * first[0 if layer.attributes.get_int("transA") else -1]


def _shapes_in_a_run(model: Model, names: Sequence[str], feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """Only the shapes leave the session, so no tensor is held for longer than usual."""
    probe = model.with_graph(model.copy_ir())
    editor = Editor(probe.ir.graph)
    values = ir.convenience.create_value_mapping(probe.ir.graph)
    outputs = {
        name: name_of(editor.add_node_after(values[name], "Shape", [values[name]], f"{name}_shape"))
        for name in names
    }
    results = OrtRunner(probe, list(outputs.values()), optimise=False)(feeds)
    return {name: tuple(results[output].tolist()) for name, output in outputs.items()}
