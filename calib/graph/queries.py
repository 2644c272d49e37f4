"""Questions about a graph's nodes and values."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from calib.graph.operators import Trait, has_trait

FLOAT_TYPES = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE})


def name_of(value: ir.Value) -> str:
    return value.name or ""


def label(node: ir.Node) -> str:
    return f"{node.op_type} node '{node.name or name_of(node.outputs[0])}'"


def layer_name(node: ir.Node) -> str:
    """What TensorRT's parser calls the node."""
    return node.name or f"node_of_{name_of(node.outputs[0])}"


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def argument(node: ir.Node, position: int, attribute: str) -> np.ndarray | None:
    """A constant that is an attribute in old opsets, and an input in newer ones."""
    if attribute in node.attributes:
        return np.asarray(node.attributes[attribute].value)
    value = optional(node, position)
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer()


def may_be_float(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES)


def is_array(value: ir.Value) -> bool:
    """Not a sequence, an optional, or of a type that NumPy lacks, such as bfloat16."""
    if value.type is None:
        maker = value.producer()
        return not (maker and any(word in maker.op_type for word in ("Sequence", "Optional")))
    return isinstance(value.type, ir.TensorType) and value.type.dtype < ir.DataType.BFLOAT16


def constant(value: ir.Value | None) -> np.ndarray:
    assert value is not None
    assert value.const_value is not None
    return value.const_value.numpy()


def inlined(weight: ir.TensorProtocol, name: str) -> onnx.TensorProto:
    """A weight with its values inside it, even if they lie in another file."""
    if isinstance(weight, ir.ExternalTensor):
        weight = ir.tensor(weight.numpy(), weight.dtype)
    proto = ir.serde.serialize_tensor(weight)
    proto.name = name
    return proto


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else can see it."""
    readers = value.consumers()
    alone = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if alone else None


def data_readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not has_trait(node, Trait.MEASURES)]


def producers(graph: ir.Graph) -> dict[str, ir.Node]:
    """Each node under the names of its outputs which, unlike node names, are unique."""
    return {name_of(value): node for node in graph for value in node.outputs}


def activation_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and not is_constant(value)]


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The graphs inside an If, Loop or Scan."""
    attributes = node.attributes.values()
    return [each.value for each in attributes if each.type == ir.AttributeType.GRAPH] + [
        graph for each in attributes if each.type == ir.AttributeType.GRAPHS for graph in each.value
    ]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The values that a node needs, with those that its bodies take from outside."""
    yield from (value for value in node.inputs if value is not None)
    for body in bodies(node):
        own = {*body.inputs, *body.initializers.values(), *(v for inner in body for v in inner.outputs)}
        yield from (value for inner in body for value in reads(inner) if value not in own)


def writes(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def outside_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What `nodes` read but do not compute, weights included."""
    own = {value for node in nodes for value in writes(node)}
    return list(dict.fromkeys(value for node in nodes for value in reads(node) if value not in own))


def nodes_for(graph: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes of a sorted graph that `outputs` depend on, in order."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(reads(node))
    return nodes[::-1]


def between(first: ir.Node, last: ir.Node) -> list[ir.Node]:
    """The nodes of a sorted graph on the paths from `first` to `last`, in order."""
    reached, made = [first], set(first.outputs)
    for node in first.graph or ():
        if not made.isdisjoint(node.inputs):
            reached.append(node)
            made.update(node.outputs)
        if node is last:
            break
    return nodes_for(reached, last.outputs)


def downstream(
    graph: ir.Graph, sources: Iterable[ir.Value], through: Callable[[ir.Node], bool] = lambda _: True
) -> set[ir.Value]:
    """`sources` and all that a sorted graph computes from them, by way of nodes that `through` allows."""
    reached = set(sources)
    for node in graph:
        if through(node) and not reached.isdisjoint(reads(node)):
            reached.update(writes(node))
    return reached


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """`sources` and all that depends on their values, and not merely on their shapes."""
    return downstream(graph, sources, lambda node: not has_trait(node, Trait.MEASURES))


def dimensions(value: ir.Value) -> tuple[int | None, ...] | None:
    """The value's shape, with None for a free dimension, which exporters also write as -1 or 0."""
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape)
