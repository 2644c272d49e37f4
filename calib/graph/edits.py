"""Small edits to a graph."""

from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.queries import is_constant, name_of, optional


class Editor:
    """Adds tensors to a graph, under names that are not yet taken."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._taken = set(ir.convenience.create_value_mapping(graph)) | {
            node.name for node in graph.all_nodes()
        }

    def fresh(self, wish: str) -> str:
        name, number = wish, 1
        while name in self._taken:
            name, number = f"{wish}_{number}", number + 1
        self._taken.add(name)
        return name

    def add_constant(self, name: str, array: np.ndarray | ir.LazyTensor) -> ir.Value:
        tensor = array if isinstance(array, ir.LazyTensor) else ir.tensor(np.asarray(array, order="C"))
        tensor.name = self.fresh(name)
        value = ir.val(tensor.name, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def set_constant(self, node: ir.Node, index: int, array: np.ndarray | ir.LazyTensor) -> None:
        """Give `node` a new constant input. Other nodes that read the old one keep it."""
        old = optional(node, index)
        name = f"{name_of(node.outputs[0])}_bias" if old is None else name_of(old)
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, None)
        if old is not None and self.discard(old):
            self._taken.discard(name)
        node.replace_input_with(index, self.add_constant(name, array))

    def add_node(
        self, op: str, inputs: list[ir.Value], name: str, *, before: ir.Node, **attributes: Any
    ) -> ir.Value:
        node = self.make_node(op, inputs, name, **attributes)
        self.graph.insert_before(before, node)
        return node.outputs[0]

    def add_node_after(
        self, value: ir.Value, op: str, inputs: list[ir.Value], name: str, **attributes: Any
    ) -> ir.Value:
        """Put the node right after the one that makes `value`, or else first."""
        node = self.make_node(op, inputs, name, **attributes)
        if (producer := value.producer()) is None:
            self.graph.insert_before(self.graph[0], node)
        else:
            self.graph.insert_after(producer, node)
        return node.outputs[0]

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Make `new` the graph's output in place of `old`. They swap names, so the output keeps its own."""
        self.graph.outputs[:] = [new if value is old else value for value in self.graph.outputs]
        old.name, new.name = new.name, old.name

    def make_node(self, op: str, inputs: list[ir.Value], name: str, **attributes: Any) -> ir.Node:
        return ir.node(
            op, inputs, attributes, outputs=[ir.val(self.fresh(name))], name=self.fresh(f"{name}_{op}")
        )

    def remove(self, node: ir.Node) -> None:
        """Drop `node`, and the constants that it alone read."""
        inputs = {value for value in node.inputs if value is not None}
        self.graph.remove(node, safe=True)
        for value in inputs:
            self.discard(value)

    def discard(self, value: ir.Value) -> bool:
        unused = is_constant(value) and not value.uses() and not value.is_graph_output()
        if unused:
            del self.graph.initializers[name_of(value)]
        return unused


def name_nodes_uniquely(graph: ir.Graph) -> None:
    """ONNX and TensorRT let nodes share a name, but ONNX Runtime does not. Such nodes take their outputs' names."""
    repeats = Counter(node.name for node in graph.all_nodes())
    for node in graph.all_nodes():
        if node.name and repeats[node.name] > 1:
            name = name_of(node.outputs[0])
            while name in repeats:
                name += "_"
            node.name, repeats[name] = name, 1
