"""The types and shapes of a model's tensors, and the multiply-adds that follow from them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from calib.errors import CalibError
from calib.graph.edits import Editor
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.queries import dimensions, inlined, name_of, operand, reads, writes

Shapes = Mapping[str, Sequence[int]]

# Shape inference reads small constants, such as a Reshape's target, but never weights.
_READABLE_SIZE = 1024


def infer_shapes(model: ir.Model) -> None:
    """Annotate the main graph afresh, in place: shapes in a file are often stale after surgery on it."""
    inferred = _inferred(model, {})
    for node in model.graph:
        for value in writes(node):
            if (found := inferred.get(name_of(value))) is not None:
                value.type = found.type or value.type
                if not value.is_graph_output() or value.shape is None:
                    value.shape = found.shape


def inferred_shapes(model: ir.Model, input_shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The shapes that follow wholly from those of the inputs, with the weights' own."""
    shapes = {name: tuple(shape) for name, shape in input_shapes.items()}
    for name, value in model.graph.initializers.items():
        if value.const_value is not None:
            shapes[name] = tuple(value.const_value.shape.numpy())
    for name, value in _inferred(model, input_shapes).items():
        if (sizes := dimensions(value)) is not None and None not in sizes:
            shapes[name] = tuple(filter(None, sizes))
    return shapes


def tensor_sizes(model: ir.Model, input_shapes: Shapes) -> dict[str, int]:
    """Estimated values in each tensor. One that defies inference is taken to be as large as its sources."""
    shapes = inferred_shapes(model, input_shapes)
    sizes = {name: math.prod(shape) for name, shape in input_shapes.items()}
    for node in model.graph:
        guess = max((sizes.get(name_of(value), 0) for value in reads(node)), default=0)
        for name in map(name_of, writes(node)):
            sizes[name] = math.prod(shapes[name]) if name in shapes else guess
    return sizes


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
    if operator(layer) in ("LSTM", "GRU", "RNN"):
        steps, *weights = (shapes.get(name_of(operand(layer, index)), ()) for index in range(3))
        return math.prod(steps[:2]) * sum(map(math.prod, weights)) if steps and all(weights) else None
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


def _inferred(model: ir.Model, input_shapes: Shapes) -> dict[str, ir.Value]:
    proto = onnx.ModelProto(ir_version=max(model.ir_version, 4))
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items())
    graph = proto.graph
    for value in model.graph.inputs:
        shape = input_shapes.get(name_of(value))
        stated = value if shape is None else ir.val(value.name, value.dtype, list(shape))
        graph.input.append(ir.serde.serialize_value(stated))
    for name, value in model.graph.initializers.items():
        if (weight := value.const_value) is None:
            continue
        if weight.size <= _READABLE_SIZE:
            graph.initializer.append(inlined(weight, name))
        else:
            graph.input.append(onnx.helper.make_tensor_value_info(name, weight.dtype, weight.shape.numpy()))
    for node in model.graph:
        graph.node.append(ir.serde.serialize_node(node))
        if not onnx.defs.has(node.op_type, node.domain):
            # Only the file knows what a plugin returns.
            graph.value_info.extend(ir.serde.serialize_value(value) for value in writes(node) if value.type)
    try:
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # Shapes only save work; if the graph is broken, ONNX Runtime will say where.
    return {info.name: ir.serde.deserialize_value_info_proto(info, None) for info in proto.graph.value_info}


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
