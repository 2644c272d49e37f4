"""Cuts a graph into the kernels that TensorRT would run."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.attention import Attention, find_attention
from calib.graph.patterns.fusion import fused_chains, padded_convolution, residual_adds
from calib.graph.patterns.layers import Edge, edges_from
from calib.graph.queries import activation_inputs, constant, data_readers, is_constant, producers, writes


class Role(Enum):
    # A layer with all that it absorbs, or a whole attention block.
    LAYER = auto()
    # Any other arithmetic. It can quantize its result itself.
    POINTWISE = auto()
    # A Mul that smoothing put before a convolution. No engine log shows that one fuses.
    GAINS = auto()
    POOL = auto()
    # It copies some of its input's values, in the precision that it gets.
    SELECTION = auto()
    # It takes no time: a reshape, or a Concat whose inputs are written in place.
    VIEW = auto()


@dataclass(frozen=True)
class Kernel:
    """`inputs` and `outputs` are the tensors that pass through memory. `skip` is a residual Add's other input."""

    role: Role
    nodes: list[ir.Node]
    inputs: list[tuple[ir.Value, Edge]]
    outputs: list[ir.Value]
    skip: Edge | None = None
    block: Attention | None = None

    @property
    def inner(self) -> list[Edge]:
        """The edges within it."""
        values = (value for node in self.nodes for value in writes(node) if value not in self.outputs)
        return [edge for value in values for edge in edges_from(value)]


def find_kernels(graph: ir.Graph, ignored: Collection[str]) -> list[Kernel]:
    """In an order in which they could run. `ignored` are the tensors that take no time, such as shapes."""
    skips = {conv: Edge.into(*place) for conv, place in residual_adds(graph).items()}
    blocks = {block.scores: block for block in find_attention(graph)}
    kernels = []
    for nodes in _groups(graph, blocks.values()):
        own = {value for node in nodes for value in writes(node)}
        inputs = {
            value: Edge.into(node, node.inputs.index(value))
            for node in reversed(nodes)
            for value in activation_inputs(node)
            if value not in own and value.name not in ignored
        }
        outputs = [
            value
            for node in nodes
            for value in writes(node)
            if value.name not in ignored
            and (value.is_graph_output() or not set(data_readers(value)) <= set(nodes))
        ]
        if outputs:
            first = nodes[0]
            kernels.append(
                Kernel(
                    _role(first), nodes, list(inputs.items()), outputs, skips.get(first), blocks.get(first)
                )
            )
    return kernels


def _groups(graph: ir.Graph, blocks: Collection[Attention]) -> Iterator[list[ir.Node]]:
    """Each kernel's nodes, as soon as the last of them is reached."""
    makers = producers(graph)
    groups = {node: [node] for node in graph}
    for chain in fused_chains(graph).values():
        nodes = [makers[name] for name in chain if not _applies_gains(makers[name])]
        groups |= dict.fromkeys(nodes, nodes)
    for block in blocks:
        inside = block.nodes
        groups |= {node: [each for each in groups[node] if each not in inside] for node in groups[block.mix]}
        groups |= dict.fromkeys(inside, inside)
    places = {node: place for place, node in enumerate(graph)}
    return (groups[node] for node in graph if node is max(groups[node], key=places.__getitem__))


def _applies_gains(node: ir.Node) -> bool:
    if operator(node) != "Mul" or not any(
        is_constant(each) and constant(each).size > 1 for each in node.inputs
    ):
        return False
    readers = data_readers(node.outputs[0])
    is_foldable = any(has_trait(each.producer(), Trait.LAYER) for each in activation_inputs(node))
    return bool(readers) and not is_foldable and all(has_trait(each, Trait.CONVOLUTION) for each in readers)


def _role(node: ir.Node) -> Role:
    if has_trait(node, Trait.LAYER | Trait.OPAQUE_LAYER):
        return Role.LAYER
    if has_trait(node, Trait.AVERAGES):
        return Role.POOL
    if operator(node) in ("Concat", "Dropout") or padded_convolution(node):
        return Role.VIEW
    if has_trait(node, Trait.REARRANGES | Trait.SELECTS | Trait.SLICES):
        return Role.VIEW if has_trait(node, Trait.RESHAPES) else Role.SELECTION
    return Role.GAINS if _applies_gains(node) else Role.POINTWISE
