"""Rules on whether TensorRT will accept a model at all: its Q/DQ nodes, its number formats and its opset."""

from collections.abc import Iterator

import onnx_ir as ir

from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.qdq import check_quantizers as check_quantizers
from calib.graph.qdq import is_quantized as is_quantized
from calib.graph.qdq import private_qdq, quantizers, stored_types
from calib.graph.qdq import refuse_private_qdq as refuse_private_qdq
from calib.graph.queries import operand
from calib.table.targets import Feature, Release


def features_of(model: Model) -> set[Feature]:
    """What the model asks of TensorRT."""
    private = private_qdq(model)
    used = {
        Feature.QDQ: model.has_qdq or bool(private),
        Feature.FP8: ir.DataType.FLOAT8E4M3FN in stored_types(model) or "TRT_FP8DequantizeLinear" in private,
        Feature.FLOAT16_SCALES: any(
            operand(each.node, 1).dtype == ir.DataType.FLOAT16 for each in quantizers(model.ir.graph)
        ),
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
