"""Rules on whether TensorRT will accept a model at all: its Q/DQ nodes, its number formats and its opset."""

from collections.abc import Iterator

import onnx_ir as ir

from calib.errors import CalibError
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.queries import constant, is_constant, name_of, operand, optional
from calib.table.targets import Feature, Release

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_INTEGER_OPERATORS = ("QLinear", "QGemm", "QAttention", "DynamicQuantize", "ConvInteger", "MatMulInteger")
# Each rule's message, and the settings with which ONNX Runtime's quantizer avoids it.
_RULES = {
    "integer-operator": (
        "This operator computes on integers, and TensorRT only accepts Q/DQ nodes with constant scales.",
        "quantize_static and QuantFormat.QDQ",
    ),
    "zero-point": (
        "Its zero point is not zero, and TensorRT only supports symmetric quantization.",
        "ActivationSymmetric and WeightSymmetric",
    ),
    "unsigned-type": (
        "It is quantized to uint8, which TensorRT rejects, or reads as int8 and so clips.",
        "QuantType.QInt8",
    ),
    "wide-type": (
        "It is quantized to integers of more than 8 bits, which TensorRT does not accept, even for a bias.",
        "QuantType.QInt8 and QuantizeBias off",
    ),
    "unusable-scale": (
        "TensorRT needs every scale to be above zero, and this tensor has one that is not.",
        "",
    ),
}
_TYPE_RULES = {ir.DataType.UINT8: "unsigned-type"} | dict.fromkeys(
    (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.INT32), "wide-type"
)


def is_quantized(model: Model) -> bool:
    return model.has_qdq or any(map(_is_integer_operator, model.ir.graph.all_nodes()))


def private_qdq(model: Model) -> list[str]:
    """The operators, such as TRT_FP8QuantizeLinear, that TensorRT defined for formats which ONNX did not yet have."""
    operators = {node.op_type for node in model.ir.graph.all_nodes()}
    return sorted(each for each in operators if each.startswith("TRT_") and each.endswith(_QDQ))


def refuse_private_qdq(model: Model, remedy: str) -> None:
    if operators := private_qdq(model):
        raise CalibError(
            f"{model.name} is quantized with TensorRT's own {operators[0]} nodes, which calib cannot read. {remedy}"
        )


def stored_types(model: Model) -> set[ir.DataType]:
    """The types that the model's Q/DQ nodes quantize to."""
    return {_stored_type(node) for node in _qdq_nodes(model)}


def features_of(model: Model) -> set[Feature]:
    """What the model asks of TensorRT."""
    private = private_qdq(model)
    used = {
        Feature.QDQ: model.has_qdq or bool(private),
        Feature.FP8: ir.DataType.FLOAT8E4M3FN in stored_types(model) or "TRT_FP8DequantizeLinear" in private,
        Feature.FLOAT16_SCALES: any(operand(n, 1).dtype == ir.DataType.FLOAT16 for n in _qdq_nodes(model)),
    }
    return {feature for feature, is_used in used.items() if is_used}


def uses_float16(model: Model) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for value in model.values.values())


def check_release(model: Model, release: Release | None, dla: bool) -> Iterator[Finding]:
    is_too_old = release is None or (release.takes(Feature.DLA) and not release.takes(Feature.QDQ_ON_DLA))
    if dla and model.has_qdq and is_too_old:
        message = "The model has Q/DQ nodes, which DLA does not accept in TensorRT 10.7 and earlier."
        remedy = "Convert it to a float model and a calibration cache, with --float-model of `calib run`."
        yield Finding("dla-qdq", "error" if release else "warning", None, message, remedy)
    if release is None:
        return
    for cause, remedy in release.refusals(features_of(model)):
        yield Finding("unsupported", "error", None, cause, remedy)
    if (newest := release.newest_opset) and (opset := model.ir.opset_imports.get("", 0)) > newest:
        message = f"The model has opset {opset}, and the parser of {release} is documented up to {newest}."
        remedy = f"If the build fails, export the model with opset {newest}."
        yield Finding("opset", "warning", None, message, remedy)


def check_quantizers(model: Model) -> Iterator[Finding]:
    """One finding for each quantized tensor and each rule that it breaks."""
    graph = model.ir.graph
    found = [
        ("integer-operator", node.name or name_of(node.outputs[0]))
        for node in graph.all_nodes()
        if _is_integer_operator(node)
    ]
    for node in _qdq_nodes(model):
        tensor = operand(node, 0)
        if node.op_type == "DequantizeLinear" and operator(quantize := tensor.producer()) == "QuantizeLinear":
            assert quantize is not None
            tensor = operand(quantize, 0)
        scale, zero_point = operand(node, 1), optional(node, 2)
        broken = {
            _TYPE_RULES.get(_stored_type(node), ""): _stored_type(node) in _TYPE_RULES,
            "zero-point": is_constant(zero_point) and constant(zero_point).astype(float).any(),
            "unusable-scale": is_constant(scale) and not (constant(scale).astype(float) > 0).all(),
        }
        found += [(rule, name_of(tensor)) for rule, is_broken in broken.items() if is_broken]
    for rule, name in dict.fromkeys(found):
        message, settings = _RULES[rule]
        remedy = f"In ONNX Runtime, use {settings}. Or quantize" if settings else "Quantize"
        yield Finding(rule, "error", name, message, f"{remedy} the float model with `calib tune`.")


def _qdq_nodes(model: Model) -> list[ir.Node]:
    return [node for node in model.ir.graph.all_nodes() if node.op_type in _QDQ and len(node.inputs) > 1]


def _is_integer_operator(node: ir.Node) -> bool:
    return node.op_type.startswith(_INTEGER_OPERATORS)


def _stored_type(node: ir.Node) -> ir.DataType:
    """With neither a zero point nor `output_dtype`, ONNX says uint8, but TensorRT's parser takes int8."""
    if (zero_point := optional(node, 2)) is not None and zero_point.dtype is not None:
        return zero_point.dtype
    if node.op_type == "DequantizeLinear" and is_constant(node.inputs[0]):
        return operand(node, 0).dtype or ir.DataType.INT8
    return ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.INT8)
