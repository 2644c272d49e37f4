"""The plan: a spec for each quantized edge, and a reason for each layer that stays in float."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from calib.graph.model import Model
from calib.graph.operators import weight_axis
from calib.graph.patterns.layers import OUTPUT, Edge, Layer
from calib.graph.queries import constant, operand
from calib.quantize.plan.spec import NumberFormat, Spec

# The reason for a layer that the search has left in float.
SENSITIVE = "it is among the most sensitive"


@dataclass(frozen=True)
class Plan:
    """`layers` are all of the model's. Weights are edges like any other."""

    specs: Mapping[Edge, Spec]
    layers: tuple[Layer, ...] = ()
    float_layers: Mapping[str, str] = field(default_factory=dict)

    @property
    def quantized_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.name not in self.float_layers]

    @property
    def activations(self) -> dict[Edge, Spec]:
        weights = {layer.weights for layer in self.layers}
        return {edge: spec for edge, spec in self.specs.items() if edge not in weights}

    def only(self, edges: Iterable[Edge | None]) -> "Plan":
        """The plan that quantizes those of its edges and nothing else."""
        return Plan({edge: self.specs[edge] for edge in edges if edge is not None and edge in self.specs})

    def with_specs(self, specs: Mapping[Edge, Spec]) -> "Plan":
        return replace(self, specs={**self.specs, **specs})

    def with_float_layers(self, names: Collection[str], reason: str) -> "Plan":
        """The plan without the edges that only those layers need."""
        reasons = {**dict.fromkeys(names, reason), **self.float_layers}
        needed = {edge for layer in self.layers if layer.name not in reasons for edge in layer.edges}
        return Plan(
            {edge: spec for edge, spec in self.specs.items() if edge in needed},
            self.layers,
            {layer.name: reasons[layer.name] for layer in self.layers if layer.name in reasons},
        )

    def with_weights_of(self, model: Model) -> "Plan":
        """The plan whose weight scales suit `model`, a copy of its own in which the weights have changed."""
        edges = [layer.weights for layer in self.quantized_layers if layer.weights]
        return self.with_specs({edge: weight_spec(model, edge, self.specs[edge].format) for edge in edges})


def node_of(model: Model, output: str) -> ir.Node:
    node = model.values[output].producer()
    assert node is not None
    return node


def value_at(model: Model, edge: Edge) -> ir.Value:
    """The tensor that flows along `edge`."""
    return (
        model.values[edge.reader]
        if edge.index == OUTPUT
        else operand(node_of(model, edge.reader), edge.index)
    )


def weight_spec(model: Model, edge: Edge, format: NumberFormat) -> Spec:
    weights = constant(value_at(model, edge))
    return Spec.for_weights(
        format, weights, weight_axis(node_of(model, edge.reader), edge.index, weights.ndim)
    )
