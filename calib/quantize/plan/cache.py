"""Gives the plan that TensorRT 10 and DLA follow when they read a table as a calibration cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.fusion import fused_chains
from calib.graph.patterns.layers import Layer, edges_from
from calib.quantize.plan.placement import is_sound, place
from calib.quantize.plan.plan import Plan, node_of, weight_spec
from calib.quantize.plan.spec import INT8, Spec
from calib.table.scale import range_of


def place_as_cache(model: Model, layers: Sequence[Layer], scales: Mapping[str, float]) -> Plan:
    """Unlike a Q/DQ model, a cache rounds each tensor that reaches memory, and for all of its readers.

    A layer needs scales for its input and its output, unless it writes an output of the model, which it does in float.
    """
    chains = fused_chains(model.ir.graph)
    stored = _stored_tensors(model, chains, scales)
    shared = {scales[name]: Spec.for_range(INT8, range_of(scales[name])) for name in stored}
    specs = {edge: shared[scales[name]] for name in stored for edge in edges_from(model.values[name])}
    reasons = dict(
        place(model, [replace(each, weights=None, block=None) for each in layers], scales).float_layers
    )
    for layer in (each for each in layers if each.name not in reasons):
        if (output := chains[layer.output][-1]) not in stored and output not in model.outputs:
            reasons[layer.name] = f"the table has no scale for its output '{output}'"
        elif layer.weights:
            specs[layer.weights] = weight_spec(model, layer.weights, INT8)
    return Plan(
        specs, tuple(layers), {layer.name: reasons[layer.name] for layer in layers if layer.name in reasons}
    )


def _stored_tensors(
    model: Model, chains: Mapping[str, Sequence[str]], scales: Mapping[str, float]
) -> dict[str, None]:
    """The tensors that survive fusion, and have a scale."""
    fused = {name for chain in chains.values() for name in chain[:-1]}
    ends = {chain[-1] for first, chain in chains.items() if has_trait(node_of(model, first), Trait.LAYER)}
    for name in model.outputs:
        value = model.values[name]
        if not value.uses() and (name in ends or operator(value.producer()) in ("Softmax", "LogSoftmax")):
            fused.add(name)
    return dict.fromkeys(
        name
        for name in model.activations
        if name not in fused
        and name not in model.shape_tensors
        and model.values[name].dtype != ir.DataType.DOUBLE
        and is_sound(scales.get(name, 0))
    )
