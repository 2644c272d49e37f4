"""What follows a model's last layers: a detector's head, nodes that pick among values, and plugins."""

import onnx
import onnx_ir as ir

from calib.graph.operators import Trait, has_trait
from calib.graph.outline import Tensor, find_head
from calib.graph.queries import computed_from, downstream, may_be_float, name_of, nodes_for, reads, writes


def head_of(graph: ir.Graph) -> list[str]:
    """The tensors of a detector's output head, in graph order. Other models have none."""
    data = _float_data(graph)
    tensors = [
        Tensor(
            name_of(value),
            node.op_type,
            tuple(name_of(each) for each in node.inputs if each and each in data),
            None,
            value.is_graph_output(),
        )
        for node in graph
        for value in writes(node)
        if value in data
    ]
    return find_head(tensors)


def after_layers(graph: ir.Graph) -> list[ir.Node]:
    """The nodes on which no layer depends."""
    body = set(nodes_for(graph, _layer_outputs(graph)))
    return [node for node in graph if node not in body]


def before_head(graph: ir.Graph) -> list[str]:
    """The last tensors at which SQNR is a guide. For most models those are the outputs.

    In a head the boxes drown the scores, and past NMS or a top-k a small error swaps whole rows.
    """
    head = set(head_of(graph))
    rough = [
        value
        for node in after_layers(graph)
        for value in writes(node)
        if value.name in head or has_trait(node, Trait.PICKS) or not onnx.defs.has(node.op_type, node.domain)
    ]
    beyond = downstream(graph, rough)
    last = [
        *graph.outputs,
        *(value for node in graph if not beyond.isdisjoint(node.outputs) for value in reads(node)),
    ]
    noisy = downstream(graph, _layer_outputs(graph)) & _float_data(graph) - beyond
    return [
        name_of(value) for value in [each for each in dict.fromkeys(last) if each in noisy] or graph.outputs
    ]


def reordered(graph: ir.Graph) -> frozenset[str]:
    """The tensors past a pick between layers, such as RT-DETR's choice of queries. Any noise may swap their rows."""
    tail, noisy = set(after_layers(graph)), computed_from(graph, _layer_outputs(graph))
    picked = [
        value
        for node in graph
        if has_trait(node, Trait.PICKS) and node not in tail and not noisy.isdisjoint(reads(node))
        for value in writes(node)
    ]
    return frozenset(map(name_of, computed_from(graph, picked)))


def _layer_outputs(graph: ir.Graph) -> list[ir.Value]:
    head = set(head_of(graph))
    return [
        node.outputs[0] for node in graph if has_trait(node, Trait.LAYER) and node.outputs[0].name not in head
    ]


def _float_data(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that depend on the inputs' values, and may be float."""
    return set(filter(may_be_float, computed_from(graph, graph.inputs)))
