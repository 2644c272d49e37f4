"""Finds attention blocks, and says which of them TensorRT can fuse in 8 bits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from calib.graph.operators import Trait, has_trait, operator
from calib.graph.queries import between, constant, data_readers, is_constant, operand

# What may lie between the scores and the Softmax: scaling, a bias, a mask and a soft cap.
_BEFORE_SOFTMAX = frozenset({"Add", "Cast", "Clip", "Div", "Max", "Mul", "Sub", "Tanh", "Where"})
_AFTER_SOFTMAX = frozenset({"Cast", "Dropout", "Mul", "Where"})
_MOST_BETWEEN = 8


@dataclass(frozen=True)
class Attention:
    """`mix` = softmax(`scores` + mask) x V, where `scores` = Q x K. `guard` is a Where that turns NaN into zero."""

    scores: ir.Node
    softmax: ir.Node
    guard: ir.Node | None
    mix: ir.Node

    @property
    def operands(self) -> list[ir.Value]:
        """Q, K transposed, the probabilities and V."""
        return [operand(node, index) for node in (self.scores, self.mix) for index in (0, 1)]

    @property
    def nodes(self) -> list[ir.Node]:
        """The two products and all that lies between them, in order."""
        return between(self.scores, self.mix)

    @property
    def output(self) -> ir.Value:
        """The result, once the heads are joined again."""
        value = self.mix.outputs[0]
        while len(readers := data_readers(value)) == 1 and not value.is_graph_output():
            if not has_trait(readers[0], Trait.REARRANGES):
                break
            value = readers[0].outputs[0]
        return value


@dataclass(frozen=True)
class Kernels:
    """The sizes for which TensorRT has a fused attention kernel in one number format."""

    head_sizes: Sequence[int]
    most_tokens: int | None = None


def find_attention(graph: ir.Graph) -> list[Attention]:
    """The blocks that are spelled out node by node, in a float model or between Q/DQ nodes."""
    blocks = []
    for softmax in (node for node in graph if operator(node) == "Softmax"):
        scores = next(_products_before(operand(softmax, 0), _MOST_BETWEEN), None)
        *between, mix = _path_after(softmax)
        if scores is not None and _is_product(mix) and mix.inputs[0] is between[-1].outputs[0]:
            blocks.append(Attention(scores, softmax, next(filter(_is_guard, between), None), mix))
    return blocks


def why_unfused(
    block: Attention, kernels: Kernels, shapes: Sequence[Sequence[int | None] | None]
) -> str | None:
    """`shapes` are those of the block's operands. A size that is not known is taken to fit."""
    query, key, _, value = (tuple(shape or (None,) * 4) for shape in shapes)
    for node in _path_after(block.softmax)[1:-1]:
        if not _fuses_after_softmax(node):
            return f"a {node.op_type} follows its Softmax"
    for size in (query[-1], value[-1]):
        if size and size not in kernels.head_sizes:
            return f"its head size is {size}"
    tokens = max(each or 0 for each in (*query[-2:-1], key[-1]))
    if kernels.most_tokens and tokens > kernels.most_tokens:
        return f"it has {tokens:,} tokens, over {kernels.most_tokens}"
    return None


def _is_product(node: ir.Node) -> bool:
    return operator(node) == "MatMul" and not any(map(_is_weight, node.inputs))


def _is_weight(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None and _passes_through(node):
        value = node.inputs[0]
    return is_constant(value)


def _passes_through(node: ir.Node) -> bool:
    return has_trait(node, Trait.REARRANGES | Trait.QDQ)


def _products_before(value: ir.Value, reach: int) -> Iterator[ir.Node]:
    if (node := value.producer()) is None:
        return
    if _is_product(node):
        yield node
    elif reach and (operator(node) in _BEFORE_SOFTMAX or _passes_through(node)):
        for each in filter(None, node.inputs):
            yield from _products_before(each, reach - 1)


def _path_after(softmax: ir.Node) -> list[ir.Node]:
    """`softmax`, the nodes that pass its probabilities on, and the first that does something else with them."""
    path = [softmax]
    while len(path) == 1 or operator(path[-1]) in _AFTER_SOFTMAX or _passes_through(path[-1]):
        readers = [node for node in data_readers(path[-1].outputs[0]) if operator(node) != "IsNaN"]
        if len(readers) != 1:
            break
        path.append(readers[0])
    return path


def _is_guard(node: ir.Node) -> bool:
    if operator(node) != "Where" or (test := operand(node, 0).producer()) is None:
        return False
    fills_zero = is_constant(node.inputs[1]) and not constant(node.inputs[1]).any()
    return operator(test) == "IsNaN" and test.inputs[0] is node.inputs[2] and fills_zero


def _fuses_after_softmax(node: ir.Node) -> bool:
    return _is_guard(node) or operator(node) in ("Cast", "Dropout") or _passes_through(node)
