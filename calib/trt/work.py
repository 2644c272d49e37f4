"""How many multiply-adds each of a model's layers takes."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from calib.audit.rules.graph import layer_name
from calib.errors import CalibError
from calib.graph.cost import multiply_add_count, sized_by
from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.queries import dimensions, name_of
from calib.trt.shapes import Shape, ShapeRange


def multiply_adds(model: Model, ranges: Mapping[str, ShapeRange]) -> dict[str, int | None]:
    """Each weighted layer's count at the usual shapes of `ranges`, or None where its shapes cannot be known."""
    layers = [
        node for node in model.ir.graph.all_nodes() if has_trait(node, Trait.LAYER | Trait.OPAQUE_LAYER)
    ]
    nodes = [node for node in layers if has_trait(node, Trait.LAYER) or operator(node) == "Attention"]
    tensors = [value for node in nodes for value in sized_by(node) if value.graph is model.ir.graph]
    stated = {name_of(value): dimensions(value) for value in tensors}
    # If the model cannot run, a dynamic first axis is taken for the batch, which scales all layers alike.
    shapes = {
        name: tuple(size or 1 for size in shape)
        for name, shape in stated.items()
        if shape is not None and None not in shape[1:]
    }
    if any(shape is None or None in shape for shape in stated.values()):
        with suppress(CalibError):
            shapes |= _shapes_in_a_run(model, [name for name in stated if name not in model.blocked], ranges)
    counts: dict[str, int | None] = dict.fromkeys(map(layer_name, layers))
    for node in nodes:
        if all(found := [shapes.get(name_of(value), ()) for value in sized_by(node)]):
            counts[layer_name(node)] = multiply_add_count(node, *found)
    return counts


def _shapes_in_a_run(model: Model, names: list[str], ranges: Mapping[str, ShapeRange]) -> dict[str, Shape]:
    """Shape inference loses track in a transformer's Reshapes, so the model runs once, on ones."""
    feeds = {}
    for spec in model.inputs:
        given, declared = ranges.get(spec.name), spec.shape or ()
        if given is not None and given.are_values:
            feeds[spec.name] = np.array(given.usual, spec.dtype).reshape([-1] * len(declared))
        elif given is not None or None not in declared[1:]:
            feeds[spec.name] = np.ones(given.usual if given else [size or 1 for size in declared], spec.dtype)
        else:
            return {}
    probe = model.copy_ir()
    editor, values = Editor(probe.graph), ir.convenience.create_value_mapping(probe.graph)
    nodes = {name: editor.make_node("Shape", [values[name]], "shape") for name in names}
    probe.graph.extend(nodes.values())
    outputs = {name: name_of(node.outputs[0]) for name, node in nodes.items()}
    results = OrtRunner(model.with_graph(probe), list(outputs.values()), optimise=False)(feeds)
    return {name: tuple(results[output].tolist()) for name, output in outputs.items()}
