"""What `exclude` keeps in float: whatever its patterns name, in a Q/DQ model as in a table."""

from collections.abc import Iterable
from dataclasses import dataclass

from calib.graph.model import Model
from calib.graph.outline import excluded_lines, matching
from calib.graph.patterns.fusion import outline
from calib.graph.queries import name_of

EXCLUDED = "it is excluded"


@dataclass(frozen=True)
class Exclusions:
    """A Q/DQ model quantizes neither the inputs of `nodes` nor `tensors`. A table has no `lines`."""

    # By their first outputs.
    nodes: frozenset[str] = frozenset()
    tensors: frozenset[str] = frozenset()
    lines: frozenset[str] = frozenset()


def find_exclusions(original: Model, prepared: Model, patterns: str | Iterable[str]) -> Exclusions:
    """The user knows the names of `original`, and folding has renamed some layers' outputs in `prepared`."""
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    if not patterns:
        return Exclusions()
    known = outline(original.ir.graph, original.activations)
    renamed = {node.name: name_of(node.outputs[0]) for node in prepared.ir.graph if node.name}
    nodes: set[str] = set()
    tensors: set[str] = set()
    for pattern in patterns:
        matched = matching(pattern, known)
        nodes.update(renamed.get(each.node, each.name) for each in matched)
        # The layer after a float one quantizes its own input, so naming a block leaves the next one alone.
        if not any(each.is_layer for each in matched):
            tensors.update(each.name for each in matched)
    return Exclusions(frozenset(nodes), frozenset(tensors), frozenset(excluded_lines(patterns, known)))
