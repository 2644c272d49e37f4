"""Gives the plan of a Q/DQ model, from a table's scales and TensorRT's rules for fusion."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.passes.nan_guard import can_move_guard
from calib.graph.patterns.attention import find_attention, why_unfused
from calib.graph.patterns.layers import Edge, Layer, reshaped_from, selected_from
from calib.graph.queries import dimensions, name_of
from calib.graph.weights import groups_of
from calib.quantize.plan.exclusions import EXCLUDED, Exclusions
from calib.quantize.plan.plan import Plan, node_of, value_at, weight_spec
from calib.quantize.plan.spec import FP8, INT8, NumberFormat, Spec
from calib.table.scale import SMALLEST_NORMAL, range_of

# Sharing a scale saves a kernel, which is not worth more than two bits.
_MOST_COARSENING = 4
_FIXED_GUARD = "it checks for NaN after its Softmax, and its mask is not applied by an Add"


def place(
    model: Model,
    layers: Sequence[Layer],
    scales: Mapping[str, float],
    exclusions: Exclusions | None = None,
    format: NumberFormat = INT8,
) -> Plan:
    """`scales` are a table's, so in another format than INT8 it is their ranges that are kept."""
    names = {edge: lines_for(model, edge) for layer in layers for edge in (*layer.inputs, *layer.companions)}
    faults = {edge: _fault(edge, names[edge], scales, exclusions or Exclusions()) for edge in names}
    reasons = {}
    for layer in layers:
        # A block fuses only if all its edges are quantized, that of its output included.
        partners = [each for each in layers if each.block == layer.block] if layer.block else []
        needed = [*layer.inputs, *(edge for each in partners for edge in each.edges)]
        if reason := layer.obstacle or next(filter(None, map(faults.get, needed)), None):
            reasons[layer.name] = reason
    quantized = [layer for layer in layers if layer.name not in reasons]
    ranges = {
        edge: range_of(next(scales[name] for name in names[edge] if name in scales))
        for layer in quantized
        for edge in (*layer.inputs, *layer.companions)
        if not faults[edge]
    }
    specs = _shared_specs(model, ranges, format)
    specs |= {
        layer.weights: weight_spec(model, layer.weights, format) for layer in quantized if layer.weights
    }
    return Plan(specs, tuple(layers), reasons)


def with_attention_obstacles(
    model: Model, layers: Sequence[Layer], format: NumberFormat, shapes: Mapping[str, Sequence[int]]
) -> list[Layer]:
    """Attention that does not fuse in 8 bits is slower than in FP16, where it does. `shapes` are measured ones."""
    obstacles = {}
    for block in find_attention(model.ir.graph):
        sizes = [shapes.get(name_of(value)) or dimensions(value) for value in block.operands]
        cause = why_unfused(block, format.attention, sizes) if can_move_guard(block) else _FIXED_GUARD
        if cause:
            obstacles[block.softmax.outputs[0].name] = (
                f"TensorRT cannot fuse its attention block in {format}, as {cause}"
            )
    return [replace(layer, obstacle=layer.obstacle or obstacles.get(layer.block)) for layer in layers]


def with_kernel_obstacles(model: Model, layers: Sequence[Layer], format: NumberFormat) -> list[Layer]:
    """TensorRT runs such a convolution in float whatever its Q/DQ nodes say, so they would only add noise."""

    def obstacle(layer: Layer) -> str | None:
        if not (layer.weights and has_trait(node_of(model, layer.output), Trait.CONVOLUTION)):
            return None
        if format is FP8 and groups_of(node_of(model, layer.output)) > 1:
            return "TensorRT has no fast FP8 kernel for a grouped or depthwise convolution"
        kernel = (dimensions(value_at(model, layer.weights)) or ())[2:]
        if (size := math.prod(each or 1 for each in kernel)) > format.largest_kernel:
            return f"TensorRT has no {format} convolution for a kernel of {size} elements"
        return None

    return [replace(layer, obstacle=layer.obstacle or obstacle(layer)) for layer in layers]


def lines_for(model: Model, edge: Edge) -> list[str]:
    """The names under which a table may know what flows along `edge`."""
    return [name_of(value) for value in reshaped_from(value_at(model, edge))]


def is_sound(scale: float) -> bool:
    return SMALLEST_NORMAL <= scale < math.inf


def input_fault(names: Sequence[str], scales: Mapping[str, float]) -> str | None:
    """Why an input that a table may know by any of `names` cannot be quantized."""
    if (line := next((name for name in names if name in scales), None)) is None:
        return f"the table has no scale for its input '{names[0]}'"
    return None if is_sound(scales[line]) else f"the scale of its input '{line}' is {scales[line]:g}"


def _fault(
    edge: Edge, names: Sequence[str], scales: Mapping[str, float], exclusions: Exclusions
) -> str | None:
    is_excluded = edge.reader in exclusions.nodes or not exclusions.tensors.isdisjoint(names)
    return EXCLUDED if is_excluded else input_fault(names, scales)


def _shared_specs(model: Model, ranges: Mapping[Edge, float], format: NumberFormat) -> dict[Edge, Spec]:
    """The tensors on both sides of a Concat or MaxPool take the widest of their ranges, so none is requantized."""
    specs = {}
    for family in _families(model, ranges):
        spec = None
        for edge in sorted(family, key=ranges.__getitem__, reverse=True):
            if spec is None or spec.range > _MOST_COARSENING * ranges[edge]:
                spec = Spec.for_range(format, ranges[edge])
            specs[edge] = spec
    return {edge: specs[edge] for edge in ranges}


def _families(model: Model, edges: Collection[Edge]) -> set[frozenset[Edge]]:
    """Edges that carry some of the same values."""
    families = {edge: frozenset([edge]) for edge in edges}
    carriers: dict[object, Edge] = {}
    for edge in edges:
        for value in selected_from(value_at(model, edge)):
            if (first := carriers.setdefault(value, edge)) not in families[edge]:
                joined = families[edge] | families[first]
                families |= dict.fromkeys(joined, joined)
    return set(families.values())
