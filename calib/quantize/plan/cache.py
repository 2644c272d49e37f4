"""What TensorRT 8 to 10 and DLA do with a table when they read it as a calibration cache."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import onnx_ir as ir

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.fusion import fused_chains, residual_adds
from calib.graph.patterns.layers import Edge, Layer, edges_from
from calib.graph.queries import name_of, operand
from calib.quantize.plan.placement import input_fault, is_sound, lines_for
from calib.quantize.plan.plan import Plan, node_of, weight_spec
from calib.quantize.plan.spec import INT8, Spec
from calib.table.scale import range_of


class CachePlacement:
    """Unlike a Q/DQ model, a cache rounds each tensor that reaches memory, and for all of its readers.

    A layer runs in INT8 if all that its fused kernel reads and writes has a line. One that has lines only for its
    inputs counts as float, but TensorRT may still round its weights, so that is simulated.
    """

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        self._model, self._layers = model, tuple(layers)
        self._chains = fused_chains(model.ir.graph)
        self._skips = {
            name_of(conv.outputs[0]): lines_for(model, Edge.into(*skip))
            for conv, skip in residual_adds(model.ir.graph).items()
        }
        self._weight_spec = cache(lambda edge: weight_spec(model, edge, INT8))
        self._spec = cache(lambda origin, scale: Spec.for_range(INT8, range_of(scale)))
        self._lines = cache(lambda edge: lines_for(model, edge))
        # The tensors that survive fusion, with the edges along which each flows.
        self.stored = {name: edges_from(model.values[name]) for name in self._stored_tensors()}
        # For each, the first of the stored tensors that hold the same values.
        self.origins: dict[str, str] = {}
        for name in self.stored:
            node = model.values[name].producer()
            is_copy = node is not None and has_trait(node, Trait.REARRANGES | Trait.SELECTS)
            self.origins[name] = (
                self.origins.get(name_of(operand(node, 0)), name) if node and is_copy else name
            )
        # An input arrives in float, and keeps its line. Where a pointwise kernel reads it, as one that normalises it
        # does, it is rounded only if that kernel runs in INT8, for which these tensors need their lines.
        self.deciders = {
            edge: self._chains[edge.reader][-1]
            for spec in model.inputs
            for edge in self.stored.get(spec.name, ())
            if edge.reader in self._chains and has_trait(node_of(model, edge.reader), Trait.POINTWISE)
        }

    def plan(self, scales: Mapping[str, float]) -> Plan:
        specs: dict[Edge, Spec] = {}
        for name, edges in self.stored.items():
            if is_sound(scale := scales.get(name, 0)):
                specs |= dict.fromkeys(edges, self._spec(self.origins[name], scale))
        for edge, output in self.deciders.items():
            if output not in scales:
                specs.pop(edge, None)
        reasons = {}
        for layer in self._layers:
            faults = (input_fault(self._lines(edge), scales) for edge in layer.inputs)
            reason = layer.obstacle or next(filter(None, faults), None)
            if not reason and layer.weights:
                specs[layer.weights] = self._weight_spec(layer.weights)
            if reason := reason or self._kernel_fault(layer, scales):
                reasons[layer.name] = reason
        return Plan(specs, self._layers, reasons)

    def _kernel_fault(self, layer: Layer, scales: Mapping[str, float]) -> str | None:
        """A layer writes an output of the model in float, and so needs no line for one."""
        output = self._chains[layer.output][-1]
        if not is_sound(scales.get(output, 0)) and output not in self._model.outputs:
            return f"the table has no scale for its output '{output}'"
        return input_fault(self._skips[layer.output], scales) if layer.output in self._skips else None

    def _stored_tensors(self) -> Iterator[str]:
        model, chains = self._model, self._chains
        fused = {name for chain in chains.values() for name in chain[:-1]}
        ends = {chain[-1] for first, chain in chains.items() if has_trait(node_of(model, first), Trait.LAYER)}
        for name in model.activations:
            value = model.values[name]
            is_written_in_float = not value.uses() and (
                name in ends or has_trait(value.producer(), Trait.SOFTMAX)
            )
            is_data = name not in model.shape_tensors and value.dtype != ir.DataType.DOUBLE
            if is_data and name not in fused and not is_written_in_float:
                yield name


def place_as_cache(model: Model, layers: Sequence[Layer], scales: Mapping[str, float]) -> Plan:
    return CachePlacement(model, layers).plan(scales)
