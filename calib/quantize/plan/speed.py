"""Whether a plan is likely to be faster than FP16, judged from the graph alone.

The graph is cut into the kernels that TensorRT would run. Each costs a launch, its multiply-adds and the bytes that
it moves, and where precisions meet there is one more kernel, a reformat. That ranks plans; it gives no milliseconds.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass

import onnx_ir as ir

from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.attention import Attention, Kernels, why_unfused
from calib.graph.patterns.kernels import Kernel, Role, find_kernels
from calib.graph.patterns.layers import Edge, edges_from, find_layers, is_transformer
from calib.graph.queries import activation_inputs, data_readers, dimensions, is_constant, name_of, writes
from calib.graph.shapes import Shapes, multiply_adds_of, tensor_shapes
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8
from calib.quantize.reference import Reference
from calib.text import counted

# The unit is the time to move one byte. The figures are read off the profiles of ResNet-18 on an A100 that NVIDIA's
# Engine Explorer publishes. Eight samples keep that GPU about as busy as one keeps an embedded GPU.
_BATCH = 8
_LAUNCH = 7e6
_MULTIPLY_ADDS_PER_BYTE = 50
# A reformat also changes the layout, so it moves its bytes more slowly than other kernels do.
_REFORMAT_SLOWNESS = 2.5
# So does an 8-bit convolution that must write float, for which TensorRT may pick float32. This is per value.
_WIDENING = 4 * _REFORMAT_SLOWNESS
# The Softmax between an attention block's two products takes as long in any precision.
_SOFTMAX_PER_SCORE = 2.0

# Costs up to the first are a likely gain, and those beyond the second are none.
_FASTER, _NO_FASTER = 0.8, 0.92
# Where launches take this share of the time, all that could be saved is a kernel at the output.
_ONLY_LAUNCHES = 0.9
# With this share of FP16's time in attention, public reports of INT8 engines are mostly ties and losses.
_ATTENTION_RULES = 0.3

_OPERANDS = ("Q", "K", "the Softmax's output", "V")
_FLOAT16_KERNELS = Kernels(range(16, 257))


@dataclass(frozen=True)
class _Work:
    """A kernel, with its sizes in values. `inputs` are the tensors that it reads, each with its edge."""

    role: Role
    inputs: tuple[tuple[str, Edge], ...]
    outputs: tuple[str, ...]
    # The layer that decides its precision, if it multiplies.
    layer: str | None
    is_convolution: bool
    multiply_adds: float
    weights: int
    skip: Edge | None
    # Q/DQ nodes on one of these edges cut the kernel in two.
    inner: tuple[Edge, ...]
    block: Attention | None


@dataclass(frozen=True)
class Estimate:
    """`cost` is relative to the FP16 engine's. The shares are of the multiply-adds and of FP16's time."""

    cost: float
    reformats: int
    # Kernels that FP16 would not run: smoothing's Muls, and the parts of fusions that Q/DQ nodes break.
    unfused: int
    quantized_share: float
    attention_share: float


class Costs:
    """The costs of a float model's plans, at the sizes of `feeds`, or else of generated inputs."""

    def __init__(self, model: Model, feeds: Feeds | None = None) -> None:
        if feeds is None:
            is_sized = all(spec.shape and None not in spec.shape[1:] for spec in model.inputs)
            feeds = {} if is_sized else next(iter(Reference.on_generated_inputs(model, {}).examples), {})
        shapes = tensor_shapes(model, feeds)
        first = shapes.get(model.inputs[0].name) if model.inputs else None
        self._samples = max(first[0], 1) if first else 1
        self._batch = max(model.batch or 1, _BATCH)
        self._measure(model, shapes)

    def of_rewritten(self, model: Model) -> "Costs":
        """The costs for a copy of the model that has gained pointwise nodes, such as smoothing's Muls."""
        shapes = dict(self._shapes)
        for node in model.ir.graph:
            if source := next((each for each in activation_inputs(node) if each.name in shapes), None):
                shapes.setdefault(name_of(node.outputs[0]), shapes[name_of(source)])
        for name, value in model.ir.graph.initializers.items():
            if value.const_value is not None:
                shapes[name] = value.const_value.shape.numpy()
        result = copy(self)
        result._measure(model, shapes)
        return result

    def cost(self, plan: Plan) -> float:
        """The time of an engine that follows `plan`, where that of the FP16 engine is 1."""
        return self.estimate(plan).cost

    def of_multiplying(self, tensor: str) -> float:
        """What it adds to `cost` to multiply a tensor by gains in a kernel of its own, before it is quantized."""
        return (_LAUNCH + (_WIDENING + 2) * self._sizes[tensor]) / self._baseline

    def estimate(self, plan: Plan) -> Estimate:
        quantized = {layer.name for layer in plan.quantized_layers}
        time, reformats, unfused = self._time(self._kernels, quantized, plan)
        share = sum(self.macs.get(name, 0) for name in quantized) / (sum(self.macs.values()) or 1)
        return Estimate(time / self._baseline, reformats, unfused, share, self._attention / self._baseline)

    def forecast(self, plan: Plan) -> str:
        """One sentence on whether the plan is likely to pay, and why."""
        format = next((spec.format for spec in plan.specs.values()), "INT8")
        estimate = self.estimate(plan)
        reasons = [
            f"{estimate.quantized_share:.0%} of the multiply-adds run in {format}",
            f"it has {counted(estimate.reformats, 'precision boundary', 'precision boundaries')}",
        ]
        if estimate.unfused:
            reasons.append(f"it adds {counted(estimate.unfused, 'unfused kernel')}")
        is_tiny = self._launch_share > _ONLY_LAUNCHES
        if is_tiny or (estimate.cost > _FASTER and self._launch_share > 0.5):
            small = "most of its kernels are too small to gain"
            reasons = [f"{reasons[0]}, but {small}"] if is_tiny else [*reasons, small]
        if estimate.attention_share >= _ATTENTION_RULES:
            outlook = "is unlikely to be faster"
            reasons = ["much of the time goes to attention, which FP16 already fuses"]
        elif is_tiny or estimate.cost > _NO_FASTER:
            outlook = "is unlikely to be faster"
        elif self._is_transformer:
            outlook = "may well be no faster"
            reasons = [f"{reasons[0]}, but transformers often only tie"]
        else:
            outlook = f"is likely to be {'faster' if estimate.cost <= _FASTER else 'only a little faster'}"
        listed = ", ".join(reasons[:-1]) + ", and " * (len(reasons) > 1) + reasons[-1]
        return f"Judged by its graph and not timed, {format} {outlook} than FP16: {listed}."

    def _measure(self, model: Model, shapes: Shapes) -> None:
        graph, layers = model.ir.graph, find_layers(model.ir.graph)
        self._shapes, self._is_transformer = shapes, is_transformer(layers)
        self._inputs = [spec.name for spec in model.inputs if spec.dtype.kind == "f"]
        self._outputs = frozenset(model.outputs)
        self._sizes = defaultdict(
            float, {name: math.prod(shape) * self._batch / self._samples for name, shape in shapes.items()}
        )
        counts = {node: multiply_adds_of(node, shapes) or 0 for node in graph}
        by_output = {name_of(node.outputs[0]): count for node, count in counts.items()}
        # For one sample. A layer whose size cannot be known has none.
        self.macs = {layer.name: by_output.get(layer.output, 0) // self._samples for layer in layers}
        kernels = find_kernels(graph, model.shape_tensors)
        self._kernels = [self._work(kernel, sum(map(counts.__getitem__, kernel.nodes))) for kernel in kernels]
        # An FP16 engine would be built from the model as it was before smoothing.
        plain = [each for each in self._kernels if each.role is not Role.GAINS]
        time, reformats, _ = self._time(plain, (), Plan({}))
        self._baseline = time or 1
        self._attention = sum(self._own_time(each, False) for each in plain if each.block)
        launches = reformats + sum(each.role is not Role.VIEW for each in plain)
        self._launch_share = launches * _LAUNCH / self._baseline

    def _work(self, kernel: Kernel, multiply_adds: int) -> _Work:
        first = kernel.nodes[0]
        weights = (self._shapes.get(name_of(each), ()) for each in first.inputs if each and is_constant(each))
        return _Work(
            kernel.role,
            tuple((name_of(value), edge) for value, edge in kernel.inputs),
            tuple(map(name_of, kernel.outputs)),
            first.name or name_of(writes(first)[0]) if kernel.role is Role.LAYER else None,
            has_trait(first, Trait.CONVOLUTION),
            multiply_adds * self._batch / self._samples,
            sum(map(math.prod, weights)) if kernel.role is Role.LAYER else 0,
            kernel.skip,
            tuple(kernel.inner),
            kernel.block,
        )

    def _time(
        self, kernels: Sequence[_Work], quantized: Collection[str], plan: Plan
    ) -> tuple[float, int, int]:
        """The time, the reformats and the extra kernels."""
        reading, wanted = _precisions(kernels, self._outputs, quantized, plan)
        sizes, time, unfused = self._sizes, 0.0, 0
        # For each reformat, the bytes that it reads and writes. Inputs and outputs are float32.
        reformats = [sizes[name] * (4 + (1 if wanted[name] == {True} else 2)) for name in self._inputs]
        for kernel, narrow in zip(kernels, reading, strict=True):
            is_quantized = kernel.layer in quantized
            # A convolution's output has the precision of the skip input that it adds.
            writes_narrow = kernel.role in (Role.POINTWISE, Role.GAINS) or (bool(narrow) and all(narrow))
            moved = sum(
                sizes[name] * (1 if each else 2)
                for (name, _), each in zip(kernel.inputs, narrow, strict=True)
            )
            for name in kernel.outputs:
                is_narrow = writes_narrow and wanted[name] == {True}
                widens = is_quantized and kernel.is_convolution
                moved += sizes[name] * (1 if is_narrow else _WIDENING if widens else 2)
                only_narrow = writes_narrow and kernel.role in (Role.VIEW, Role.SELECTION)
                if (True in wanted[name] and not is_narrow) or (only_narrow and False in wanted[name]):
                    reformats.append(sizes[name] * (2 + 1))
                elif name in self._outputs and not is_quantized:
                    reformats.append(sizes[name] * (2 + 4))
            if kernel.role is not Role.VIEW:
                time += self._own_time(kernel, is_quantized) + moved
            extra = list(self._broken_parts(kernel, plan))
            time += sum(_LAUNCH + each for each in extra)
            unfused += len(extra) + (kernel.role is Role.GAINS)
        time += sum(_LAUNCH + _REFORMAT_SLOWNESS * each for each in reformats)
        return time, len(reformats), unfused

    def _own_time(self, kernel: _Work, is_quantized: bool) -> float:
        """Eight bits halve the weights' bytes, and double the rate of multiply-adds."""
        time = (kernel.multiply_adds / _MULTIPLY_ADDS_PER_BYTE + 2 * kernel.weights) / (1 + is_quantized)
        scores = self._sizes[name_of(kernel.block.scores.outputs[0])] if kernel.block else 0
        return _LAUNCH + time + _SOFTMAX_PER_SCORE * scores

    def _broken_parts(self, kernel: _Work, plan: Plan) -> Iterator[float]:
        """The bytes of each kernel that Q/DQ nodes split off, where FP16 would fuse it."""
        if block := kernel.block:
            if any(edge in plan.specs for _, edge in kernel.inputs) and unfused_because(
                block, plan, moves_guard=True
            ):
                # The Softmax and the second product each get a kernel, and the scores go through memory.
                yield from [(2 + 2) * self._sizes[name_of(block.scores.outputs[0])]] * 2
        elif any(edge in plan.specs for edge in kernel.inner):
            yield (1 + 1) * self._sizes[kernel.outputs[0]]


def _precisions(
    kernels: Sequence[_Work], outputs: Collection[str], quantized: Collection[str], plan: Plan
) -> tuple[list[list[bool]], dict[str, set[bool]]]:
    """Whether each kernel reads each of its inputs in 8 bits, and the same for all the readers of each tensor."""
    wanted: dict[str, set[bool]] = defaultdict(set, {name: {False} for name in outputs})
    reading = []
    for kernel in reversed(kernels):
        feeds_narrow = all(wanted[name] == {True} for name in kernel.outputs)
        narrow = []
        for name, edge in kernel.inputs:
            is_rounded = edge in plan.specs
            if kernel.role is Role.LAYER:
                is_narrow = kernel.layer in quantized and (
                    edge != kernel.skip or (is_rounded and feeds_narrow)
                )
            elif kernel.role in (Role.VIEW, Role.SELECTION):
                # TensorRT moves a QuantizeLinear up through these.
                is_narrow = is_rounded or feeds_narrow
            else:
                is_narrow = is_rounded and (kernel.role is not Role.POOL or feeds_narrow)
            wanted[name].add(is_narrow)
            narrow.append(is_narrow)
        reading.append(narrow)
    return reading[::-1], wanted


def unfused_because(
    block: Attention, plan: Plan, *, is_typed: bool = False, moves_guard: bool = False
) -> str | None:
    """Why TensorRT will not run an attention block as one kernel, if it will not.

    `is_typed` means a strongly typed build. TensorRT 8 to 10 may otherwise run a float32 model in FP16.
    `moves_guard` means that calib has yet to write the model, and will then take the NaN guard out of the block.
    """
    specs = [plan.specs.get(Edge.into(node, index)) for node in (block.scores, block.mix) for index in (0, 1)]
    shapes = [dimensions(value) for value in block.operands]
    if not any(specs):
        is_float32 = is_typed and block.operands[0].dtype == ir.DataType.FLOAT
        return "it is in float32" if is_float32 else why_unfused(block, _FLOAT16_KERNELS, shapes)
    if specs[0] is None or not all(specs):
        missing = (part for part, spec in zip(_OPERANDS, specs, strict=True) if not spec)
        return f"it has no Q/DQ nodes on {' or '.join(missing)}"
    if cause := why_unfused(block, specs[0].format.attention, shapes):
        return cause
    if block.guard is not None and not moves_guard:
        return "IsNaN and Where follow its Softmax"
    if specs[0].format is FP8 or _gets_quantized(block.mix.outputs[0], plan):
        return None
    return "it has no Q/DQ nodes on its output"


def _gets_quantized(value: ir.Value, plan: Plan) -> bool:
    """Whether `value` is quantized, either directly or after being cast and rearranged."""
    movers = (
        node for node in data_readers(value) if has_trait(node, Trait.REARRANGES) or operator(node) == "Cast"
    )
    return any(edge in plan.specs for edge in edges_from(value)) or any(
        _gets_quantized(node.outputs[0], plan) for node in movers
    )
