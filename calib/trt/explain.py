"""Describes a built engine: the precision of its multiply-adds, its fused attention, and its other kernels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from calib.audit.rules.attention import unfused_because
from calib.audit.rules.graph import layer_name
from calib.audit.rules.support import private_qdq
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.patterns.attention import find_attention
from calib.quantize.plan.read_qdq import read_qdq
from calib.trt.findings import findings_of
from calib.trt.kernels import NARROWEST_FIRST, QUANTIZED, UNKNOWN, Kernel
from calib.trt.layers import KernelIndex
from calib.trt.shapes import ShapeRange
from calib.trt.work import multiply_adds


@dataclass(frozen=True)
class LayerCost:
    name: str
    precision: str
    multiply_adds: int | None


@dataclass(frozen=True)
class Block:
    """An attention block. `cause` says why it is not fused, if the model shows it."""

    name: str
    precision: str
    fused: bool
    cause: str | None = None


@dataclass(frozen=True)
class Explanation:
    kernels: Sequence[Kernel]
    layers: Sequence[LayerCost]
    attention: Sequence[Block]
    # Whether the engine was meant to be quantized.
    quantized: bool

    @property
    def shares(self) -> dict[str, float]:
        """Each precision's share of the multiply-adds that are known."""
        sums = dict.fromkeys(NARROWEST_FIRST, 0)
        for layer in self.layers:
            sums[layer.precision] += layer.multiply_adds or 0
        return {precision: count / sum(sums.values()) for precision, count in sums.items() if count}

    @property
    def fallbacks(self) -> list[LayerCost]:
        return [
            each for each in self.layers if self.quantized and each.precision not in (*QUANTIZED, UNKNOWN)
        ]

    @property
    def ms(self) -> float | None:
        """The time of one pass, if a profile was given."""
        return sum(kernel.ms or 0 for kernel in self.kernels) or None

    def with_role(self, role: str) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.role == role]

    def time_share(self, kernels: Sequence[Kernel]) -> float | None:
        return self.ms and sum(kernel.ms or 0 for kernel in kernels) / self.ms

    @property
    def findings(self) -> list[Finding]:
        return findings_of(self)


def explain_alone(kernels: Sequence[Kernel]) -> Explanation:
    """Without the model, each arithmetic kernel counts as a layer, and only fused attention is visible."""
    working = [each for each in kernels if each.role in ("arithmetic", "attention", "opaque")]
    return Explanation(
        kernels,
        [LayerCost(each.name, each.precision, each.multiply_adds) for each in working],
        [Block(each.name, each.precision, fused=True) for each in working if each.role == "attention"],
        quantized=any(each.precision in QUANTIZED for each in kernels),
    )


def explain(kernels: Sequence[Kernel], model: Model, ranges: Mapping[str, ShapeRange]) -> Explanation:
    index = KernelIndex(kernels, [layer_name(node) for node in model.ir.graph])
    layers = [
        LayerCost(name, index.precision_of(name), count)
        for name, count in multiply_adds(model, ranges).items()
    ]
    quantized = (
        model.has_qdq or bool(private_qdq(model)) or any(each.precision in QUANTIZED for each in kernels)
    )
    return Explanation(kernels, layers, list(_blocks(model, index)), quantized)


def _blocks(quantized: Model, index: KernelIndex) -> Iterator[Block]:
    names = [layer_name(node) for node in quantized.ir.graph if operator(node) == "Attention"]
    causes: dict[str, str | None] = dict.fromkeys(names)
    if find_attention(quantized.ir.graph):
        model, plan = read_qdq(quantized)
        causes |= {
            layer_name(each.scores): unfused_because(each, plan, is_typed=False)
            for each in find_attention(model.ir.graph)
        }
    for name, cause in causes.items():
        # What happens inside an opaque kernel cannot be seen.
        if (kernel := index.kernel_of(name)) and kernel.role != "opaque":
            fused = kernel.role == "attention"
            yield Block(name, kernel.precision, fused, None if fused else cause)
