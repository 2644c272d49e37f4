"""Raises a model's opset to one that has the Q/DQ nodes that TensorRT needs."""

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from calib.errors import CalibError
from calib.graph.edits import Editor
from calib.graph.operators import operator
from calib.graph.queries import constant, is_constant, label, name_of, operand

# The converter reads small constants, such as a Resize's scales, and has no use for weights.
_SMALL = 1024
_PLUGIN_DOMAIN = "calib.plugins"
_REPLACED = ("Upsample", "Scatter")
# half_pixel's coordinates are those of tf_half_pixel_for_nn less a half, so these roundings pick the same pixels.
_HALF_A_PIXEL_UP = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
_COORDINATES = "coordinate_transformation_mode"


def raised(model: ir.Model, opset: int, source: str) -> ir.Model:
    """`model` at `opset` or later, with its tensor names and plugin nodes as they were."""
    old = model.opset_imports.get("", opset)
    if old >= opset:
        return model
    skeleton = model.clone()
    weights = _detach_weights(skeleton.graph)
    _hide_plugins(skeleton)
    _replace_tensorflow_coordinates(skeleton.graph, source)
    try:
        result = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(skeleton), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise CalibError(
            f"{source}: its opset {old} cannot be raised to {opset}, which Q/DQ nodes need ({error}). "
            f"Export the model again at opset {opset} or later."
        ) from error
    _restore_plugins(result)
    _restore_names(model.graph, result.graph)
    _attach_weights(result.graph, weights)
    if old < 11:
        _keep_old_resizing(result.graph)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    result.ir_version = max(result.ir_version, needed)
    return result


def _replace_tensorflow_coordinates(graph: ir.Graph, source: str) -> None:
    """Opset 13 dropped the mode in which older versions of tf2onnx write a nearest Resize."""
    for node in graph.all_nodes():
        if operator(node) == "Resize" and node.attributes.get_string(_COORDINATES) == "tf_half_pixel_for_nn":
            rounding = _HALF_A_PIXEL_UP.get(node.attributes.get_string("nearest_mode", "round_prefer_floor"))
            if rounding is None or node.attributes.get_string("mode", "nearest") != "nearest":
                raise CalibError(
                    f"{source}: {label(node)} uses tf_half_pixel_for_nn in a way that opset 13 cannot express. "
                    "Export the model again at opset 13 or later."
                )
            node.attributes.add(ir.AttrString(_COORDINATES, "half_pixel"))
            node.attributes.add(ir.AttrString("nearest_mode", rounding))


def _keep_old_resizing(graph: ir.Graph) -> None:
    """Up to opset 10, coordinates are asymmetric, and `nearest` rounds down to enlarge and up to shrink."""
    editor = Editor(graph)
    for node in [each for each in graph.all_nodes() if operator(each) == "Resize"]:
        node.attributes.add(ir.AttrString(_COORDINATES, "asymmetric"))
        node.attributes.add(ir.AttrString("nearest_mode", "floor"))
        scales = operand(node, 2)
        only_enlarges = is_constant(scales) and (constant(scales) >= 1).all()
        if only_enlarges or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        if is_constant(scales) and (constant(scales) <= 1).all():
            node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
            continue
        name = name_of(node.outputs[0])
        one = editor.add_constant(f"{name}_one", np.ones(1, np.float32))
        down, up = (editor.make_node(op, [scales, one], f"{name}_{op.lower()}") for op in ("Min", "Max"))
        inputs = [operand(node, 0), node.inputs[1], down.outputs[0]]
        shrink = ir.node(
            "Resize", inputs, node.attributes.copy(), outputs=[ir.val(editor.fresh(f"{name}_shrunk"))]
        )
        shrink.attributes.add(ir.AttrString("nearest_mode", "ceil"))
        node.prepend([down, up, shrink])
        node.replace_input_with(0, shrink.outputs[0])
        node.replace_input_with(2, up.outputs[0])


def _restore_names(before: ir.Graph, after: ir.Graph) -> None:
    """Where the converter replaces a node, as it does Upsample, it renames the output. Its readers still find it."""
    known = {name_of(value): value for node in after for value in node.outputs}
    for node in reversed(before):
        twin = known.get(name_of(node.outputs[0]))
        if (
            twin is None
            or (reader := twin.producer()) is None
            or reader.op_type not in (node.op_type, "Resize")
        ):
            continue
        for old, new in zip(node.inputs, reader.inputs, strict=False):
            source = old.producer() if old else None
            if old and new and source and source.op_type in _REPLACED and name_of(old) not in known:
                new.name = old.name
                known[name_of(old)] = new


def _detach_weights(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Turn weights into inputs, so that no model is too large for a protobuf."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size > _SMALL:
            weights[name] = tensor
            del graph.initializers[name]
            value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
    return weights


def _attach_weights(graph: ir.Graph, weights: dict[str, ir.TensorProtocol]) -> None:
    for value in list(graph.inputs):
        if name_of(value) in weights:
            graph.inputs.remove(value)
            value.const_value = weights[name_of(value)]
            graph.register_initializer(value)


def _hide_plugins(model: ir.Model) -> None:
    """TensorRT's plugins often sit in the standard domain, where the converter would refuse them."""
    for node in model.graph.all_nodes():
        if node.domain == "" and not onnx.defs.has(node.op_type):
            node.domain = _PLUGIN_DOMAIN
    model.opset_imports[_PLUGIN_DOMAIN] = 1


def _restore_plugins(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain == _PLUGIN_DOMAIN:
            node.domain = ""
    del model.opset_imports[_PLUGIN_DOMAIN]
