"""A graph's outline: its float tensors and how they connect, without weights or shapes.

Statistics store it, so what is found in it comes out the same with the model and without.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase

from calib.errors import CalibError, did_you_mean, option
from calib.graph.operators import Trait, is_a

_JOINS = ("Concat", "ScatterND")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Exp", "Pow")


@dataclass(frozen=True)
class Tensor:
    """A float tensor's place in the graph. `op` is "Input" for an input; `inputs` leaves out constants."""

    name: str
    op: str = ""
    inputs: tuple[str, ...] = ()
    # The tensor whose scale it keeps, as it holds the same values.
    scale_from: str | None = None
    is_output: bool = False
    # The name of the node that writes it.
    node: str = ""
    # Whether it lies inside a fused kernel, where TensorRT never applies its scale.
    is_fused: bool = False

    @property
    def is_layer(self) -> bool:
        return is_a(self.op, Trait.LAYER)


def is_builder_made(name: str) -> bool:
    """Whether TensorRT added or named the tensor itself, so that no ONNX graph holds it."""
    return name.startswith(("(Unnamed ", "ONNXTRT_")) or name.endswith(" copy")


def matching(pattern: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that one pattern of `exclude` names, either directly or by the node that writes them.

    It is tried first as an exact name, since names may hold brackets and stars, then as an operator, and last as
    a shell wildcard.
    """
    names = [(name, each) for each in tensors for name in (each.name, each.node) if name]
    found = (
        [each for name, each in names if name == pattern]
        or [each for each in tensors if pattern and each.op == pattern]
        or [each for name, each in names if fnmatchcase(name, pattern)]
    )
    if not found:
        raise CalibError(
            f"{option('exclude')} '{pattern}' matches nothing. Give the name of a tensor or a node, an operator "
            f"such as Softmax, or a wildcard such as '*head*'.{did_you_mean(pattern, dict(names))}"
        )
    return list(dict.fromkeys(found))


def excluded_lines(patterns: str | Iterable[str], tensors: Sequence[Tensor]) -> set[str]:
    """The tensors that a table must leave out, for all that `patterns` name to stay in float.

    A layer that lacks only its output's line may still read INT8, so its inputs go too. Only the exact name of a
    tensor between two kernels means that line alone.
    """
    lines, by_name = set(), {tensor.name: tensor for tensor in tensors}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        for tensor in matching(pattern, tensors):
            lines.add(tensor.name)
            if tensor.is_layer and (pattern != tensor.name or tensor.is_fused or tensor.is_output):
                lines.update(alias for name in tensor.inputs for alias in _aliases(by_name[name], by_name))
    return lines


def _aliases(tensor: Tensor, by_name: dict[str, Tensor]) -> Iterator[str]:
    """Its name and those from before it was reshaped, by any of which TensorRT may know it."""
    yield tensor.name
    if tensor.scale_from and is_a(tensor.op, Trait.REARRANGES):
        yield from _aliases(by_name[tensor.scale_from], by_name)


class _Holds(Enum):
    RAW = auto()
    SCORES = auto()
    DECODED = auto()
    JOINED = auto()


def find_head(tensors: Sequence[Tensor]) -> list[str]:
    """A detector's output head, in graph order: the box decoding after its last layers, and the joined output.

    Boxes run to hundreds of pixels and scores to 1, so under one INT8 scale every score rounds to zero.
    """
    tail = _tail(tensors)
    # Class numbers, as RT-DETR joins them to its scores, drown those just as boxes in pixels do.
    holds = dict.fromkeys(_integers(tensors), _Holds.DECODED)
    joints, decodings = set(), set()
    for tensor in tail:
        parts = [holds.get(name, _Holds.RAW) for name in tensor.inputs]
        holds[tensor.name] = _content(tensor.op, parts)
        if tensor.op in _JOINS:
            # Raw values beside scores are a head only when several pyramid levels of them are joined, as in YOLOX.
            if {_Holds.DECODED, _Holds.SCORES} <= set(parts) or parts.count(_Holds.JOINED) > 1:
                joints.add(tensor.name)
            elif parts.count(_Holds.DECODED) > 1:
                decodings.add(tensor.name)
    # Statistics end at an NMS plugin that has no reference, and a graph goes on.
    read = {name for tensor in tail if "NMS" not in tensor.op for name in tensor.inputs}
    ends = [tensor for tensor in tail if tensor.is_output or tensor.name not in read]
    scores = {tensor.name for tensor in ends if holds[tensor.name] is _Holds.SCORES}
    if decodings and (scores or joints):
        joints |= decodings | scores

    after = set(joints)
    for tensor in tail:
        if not after.isdisjoint(tensor.inputs):
            after.add(tensor.name)
    for tensor in reversed(tail):
        if tensor.name in after:
            after.update(tensor.inputs)
    return [tensor.name for tensor in tail if tensor.name in after]


def _integers(tensors: Sequence[Tensor]) -> set[str]:
    """The tensors that were cast from integers. An outline holds only floats, so such a Cast has no inputs."""
    found: set[str] = set()
    for tensor in tensors:
        is_moved = is_a(tensor.op, Trait.REARRANGES) and not found.isdisjoint(tensor.inputs)
        if is_moved or (tensor.op == "Cast" and not tensor.inputs):
            found.add(tensor.name)
    return found


def _content(op: str, parts: Sequence[_Holds]) -> _Holds:
    if is_a(op, Trait.SQUASHES) or (op == "Mul" and parts == [_Holds.SCORES] * 2):
        return _Holds.SCORES
    if op in _ARITHMETIC or is_a(op, Trait.LAYER):
        # Decoding takes constants, such as anchors and strides. A residual or a normalisation has none.
        return _Holds.DECODED if len(parts) < 2 or _Holds.DECODED in parts else _Holds.RAW
    if op in _JOINS and len(set(parts)) > 1:
        return _Holds.JOINED if {_Holds.SCORES, _Holds.JOINED} & set(parts) else _Holds.DECODED
    return parts[0] if parts else _Holds.RAW


def _tail(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that follow a layer, and on which no layer depends."""
    by_name = {tensor.name: tensor for tensor in tensors}
    layers = {tensor.name for tensor in tensors if tensor.is_layer and not _is_dfl(tensor, by_name)}
    body, following = set(layers), set(layers)
    for tensor in tensors:
        if not following.isdisjoint(tensor.inputs):
            following.add(tensor.name)
        if _ends_a_layer(tensor, by_name) and tensor.inputs[0] in body:
            body.add(tensor.name)
    for tensor in reversed(tensors):
        if tensor.name in body:
            body.update(tensor.inputs)
    return [tensor for tensor in tensors if tensor.name in following and tensor.name not in body]


def _ends_a_layer(tensor: Tensor, by_name: dict[str, Tensor]) -> bool:
    """Whether it is a layer's bias or activation, SiLU included."""
    sources = [by_name[name] for name in tensor.inputs if name in by_name]
    if len(sources) == 2:
        return tensor.op == "Mul" and any(
            a.inputs == (b.name,) and "Sigmoid" in a.op for a, b in (sources, sources[::-1])
        )
    is_ending = is_a(tensor.op, Trait.ACTIVATION) or tensor.op == "BatchNormalization"
    return len(sources) == 1 and (is_ending or (tensor.op, sources[0].op) == ("Add", "MatMul"))


def _is_dfl(layer: Tensor, by_name: dict[str, Tensor]) -> bool:
    """Distribution focal loss decodes a distance as a Softmax over bins, times the bins' fixed numbers."""
    source = by_name.get(layer.inputs[0]) if len(layer.inputs) == 1 else None
    while source is not None and source.op in ("Reshape", "Transpose") and source.inputs:
        source = by_name.get(source.inputs[0])
    return source is not None and source.op == "Softmax"
