"""Types and shapes of tensors, by ONNX's shape inference."""

import math
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from calib.graph.queries import dimensions, inlined, name_of, reads, writes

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


def inferred_shapes(model: ir.Model, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """The shapes that follow wholly from those of the inputs, with the weights' own."""
    shapes = {name: tuple(shape) for name, shape in input_shapes.items()}
    for name, value in model.graph.initializers.items():
        if value.const_value is not None:
            shapes[name] = tuple(value.const_value.shape.numpy())
    for name, value in _inferred(model, input_shapes).items():
        if (sizes := dimensions(value)) is not None and None not in sizes:
            shapes[name] = tuple(filter(None, sizes))
    return shapes


def tensor_sizes(model: ir.Model, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Estimated values in each tensor. One that defies inference is taken to be as large as its sources."""
    shapes = inferred_shapes(model, input_shapes)
    sizes = {name: math.prod(shape) for name, shape in input_shapes.items()}
    for node in model.graph:
        guess = max((sizes.get(name_of(value), 0) for value in reads(node)), default=0)
        for name in map(name_of, writes(node)):
            sizes[name] = math.prod(shapes[name]) if name in shapes else guess
    return sizes


def _inferred(model: ir.Model, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, ir.Value]:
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
