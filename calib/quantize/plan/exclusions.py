"""What `--exclude` keeps in float."""

from collections.abc import Iterable
from dataclasses import dataclass

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.queries import name_of
from calib.wildcards import matching

EXCLUDED = "it is excluded"


@dataclass(frozen=True)
class Exclusions:
    """Nodes, by their first outputs, whose inputs stay in float; and tensors that stay in float for all."""

    nodes: frozenset[str] = frozenset()
    tensors: frozenset[str] = frozenset()


def find_exclusions(original: Model, prepared: Model, patterns: str | Iterable[str]) -> Exclusions:
    """A pattern that matches layers means those. Any other means the nodes and tensors that it matches."""
    # Folding renames a layer's output, and the user may know either name.
    old_outputs = {node.name: name_of(node.outputs[0]) for node in original.ir.graph if node.name}
    names = {
        node: {name for name in (node.name, node.outputs[0].name, old_outputs.get(node.name or "")) if name}
        for node in prepared.ir.graph
    }
    operators = original.operators | {name: node.op_type for node in names for name in names[node]}
    nodes: set[str] = set()
    tensors: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        picked = matching(pattern, operators)
        matched = [node for node in names if picked & names[node]]
        nodes.update(name_of(node.outputs[0]) for node in matched)
        if pattern not in operators.values() and not any(has_trait(node, Trait.LAYER) for node in matched):
            tensors.update(picked)
    return Exclusions(frozenset(nodes), frozenset(tensors))
