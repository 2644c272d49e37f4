"""Rules for a Q/DQ model: whether a TensorRT version takes it, and what makes its engine slow."""

import math
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from calib.errors import option
from calib.findings import NO_ACTION, Finding, Severity
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, is_a, operator, weight_axis
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.fusion import fused_chains, residual_adds
from calib.graph.patterns.layers import Edge, Layer, edges_from
from calib.graph.qdq import private_qdq, quantizers, stored_types
from calib.graph.queries import activation_inputs, dimensions, name_of, operand
from calib.graph.weights import groups_of
from calib.outputs import MODEL_MARK, QUANTIZED_MODEL
from calib.quantize.plan.plan import Plan, node_of
from calib.quantize.plan.spec import FP8, INT8
from calib.quantize.plan.speed import unfused_because
from calib.table.targets import Feature, Release

# The sizes under which NVIDIA's Model Optimizer leaves a layer in float.
_LEAST_CHANNELS = 16
_OR_TUNE = ", or quantize the float model with `calib tune`."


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


def check_release(model: Model, release: Release | None, dla: bool) -> Iterator[Finding]:
    is_too_old = release is None or (release.takes(Feature.DLA) and not release.takes(Feature.QDQ_ON_DLA))
    if dla and model.has_qdq and is_too_old:
        message = "The model has Q/DQ nodes, which DLA does not accept in TensorRT 10.7 and earlier."
        remedy = "Convert it to a float model and a calibration cache, with `calib run --float-model`."
        yield Finding("dla-qdq", "error" if release else "warning", None, message, remedy)
    if release is None:
        return
    for cause, remedy in release.refusals(features_of(model)):
        yield Finding("unsupported", "error", None, cause, remedy)
    if (newest := release.newest_opset) and (opset := model.ir.opset_imports.get("", 0)) > newest:
        message = f"The model has opset {opset}, and the parser of {release} is documented up to {newest}."
        remedy = f"If the build fails, export the model with opset {newest}."
        yield Finding("opset", "warning", None, message, remedy)


def check_speed(quantized: Model, model: Model, plan: Plan, release: Release | None) -> Iterator[Finding]:
    """`model` and `plan` are those that `read_qdq` finds in `quantized`."""
    is_typed = not (release and release.takes_tables)
    is_ours = quantized.ir.metadata_props.get(MODEL_MARK) == QUANTIZED_MODEL.name
    for finding in (
        *_check_layers(model, plan),
        *_check_attention(model, plan, release),
        *_check_fusions(model, plan),
        *_check_concats(model, plan),
        *(_check_kernels(plan, release) if release else ()),
    ):
        if is_ours and finding.remedy.endswith(_OR_TUNE):
            remedy = "calib placed it so to keep the accuracy, or because of what was excluded. No action is needed."
            yield replace(finding, severity="info", remedy=remedy)
        else:
            yield finding
    if is_typed and not model.has_float16:
        message = "The unquantized layers are float32, so TensorRT 11 and TensorRT-RTX run them in FP32."
        remedy = f"Pass {option('fp16')} when you export, tune or build the model."
        yield Finding("fp32-rest", "info", None, message, remedy)


def _check_kernels(plan: Plan, release: Release) -> Iterator[Finding]:
    """What an old TensorRT builds, but has no fast kernel for."""
    layers = [(layer, plan.specs[layer.inputs[0]].format) for layer in plan.quantized_layers if layer.inputs]
    has_fp8_convolution = any(format is FP8 and is_a(layer.op, Trait.CONVOLUTION) for layer, format in layers)
    needed = {
        Feature.FP8_CONVOLUTIONS: has_fp8_convolution and release.takes(Feature.FP8),
        Feature.INT8_ATTENTION: any(format is INT8 and layer.block for layer, format in layers),
    }
    for cause, remedy in release.refusals([feature for feature in needed if needed[feature]]):
        yield Finding("slow-version", "warning", None, cause, remedy)


def _check_attention(model: Model, plan: Plan, release: Release | None) -> Iterator[Finding]:
    """It is only a note if nothing can be done, or if only a TensorRT that was not named leaves the block unfused."""
    is_typed = not (release and release.takes_tables)
    for block in find_attention(model.ir.graph):
        name = block.softmax.name or name_of(block.softmax.outputs[0])
        spec = plan.specs.get(Edge.into(block.scores, 0))
        if cause := unfused_because(block, plan, is_typed=is_typed):
            message = f"'{name}' is in an attention block that TensorRT will not fuse, because {cause}."
            severity: Severity = "warning"
            if any(Edge.into(node, i) in plan.specs for node in (block.scores, block.mix) for i in (0, 1)):
                remedy = f"Take the Q/DQ nodes out of the block, which then fuses in FP16{_OR_TUNE}"
            elif unfused_because(block, plan):
                severity = "info"
                remedy = "No precision helps. Only a change to the model would let it fuse."
            elif model.has_float16:
                remedy = "The rest is float16 already, so this block probably needs the range of float32."
            else:
                severity = "warning" if release else "info"
                remedy = f"Pass {option('fp16')} when you export, tune or build the model."
            yield Finding("unfused-attention", severity, name, message, remedy)
            continue
        most = spec and spec.format.attention.most_tokens
        is_dynamic = not all((dimensions(block.scores.outputs[0]) or [None])[-2:])
        limit = f", if the engine is built for at most {most} tokens" if most and is_dynamic else ""
        message = f"'{name}' is in an attention block that fuses in {spec.format if spec else 'FP16'}{limit}."
        yield Finding("fused-attention", "info", name, message, NO_ACTION)


def _check_layers(model: Model, plan: Plan) -> Iterator[Finding]:
    first = next((layer for layer in plan.layers if layer.op == "Conv"), None)
    for layer in plan.layers:
        specs = [plan.specs.get(Edge(layer.output, index)) for index in (0, 1)]
        if layer.name in plan.float_layers:
            yield _float_layer(layer, plan.float_layers[layer.name], has_qdq=any(specs))
            continue
        node = node_of(model, layer.output)
        if any(plan.specs[edge].axis is not None for edge in layer.inputs):
            message = "has per-channel input scales, so TensorRT runs it in float or rejects it"
            yield _warning("activation-axis", layer.name, message, "Give each activation a single scale")
        if layer.weights and (axis := plan.specs[layer.weights].axis) is not None:
            rank = len(operand(node, layer.weights.index).shape or ())
            if axis != (wanted := weight_axis(node, layer.weights.index, rank)):
                message = (
                    f"has weight scales along axis {axis}, but its output channels are axis {wanted}, "
                    "so TensorRT runs it in float or rejects it"
                )
                yield _warning("weight-axis", layer.name, message, "Quantize weights by output channel")
        is_fp8 = any(spec and spec.format is FP8 for spec in specs)
        if is_fp8 and has_trait(node, Trait.CONVOLUTION) and groups_of(node) > 1:
            message = "is a grouped or depthwise convolution, for which TensorRT has no fast FP8 kernel"
            yield _warning("fp8-grouped", layer.name, message, "Leave such layers in FP16")
        elif layer is not first and not layer.block and (size := _too_small(node, is_fp8)):
            message = f"'{layer.name}' is probably no faster than in FP16, because {size}."
            yield Finding(
                "small-layer", "info", layer.name, message, f"Time it in float too, with {option('exclude')}."
            )


def _warning(rule: str, name: str, message: str, remedy: str) -> Finding:
    return Finding(rule, "warning", name, f"'{name}' {message}.", f"{remedy}{_OR_TUNE}")


def _float_layer(layer: Layer, reason: str, *, has_qdq: bool) -> Finding:
    if has_qdq and not layer.block:
        message = f"runs in float, since {reason}, so the Q/DQ nodes on one input gain nothing"
        return _warning("float-layer", layer.name, message, "Quantize both inputs to the same format")
    message = f"'{layer.name}' runs in float" + (f", since {layer.obstacle}." if layer.obstacle else ".")
    return Finding("float-layer", "info", layer.name, message, "No action is needed if that is intended.")


def _too_small(node: ir.Node, is_fp8: bool) -> str | None:
    source, weights, result = (
        dimensions(each) for each in (operand(node, 0), operand(node, 1), node.outputs[0])
    )
    if not has_trait(node, Trait.CONVOLUTION):
        depth = source[0 if node.attributes.get_int("transA") else -1] if source else None
        if result and result[-1] and min(result[-1], depth or result[-1]) < _LEAST_CHANNELS:
            return f"it has fewer than {_LEAST_CHANNELS} inputs or outputs"
        return "it multiplies a single row" if result and set(result[:-1]) <= {1} else None
    if not weights or None in weights:
        return None
    sizes, groups = [size or 1 for size in weights], groups_of(node)
    if (channels := min(sizes[0], sizes[1] * groups)) < _LEAST_CHANNELS + is_fp8:
        return f"it has only {channels} input or output channels"
    area = math.prod(sizes[2:])
    return (
        f"its kernel has {area} elements, too many for FP8" if is_fp8 and area > FP8.largest_kernel else None
    )


def _check_fusions(model: Model, plan: Plan) -> Iterator[Finding]:
    chains, residuals = fused_chains(model.ir.graph), residual_adds(model.ir.graph)
    for layer in plan.quantized_layers:
        if not has_trait(node := node_of(model, layer.output), Trait.CONVOLUTION):
            continue
        inner = (model.values[name] for name in chains.get(layer.output, ())[:-1])
        if cut := [edge for value in inner for edge in edges_from(value) if edge in plan.specs]:
            follower = node_of(model, cut[0].reader).op_type
            message = (
                f"has Q/DQ nodes before the {follower} that follows it, which can stop the two from fusing"
            )
            remedy = "Quantize only after the activation and the residual Add"
            yield _warning("broken-fusion", layer.name, message, remedy)
        if node in residuals and Edge.into(*residuals[node]) not in plan.specs:
            message = (
                f"is added to '{name_of(operand(*residuals[node]))}', which is not quantized there, "
                "so the layer must write float and another kernel must quantize the sum"
            )
            yield _warning("float-residual", layer.name, message, "Put Q/DQ nodes on the Add's skip input")


def _check_concats(model: Model, plan: Plan) -> Iterator[Finding]:
    for node in model.ir.graph:
        if operator(node) != "Concat" or not any(edge in plan.specs for edge in edges_from(node.outputs[0])):
            continue
        # An input that is quantized for another reader is stored at that scale too.
        values = [node.outputs[0], *activation_inputs(node)]
        ranges = {
            plan.specs[edge].range for value in values for edge in edges_from(value) if edge in plan.specs
        }
        if len(ranges) > 1:
            message = (
                f"concatenates tensors with ranges from {min(ranges):.4g} to {max(ranges):.4g}, so TensorRT "
                "must requantize them and cannot write them in place"
            )
            remedy = "Give a Concat's inputs and output the same scale if accuracy allows"
            yield _warning("concat-scales", node.name or name_of(node.outputs[0]), message, remedy)
