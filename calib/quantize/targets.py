"""What the search can make, a cache or a Q/DQ model, and the steps that each can hold."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from calib.graph.model import Model
from calib.graph.patterns.layers import Edge, Layer, edges_from, find_layers
from calib.graph.plugins import is_native
from calib.graph.queries import name_of, reads, writes
from calib.quantize.plan.cache import CachePlacement
from calib.quantize.plan.exclusions import Exclusions
from calib.quantize.plan.placement import place
from calib.quantize.plan.plan import SENSITIVE, Plan, value_at
from calib.quantize.plan.spec import INT8, NumberFormat, Spec
from calib.quantize.steps.equalization import EQUALIZATION
from calib.quantize.steps.float_layers import FLOAT_ATTENTION
from calib.quantize.steps.gptq import BIASES, WEIGHTS, as_if_fitted
from calib.quantize.steps.probe import Part, survey
from calib.quantize.steps.ranges import RANGES
from calib.quantize.steps.scores import SCORES
from calib.quantize.steps.smoothquant import SMOOTHING
from calib.quantize.steps.step import Candidate, Context, Step, Trial
from calib.table.scale import range_of

# What no samples would show: a share of a table's own loss, or else of a good table's.
_UNMEASURABLE = 0.05


class Cache:
    """A table for the user's own weights, which keeps a layer in float by having no line for its input.

    The `fixed` scales are never moved.
    """

    steps = (RANGES,)
    last_steps = ()

    def __init__(self, model: Model, fixed: Mapping[str, float] | None = None) -> None:
        self.model, self._fixed = model, fixed or {}
        self._placement = CachePlacement(model, find_layers(model.ir.graph))
        self.stored, self.origins = self._placement.stored, self._placement.origins
        plugins = [node for node in model.ir.graph if not is_native(node)]
        # Builds fail without these lines.
        self.needed = {spec.name for spec in model.inputs} | {
            name_of(value) for node in plugins for value in (*reads(node), *writes(node))
        }

    def start(self, scales: Mapping[str, float]) -> Candidate:
        return self._following({name: self._fixed.get(name, scale) for name, scale in scales.items()})

    def movable(self, candidate: Candidate) -> dict[Edge, Spec]:
        specs, stored = candidate.plan.specs, self.stored
        free = (name for name in stored if name not in self._fixed and name not in self.model.blocked)
        return {edge: specs[edge] for name in free for edge in stored[name] if edge in specs}

    def with_specs(self, candidate: Candidate, specs: Mapping[Edge, Spec]) -> Candidate:
        moved = {name_of(value_at(self.model, edge)): float(spec.scales) for edge, spec in specs.items()}
        return self._following({**candidate.scales, **moved})

    def parts(self, candidate: Candidate) -> list[Part]:
        """Tensors that hold the same values go together, with the weights of the layers that read them."""
        plan, deciders = candidate.plan, self._placement.deciders
        weights = {layer.inputs[0]: layer.weights for layer in plan.layers if layer.weights in plan.specs}
        families: dict[str, list[str]] = {}
        for name, origin in self.origins.items():
            if name in candidate.scales:
                families.setdefault(origin, []).append(name)
        parts = []
        for names in families.values():
            edges = [edge for name in names for edge in self.stored[name] if edge not in deciders]
            edges += [edge for edge, name in deciders.items() if name in names]
            edges += filter(None, [weights.get(edge) for edge in edges])
            parts.append(Part(tuple(names) if self.needed.isdisjoint(names) else (), tuple(edges)))
        return parts

    def without(self, candidate: Candidate, parts: Collection[Part]) -> Candidate:
        dropped = {name for part in parts for name in part.names}
        return self._following({name: each for name, each in candidate.scales.items() if name not in dropped})

    def expected(self, candidate: Candidate) -> Plan:
        return candidate.plan

    def preferring(self, name: str, preferred: Mapping[str, float]) -> Step:
        """A step that takes the `preferred` scales wherever they do no measurable harm."""
        return Step(name, partial(self._prefer, {**preferred, **self._fixed}), _keeps_the_grade)

    def _following(self, scales: Mapping[str, float]) -> Candidate:
        return Candidate(self.model, self._placement.plan(scales), scales)

    def _prefer(self, preferred: Mapping[str, float], candidate: Candidate, context: Context) -> Candidate:
        """Fused tensors are probed as if they were stored, as they are on DLA."""
        scales, prober = candidate.scales, context.prober(self.model)
        families: dict[str, list[str]] = {}
        for name in scales:
            if preferred[name] != scales[name] and name in self.model.values:
                families.setdefault(self.origins.get(name, name), []).append(name)
        lines = {edge: name for names in families.values() for name in names for edge in self._edges(name)}

        def loss(edges: Sequence[Edge], table: Mapping[str, float]) -> float:
            return prober.loss(
                Plan({edge: Spec.for_range(INT8, range_of(table[lines[edge]])) for edge in edges})
            )

        parts = [Part(tuple(names), sum(map(self._edges, names), ())) for names in families.values()]
        allowed = _UNMEASURABLE * max(prober.loss(candidate.plan), _UNMEASURABLE)
        harms = survey(parts, lambda edges: max(loss(edges, preferred) - loss(edges, scales), 0) / allowed)
        harmful: set[str] = set()
        total = 0.0
        for part, harm in reversed(harms.items()):
            if (total := total + harm) > 1:
                harmful.update(part.names)
        return self._following({name: (scales if name in harmful else preferred)[name] for name in scales})

    def _edges(self, name: str) -> tuple[Edge, ...]:
        return tuple(edges_from(self.model.values[name]))


def _keeps_the_grade(new: Trial, old: Trial, _: Context) -> bool:
    return new.score.evaluation.grade == old.score.evaluation.grade and new.loss <= (
        1 + 4 * _UNMEASURABLE
    ) * max(old.loss, _UNMEASURABLE)


@dataclass(frozen=True)
class Qdq:
    """A model with Q/DQ nodes, whose channels may be rescaled and whose weights are fitted."""

    model: Model
    layers: Sequence[Layer]
    exclusions: Exclusions
    format: NumberFormat

    steps = (EQUALIZATION, SMOOTHING, RANGES, FLOAT_ATTENTION)
    last_steps = (WEIGHTS, BIASES, SCORES)

    def start(self, scales: Mapping[str, float]) -> Candidate:
        return Candidate(self.model, place(self.model, self.layers, scales, self.exclusions, self.format))

    def movable(self, candidate: Candidate) -> dict[Edge, Spec]:
        model, plan = candidate.model, candidate.plan
        attention = {edge for layer in plan.layers if layer.block for edge in layer.inputs}
        return {
            edge: spec
            for edge, spec in plan.activations.items()
            if spec.format.is_uniform
            and edge not in attention
            and value_at(model, edge).name not in model.blocked
        }

    def with_specs(self, candidate: Candidate, specs: Mapping[Edge, Spec]) -> Candidate:
        return replace(candidate, plan=candidate.plan.with_specs(specs))

    def parts(self, candidate: Candidate) -> list[Part]:
        """Attention blocks have a step of their own."""
        return [Part((each.name,), each.edges) for each in candidate.plan.quantized_layers if not each.block]

    def without(self, candidate: Candidate, parts: Collection[Part]) -> Candidate:
        names = [name for part in parts for name in part.names]
        return replace(candidate, plan=candidate.plan.with_float_layers(names, SENSITIVE))

    def expected(self, candidate: Candidate) -> Plan:
        return as_if_fitted(candidate.plan)
