"""Orders a graph's nodes into steps: each one's PyTorch function, where its tensors live and when they are freed."""

import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from calib.graph.liveness import Liveness
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.operators import operator as operator_name
from calib.graph.queries import name_of, operand, optional, outside_inputs, reads
from calib.runtime.cuda.operators import arithmetic, layers, movement, resampling  # noqa: F401
from calib.runtime.cuda.operators.registry import DTYPES, OPERATORS, Operator, Scope

# These return memory of their own, which the counting kernel may overwrite.
_ALLOCATING = ("Conv", "ConvTranspose", "Gemm", "Add", "BatchNormalization")
# These make no tensor, even where shape inference has given up.
_CONTAINERS = (
    "SplitToSequence",
    "SequenceConstruct",
    "SequenceInsert",
    "SequenceErase",
    "SequenceMap",
    "Optional",
)
_LARGEST = float(np.finfo(np.float32).max)

_signature = cache(inspect.signature)


@dataclass(eq=False)
class Step:
    # The last is the step's own. Before it come a fused QuantizeLinear, or the nodes that make what PyTorch
    # cannot hold, such as sequences.
    nodes: list[ir.Node]
    # By position, with "" for one left out.
    inputs: list[str]
    outputs: list[str]
    # None for a step that runs in ONNX Runtime.
    operator: Operator | None
    # Whether the outputs depend on the samples' values. Those that do live on the GPU, the rest on the host.
    stacked: bool = False
    frees: list[str] = field(default_factory=list)
    # Left for the counting kernel: a convolution's bias, and the bounds of the Relu or Clip that follows.
    bias: str | None = None
    bounds: tuple[float, float] | None = None

    @property
    def op_type(self) -> str:
        return self.nodes[-1].op_type


@dataclass(frozen=True)
class Schedule:
    steps: list[Step]
    weights: dict[str, ir.TensorProtocol]
    stacked: frozenset[str]
    liveness: Liveness


def torch_can_hold(value: ir.Value) -> bool:
    """Whether a PyTorch tensor can hold it. One of unknown type follows a plugin, and plugins make tensors."""
    if not isinstance(value.type, ir.TensorType):
        maker = value.producer()
        return value.type is None and not (maker and maker.op_type in _CONTAINERS)
    return value.dtype in DTYPES or value.is_graph_input()


def schedule_for(
    model: Model, wanted: Collection[str], *, counted: bool = False, shared: Collection[str] = ()
) -> Schedule:
    """The steps that make the `wanted` tensors.

    If they are `counted`, the counting kernel does their epilogues. The `shared` inputs are the same in every pass.
    """
    graph = model.ir.graph
    opset = graph.opset_imports.get("", 0)
    stacked = set(map(name_of, graph.inputs)).difference(shared)
    steps = []
    for node in graph:
        steps.append(step := _step_for(model, node, opset))
        reads_values = not (step.operator and has_trait(node, Trait.MEASURES))
        is_random = any(has_trait(each, Trait.RANDOM) for each in step.nodes)
        if is_random or (reads_values and not stacked.isdisjoint(step.inputs)):
            step.stacked = True
            stacked.update(filter(None, step.outputs))
    steps = _needed(steps, wanted)
    liveness = Liveness((filter(None, step.inputs), filter(None, step.outputs)) for step in steps)
    for index, step in enumerate(steps):
        step.frees = liveness.freed_after(index)
    if counted:
        _fuse_epilogues(steps, wanted)
    names = {*wanted, *(name for step in steps for name in step.inputs)}
    tensors = ((name, value.const_value) for name, value in graph.initializers.items() if name in names)
    weights = {name: tensor for name, tensor in tensors if tensor is not None}
    return Schedule(steps, weights, frozenset(stacked), liveness)


def _step_for(model: Model, node: ir.Node, opset: int) -> Step:
    outputs = [name_of(value) if torch_can_hold(value) else "" for value in node.outputs]
    if (fused := fused_qdq(node)) and (quantize := operand(node, 0).producer()):
        return Step([quantize, node], [name_of(operand(quantize, 0))], outputs, fused)
    is_native = (
        all(map(torch_can_hold, (*reads(node), *node.outputs))) and node.op_type not in model.references
    )
    return Step(*_gather(node), outputs, operator_for(node, opset) if is_native else None)


def _gather(node: ir.Node) -> tuple[list[ir.Node], list[str]]:
    """The nodes of `node`'s step, in order, and the step's inputs."""
    nodes, pending = {node}, [node]
    while pending:
        makers = {value.producer() for value in reads(pending.pop()) if not torch_can_hold(value)}
        new = {maker for maker in makers if maker is not None} - nodes
        nodes |= new
        pending += new
    ordered = [node] if len(nodes) == 1 else [other for other in node.graph or () if other in nodes]
    positional = [name_of(value) if value and torch_can_hold(value) else "" for value in node.inputs]
    others = [name_of(value) for value in outside_inputs(ordered) if torch_can_hold(value)]
    return ordered, positional + [name for name in others if name not in positional]


def _needed(steps: list[Step], wanted: Collection[str]) -> list[Step]:
    kept: list[Step] = []
    read = set(wanted)
    for step in reversed(steps):
        if not read.isdisjoint(step.outputs):
            read.update(filter(None, step.inputs))
            kept.append(step)
    return kept[::-1]


def _fuse_epilogues(steps: list[Step], wanted: Collection[str]) -> None:
    """Counting reads the tensor anyway, so a bias and a clamp cost no extra pass there."""
    step_of = {step.nodes[-1]: step for step in steps}
    for step in steps:
        node = step.nodes[-1]
        if not (step.operator and step.stacked and node.op_type in _ALLOCATING and step.outputs[0] in wanted):
            continue
        output = node.outputs[0]
        if output.dtype != ir.DataType.FLOAT:
            continue
        bias = optional(node, 2) if has_trait(node, Trait.CONVOLUTION) else None
        if bias is not None and bias.is_initializer():
            step.bias = bias.name
        uses = list(output.uses())
        clamp = step_of.get(uses[0].node) if len(uses) == 1 else None
        if clamp and clamp.operator and (bounds := _bounds(uses[0].node)):
            step.bounds = bounds
            clamp.operator, clamp.inputs = OPERATORS["Identity"], clamp.inputs[:1]


def _bounds(node: ir.Node) -> tuple[float, float] | None:
    if node.op_type == "Relu":
        return 0.0, math.inf
    if node.op_type != "Clip":
        return None
    bounds = [node.attributes.get_float("min", -_LARGEST), node.attributes.get_float("max", _LARGEST)]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            if value.const_value is None:
                return None
            bounds[index] = value.const_value.numpy().item()
    return (bounds[0], bounds[1]) if bounds[0] <= bounds[1] else None


def operator_for(node: ir.Node, opset: int) -> Operator | None:
    """The node's operator with its attributes bound, or None where we lack the operator or an attribute."""
    if node.domain or node.op_type not in OPERATORS:
        return None
    operator = OPERATORS[node.op_type]
    signature = _signature(operator.function)
    context = {"opset": opset, "outputs": len(node.outputs)}
    try:
        keywords = {name: _value_of(attribute) for name, attribute in node.attributes.items()}
        keywords |= {name: value for name, value in context.items() if name in signature.parameters}
        signature.bind(*node.inputs, **keywords)
    except TypeError:
        return None
    return replace(operator, function=partial(operator.function, **keywords))


def fused_qdq(node: ir.Node) -> Operator | None:
    """One operator for a DequantizeLinear and the QuantizeLinear before it, if they share one constant scale."""
    quantize = (
        node.inputs[0].producer() if operator_name(node) == "DequantizeLinear" and node.inputs[0] else None
    )
    if quantize is None or operator_name(quantize) != "QuantizeLinear":
        return None
    parameters = _scale_and_zero_point(quantize)
    if parameters is None or parameters != _scale_and_zero_point(node):
        return None
    zero_point = quantize.inputs[2] if len(quantize.inputs) > 2 else None
    dtype = zero_point.dtype if zero_point else ir.DataType.UINT8
    if dtype not in arithmetic.QUANTIZED_RANGES:
        return None
    return Operator(partial(arithmetic.fake_quantize, *parameters, dtype), scope=Scope.VALUE)


def _scale_and_zero_point(node: ir.Node) -> tuple[float, int] | None:
    tensors = [value.const_value for value in node.inputs[1:] if value]
    numbers = [tensor.numpy().item() for tensor in tensors if tensor is not None and tensor.size == 1]
    if len(numbers) < len(tensors) or node.attributes.keys() - {"axis"}:
        return None
    return numbers[0], int(sum(numbers[1:]))


def _value_of(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return torch.from_numpy(attribute.value.numpy().copy())
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value
