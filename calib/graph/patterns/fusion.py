"""Which tensors never reach memory, because TensorRT fuses their writer with their reader."""

from collections.abc import Collection

import onnx_ir as ir

from calib.graph.operators import Trait, has_trait, operator
from calib.graph.outline import Tensor
from calib.graph.queries import activation_inputs, argument, name_of, optional, sole_reader, writes


def epilogue(node: ir.Node) -> list[ir.Value]:
    """The output of `node`, then those of the pointwise nodes that depend on it alone and end in one tensor.

    That covers a bias, a Relu, and activations spelled in several nodes, such as x * sigmoid(x).
    """
    chain, length = [node.outputs[0]], 1
    inside: set[ir.Node] = set()
    while True:
        readers = (reader for value in chain for reader in value.consumers() if reader not in inside)
        step = next((each for each in readers if _continues(each, chain)), None)
        if step is None:
            return chain[:length]
        inside.add(step)
        if all(not value.is_graph_output() and inside.issuperset(value.consumers()) for value in chain):
            length = len(chain) + 1
        chain.append(step.outputs[0])


def _continues(node: ir.Node, chain: list[ir.Value]) -> bool:
    pointwise = has_trait(node, Trait.POINTWISE) and node.graph is chain[0].graph
    return pointwise and all(value in chain for value in activation_inputs(node))


def residual_adds(graph: ir.Graph) -> dict[ir.Node, tuple[ir.Node, int]]:
    """For each convolution that absorbs an Add: that Add, and the index of its skip input."""
    depths: dict[ir.Value | None, int] = {}
    found: dict[ir.Node, ir.Node] = {}
    for node in graph:
        depth = max((depths.get(value, 0) for value in node.inputs), default=0) + has_trait(node, Trait.LAYER)
        depths.update(dict.fromkeys(node.outputs, depth))
        add = sole_reader(epilogue(node)[-1]) if has_trait(node, Trait.CONVOLUTION) else None
        # Where both inputs come from convolutions, the shorter path is the skip.
        if (
            add is not None
            and _joins_equals(add)
            and (add not in found or depth > depths[found[add].outputs[0]])
        ):
            found[add] = node
    return {conv: (add, 1 - add.inputs.index(epilogue(conv)[-1])) for add, conv in found.items()}


def _joins_equals(node: ir.Node) -> bool:
    """Whether `node` adds two activations, neither of which is known to be broadcast."""
    inputs = set(activation_inputs(node))
    if operator(node) != "Add" or len(inputs) != 2:
        return False
    first, second = (value.shape for value in inputs)
    if first is None or second is None:
        return True
    return len(first) == len(second) and all((a == 1) == (b == 1) for a, b in zip(first, second, strict=True))


def fused_chains(graph: ir.Graph) -> dict[str, list[str]]:
    """For each fused kernel, under its first output: the tensors that it computes. Only the last is stored."""
    residuals = residual_adds(graph)
    chains: dict[str, list[str]] = {}
    seen: set[ir.Value] = {add.outputs[0] for add, _ in residuals.values()}
    for node in graph:
        if has_trait(node, Trait.LAYER | Trait.POINTWISE) and node.outputs[0] not in seen:
            chain = epilogue(node) + (epilogue(residuals[node][0]) if node in residuals else [])
            seen.update(chain)
            chains[name_of(chain[0])] = [name_of(value) for value in chain]
    return chains


def fused_away(graph: ir.Graph) -> set[str]:
    """The tensors inside fused kernels."""
    return {name for chain in fused_chains(graph).values() for name in chain[:-1]}


def pads_with_zeros(node: ir.Node) -> bool:
    if operator(node) != "Pad" or node.attributes.get_string("mode", "constant") != "constant":
        return False
    if "value" not in node.attributes and optional(node, 2) is None:
        return True
    return (fill := argument(node, 2, "value")) is not None and not fill.any()


def padded_convolution(pad: ir.Node) -> ir.Node | None:
    """The convolution into whose own padding TensorRT moves the zeros of `pad`, if there is one."""
    conv = sole_reader(pad.outputs[0]) if pads_with_zeros(pad) else None
    return conv if conv and operator(conv) == "Conv" and conv.inputs[0] is pad.outputs[0] else None


def outline(graph: ir.Graph, names: Collection[str]) -> tuple[Tensor, ...]:
    """Those of the graph's tensors that are among `names`, in graph order."""
    known, fused = set(names), fused_away(graph)

    def described(value: ir.Value) -> Tensor:
        name, node = name_of(value), value.producer()
        if node is None:
            return Tensor(name, "Input", is_output=value.is_graph_output())
        sources = [name_of(each) if each else "" for each in node.inputs]
        # As in TensorRT's own tables, where a Split or Slice, which may drop the large values, has its own scale.
        keeps_scale = pads_with_zeros(node) or has_trait(node, Trait.REARRANGES | Trait.SELECTS)
        return Tensor(
            name,
            node.op_type,
            inputs=tuple(each for each in sources if each in known),
            scale_from=sources[0] if keeps_scale and value.index() == 0 and sources[0] in known else None,
            is_output=value.is_graph_output(),
            node=node.name or "",
            is_fused=name in fused,
        )

    values = (*graph.inputs, *(value for node in graph for value in writes(node)))
    return tuple(described(value) for value in values if value.name in known)
