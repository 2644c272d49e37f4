"""Finds a graph's layers, and the edges on which each one needs Q/DQ nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.fusion import residual_adds
from calib.graph.patterns.head import head_of
from calib.graph.queries import (
    activation_inputs,
    bodies,
    constant,
    data_readers,
    is_constant,
    label,
    name_of,
    operand,
)

_QUANTIZABLE = (None, ir.DataType.FLOAT, ir.DataType.FLOAT16)
# The index of an edge that leaves the graph.
OUTPUT = -1


@dataclass(frozen=True)
class Edge:
    """A tensor at one reader: input `index` of the node that makes the tensor `reader`, or that output itself."""

    reader: str
    index: int

    @classmethod
    def into(cls, node: ir.Node, index: int) -> "Edge":
        return cls(name_of(node.outputs[0]), index)


@dataclass(frozen=True)
class Layer:
    """A node that multiplies by a matrix, told by names so that it fits any copy of its graph."""

    name: str
    output: str
    op: str
    inputs: tuple[Edge, ...] = ()
    weights: Edge | None = None
    # Edges of other nodes that need Q/DQ nodes for those to fuse with the layer, such as a residual's skip input.
    companions: tuple[Edge, ...] = ()
    # Why the layer cannot be quantized.
    obstacle: str | None = None
    # The two MatMuls of an attention block share this name, and are quantized together or not at all.
    block: str | None = None

    @property
    def edges(self) -> tuple[Edge, ...]:
        return (*self.inputs, *self.companions, *filter(None, [self.weights]))


def find_layers(graph: ir.Graph) -> list[Layer]:
    """In graph order. The fixed Conv that decodes boxes in a detector's head is not a layer."""
    head, residuals = set(head_of(graph)), residual_adds(graph)
    blocks = {node: block for block in find_attention(graph) for node in (block.scores, block.mix)}
    layers = []
    for node in graph:
        if has_trait(node, Trait.LAYER) and node.outputs[0].name not in head:
            active = [index for index in (0, 1) if not is_constant(node.inputs[index])]
            companions = [Edge.into(*residuals[node])] if node in residuals else []
            if (block := blocks.get(node)) is None:
                companions += _edges_before(operand(node, active[0])) if active else []
            elif node is block.mix:
                companions += edges_from(block.output)
            layers.append(
                Layer(
                    *_names(node),
                    inputs=tuple(Edge.into(node, index) for index in active),
                    weights=Edge.into(node, 1 - active[0]) if len(active) == 1 else None,
                    companions=tuple(companions),
                    obstacle=_obstacle(node, active),
                    block=name_of(block.softmax.outputs[0]) if block else None,
                )
            )
        elif _is_opaque(node):
            reason = f"it is one {node.op_type} node, with no separate Conv, Gemm or MatMul to quantize"
            is_attention = node.op_type == "Attention"
            layers.append(
                Layer(*_names(node), obstacle=reason, block=_names(node)[1] if is_attention else None)
            )
        for inner in (each for body in bodies(node) for each in body.all_nodes()):
            if has_trait(inner, Trait.LAYER) or _is_opaque(inner):
                layers.append(
                    Layer(*_names(inner), obstacle=f"it lies inside {label(node)}, which no table covers")
                )
    return layers


def is_transformer(layers: Sequence[Layer]) -> bool:
    """Whether it has attention, and more linear layers than convolutions: a CNN with one such block is none."""
    ops = [layer.op for layer in layers if not layer.block]
    return len(ops) < len(layers) and ops.count("MatMul") + ops.count("Gemm") > ops.count("Conv")


def edges_from(value: ir.Value) -> list[Edge]:
    """The edges along which the values of `value` flow."""
    readers = set(data_readers(value))
    edges = [
        Edge.into(node, index)
        for node, index in value.uses()
        if node in readers and node.graph is value.graph
    ]
    return edges + [Edge(name_of(value), OUTPUT)] * (value.is_graph_output() and not value.is_graph_input())


def reshaped_from(value: ir.Value) -> list[ir.Value]:
    """`value`, then the tensors of which it is a mere reshape. A cache from TensorRT may know it by any of them."""
    chain = [value]
    while (node := chain[-1].producer()) and (
        has_trait(node, Trait.REARRANGES) or operator(node) == "Dropout"
    ):
        chain.append(operand(node, 0))
    return chain


def selected_from(value: ir.Value) -> list[ir.Value]:
    """`value`, and the tensors whose values reach it unchanged. TensorRT moves its scale up to all of those."""
    found = {value: None}
    waiting = [value]
    while waiting:
        if (node := waiting.pop().producer()) is None:
            continue
        if operator(node) == "Concat" or has_trait(node, Trait.REARRANGES | Trait.SELECTS):
            sources = activation_inputs(node) if operator(node) == "Concat" else [operand(node, 0)]
            waiting += [each for each in sources if each not in found]
            found |= dict.fromkeys(sources)
    return list(found)


def _edges_before(value: ir.Value) -> Iterator[Edge]:
    """The inputs of the pools and resizes that lead to a layer's input, where those can run in 8 bits too."""
    if (pool := reshaped_from(value)[-1].producer()) and has_trait(pool, Trait.AVERAGES):
        yield Edge.into(pool, 0)
    for node in filter(None, (each.producer() for each in selected_from(value))):
        if operator(node) not in ("MaxPool", "Resize") or is_constant(source := operand(node, 0)):
            continue
        # TensorRT moves a scale up through a MaxPool by itself, unless something else reads its input too.
        if len(data_readers(source)) > 1 if node.op_type == "MaxPool" else _ends_a_convolution(source):
            yield Edge.into(node, 0)


def _ends_a_convolution(value: ir.Value) -> bool:
    while (node := value.producer()) and has_trait(node, Trait.POINTWISE) and activation_inputs(node):
        value = activation_inputs(node)[0]
    return has_trait(node, Trait.CONVOLUTION)


def _names(node: ir.Node) -> tuple[str, str, str]:
    output = next(filter(None, map(name_of, node.outputs)))
    return node.name or output, output, node.op_type


def _is_opaque(node: ir.Node) -> bool:
    return has_trait(node, Trait.OPAQUE_LAYER) and len(node.inputs) > 1


def _obstacle(node: ir.Node, active: list[int]) -> str | None:
    if any(operand(node, index).dtype not in _QUANTIZABLE for index in (0, 1)):
        return "its inputs are neither float32 nor float16"
    if not active:
        return "both of its inputs are constant"
    if has_trait(node, Trait.CONVOLUTION) and active != [0]:
        return "its weights are computed at run time"
    if len(active) == 1 and constant(node.inputs[1 - active[0]]).ndim < 2:
        return "its weights are a vector, which has no output channels"
    return None
