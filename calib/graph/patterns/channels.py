"""Finds the stretches of a graph through which a gain for each channel passes unchanged, after convolutions."""

from dataclasses import dataclass, field

import onnx_ir as ir

from calib.graph.operators import Trait, has_trait, operator
from calib.graph.queries import constant, is_constant, name_of, operand, optional
from calib.graph.weights import has_plain_weights, read_bias, read_matrix


@dataclass
class Channels:
    """Tensors that must share their gains, the nodes that can apply those, and the layers that can undo them."""

    tensors: list[str] = field(default_factory=list)
    sources: list[ir.Node] = field(default_factory=list)
    sinks: list[ir.Node] = field(default_factory=list)
    # The upper bounds of tensors that come from a Clip, such as a Relu6.
    ceilings: dict[str, float] = field(default_factory=dict)


def find_channels(graph: ir.Graph) -> list[Channels]:
    found, seen = [], set()
    for node in graph:
        if _is_source(node) and name_of(node.outputs[0]) not in seen:
            channels = Channels()
            closed = _spread(node.outputs[0], channels)
            seen.update(channels.tensors)
            if closed and _is_consistent(channels):
                found.append(channels)
    return found


def _is_source(node: ir.Node) -> bool:
    return has_trait(node, Trait.CONVOLUTION) and has_plain_weights(node)


def _spread(start: ir.Value, channels: Channels) -> bool:
    """Gather all that a gain on `start` would touch. False if it would reach something that it changes."""
    waiting, seen, closed = [start], {start}, True
    while waiting:
        value = waiting.pop()
        channels.tensors.append(name_of(value))
        writer, linked = value.producer(), []
        if writer is not None and _is_source(writer) and value is writer.outputs[0]:
            channels.sources.append(writer)
        elif writer is not None and _commutes(writer):
            linked += [operand(writer, index) for index in range(2 if writer.op_type == "Add" else 1)]
            if writer.op_type == "Clip" and optional(writer, 2) is not None:
                channels.ceilings[name_of(value)] = constant(writer.inputs[2]).item()
        else:
            closed = False
        for reader, index in value.uses():
            if reader.graph is value.graph and index == 0 and has_plain_weights(reader):
                channels.sinks.append(reader)
            elif reader.graph is value.graph and _commutes(reader):
                linked.append(reader.outputs[0])
            elif not has_trait(reader, Trait.MEASURES):
                closed = False
        closed &= not value.is_graph_output()
        waiting += [each for each in dict.fromkeys(linked) if each not in seen]
        seen.update(linked)
    return closed


def _commutes(node: ir.Node) -> bool:
    op, settings = operator(node), [value for value in node.inputs[1:] if value is not None]
    if op in ("Flatten", "Reshape"):
        pooled = operator(operand(node, 0).producer()) == "GlobalAveragePool"
        return pooled and all(operator(reader) == "Gemm" for reader in node.outputs[0].consumers())
    if op != "Add" and not all(map(is_constant, settings)):
        return False
    if op == "Clip":
        return optional(node, 1) is not None and not constant(node.inputs[1]).any()
    return (op == "Add" or has_trait(node, Trait.HOMOGENEOUS)) and len(node.outputs) == 1


def _is_consistent(channels: Channels) -> bool:
    """Whether sources and sinks agree on which axis holds the channels, and on how many there are."""
    if not channels.sinks or any(node.op_type == "MatMul" for node in channels.sinks):
        return False
    made = {read_bias(node).size for node in channels.sources}
    taken = {matrix.shape[0] * matrix.shape[2] for matrix in map(read_matrix, channels.sinks)}
    return len(made | taken) == 1
