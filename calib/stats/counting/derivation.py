"""Which tensors must be counted, and which follow exactly from others' histograms."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.outline import Tensor
from calib.graph.patterns.fusion import outline, pads_with_zeros
from calib.graph.queries import argument, dimensions, name_of
from calib.stats.histogram import Histogram, repeated


@dataclass(frozen=True)
class Derivation:
    sources: tuple[str, ...]
    histogram: Callable[..., Histogram]


@dataclass(frozen=True)
class Derivations:
    model: Model
    measured: tuple[str, ...]
    derived: Mapping[str, Derivation]

    def completed(self, measured: Mapping[str, Histogram]) -> dict[str, Histogram]:
        """Adds the derived histograms, except where a source proved not to be float."""
        histograms = dict(measured)
        for name, rule in self.derived.items():
            if all(source in histograms for source in rule.sources):
                histograms[name] = rule.histogram(*(histograms[source] for source in rule.sources))
        return histograms

    def tensors(self, counted: Mapping[str, Histogram]) -> tuple[Tensor, ...]:
        return outline(self.model.ir.graph, [name for name in self.model.activations if name in counted])


def derivations_for(model: Model, *, derive: bool = True) -> Derivations:
    """Inputs are counted whatever their type, to report the range that the model really got."""
    wanted = dict.fromkeys(name for name in model.activations if name not in model.blocked)
    rules = {name: _derivation(model, model.values[name]) for name in wanted} if derive else {}
    derived = {
        name: rule for name, rule in rules.items() if rule and all(each in wanted for each in rule.sources)
    }
    names = dict.fromkeys([*(spec.name for spec in model.inputs), *wanted])
    return Derivations(model, tuple(name for name in names if name not in derived), derived)


def _derivation(model: Model, value: ir.Value) -> Derivation | None:
    node = value.producer()
    if node is None or node.op_type in model.references:
        return None
    sources = tuple(name_of(each) for each in node.inputs if each)
    match operator(node):
        case _ if has_trait(node, Trait.REARRANGES):
            return Derivation(sources[:1], lambda histogram: histogram)
        case "Concat":
            return Derivation(sources, lambda *histograms: sum(histograms, Histogram()))
        case "Relu":
            return Derivation(sources, lambda histogram: histogram.clamped(0, math.inf))
        case "Clip" if bounds := _clip_bounds(node):
            return Derivation(sources[:1], lambda histogram: histogram.clamped(*bounds))
        case "Pad" if (share := _added_share(node)) is not None:
            return Derivation(sources[:1], lambda h: h + repeated(0.0, int((h.total + h.non_finite) * share)))
    return None


def _clip_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Only where both are stated: an absent one is the type's limit, which makes infinities finite."""
    low, high = argument(node, 1, "min"), argument(node, 2, "max")
    if low is None or high is None or not (np.isfinite(low).all() and np.isfinite(high).all()):
        return None
    is_exact = node.outputs[0].dtype == ir.DataType.FLOAT or len(node.inputs) > 1
    return (float(np.float32(low.item())), float(np.float32(high.item()))) if is_exact else None


def _added_share(node: ir.Node) -> Fraction | None:
    """The zeros that a Pad adds for each value, where that is the same for every sample."""
    pads = argument(node, 1, "pads")
    shape = dimensions(node.inputs[0]) if node.inputs[0] else None
    if pads is None or shape is None or len(node.inputs) > 3 or not pads_with_zeros(node):
        return None
    if pads.size != 2 * len(shape) or (pads < 0).any():
        return None
    growth = Fraction(1)
    for size, added in zip(shape, pads.reshape(2, -1).sum(axis=0).tolist(), strict=True):
        if added and size is None:
            return None
        growth *= 1 + Fraction(added, size or 1)
    return growth - 1
