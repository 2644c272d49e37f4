"""Rules on what makes a Q/DQ model's engine slow: layers in float, broken fusions, and layers too small to gain."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from calib.audit.rules.attention import check_attention
from calib.audit.rules.support import uses_float16
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator, weight_axis
from calib.graph.patterns.fusion import fused_chains, residual_adds
from calib.graph.patterns.layers import Edge, Layer, edges_from
from calib.graph.queries import activation_inputs, dimensions, name_of, operand
from calib.quantize.plan.plan import Plan, node_of
from calib.quantize.plan.read_qdq import read_qdq
from calib.quantize.plan.spec import FP8
from calib.table.targets import Release

_OR_TUNE = "or quantize the float model with `calib tune`."
# The sizes under which NVIDIA's Model Optimizer leaves a layer in float.
_LEAST_CHANNELS = 16


def check_speed(quantized: Model, release: Release | None) -> Iterator[Finding]:
    model, plan = read_qdq(quantized)
    yield from _check_layers(model, plan)
    is_typed = not (release and release.takes_tables)
    yield from check_attention(model, plan, is_typed=is_typed)
    yield from _check_fusions(model, plan)
    yield from _check_concats(model, plan)
    if is_typed and not uses_float16(quantized):
        message = "The unquantized layers are float32, so TensorRT 11 and TensorRT-RTX run them in FP32."
        yield Finding(
            "fp32-rest", "info", None, message, "Pass --fp16 when you export, tune or build the model."
        )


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
        if layer is not first and not layer.block and (size := _too_small(node, is_fp8)):
            message = f"'{layer.name}' is probably no faster than in FP16, because {size}."
            yield Finding(
                "small-layer", "info", layer.name, message, "Use --exclude to time it in float too."
            )


def _warning(rule: str, name: str, message: str, remedy: str) -> Finding:
    return Finding(rule, "warning", name, f"'{name}' {message}.", f"{remedy}, {_OR_TUNE}")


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
    sizes, groups = [size or 1 for size in weights], node.attributes.get_int("group", 1)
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
