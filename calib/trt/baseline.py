"""Compares a timed engine with its baseline: the speed-up, the layers that got slower, and which to leave in float."""

import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from calib.trt.kernels import NARROWEST_FIRST, QUANTIZED, WEIGHTED_ROLES, Kernel

# trtexec times a kernel to about a microsecond, and two runs differ by a few percent.
_NOISE_MS, _NOISE_SHARE = 0.003, 0.05


@dataclass(frozen=True)
class LayerTime:
    """A layer, or a few that share a kernel. Its times include the reformats that serve it."""

    name: str
    precision: str
    ms: float
    baseline_ms: float
    # Its nodes, if leaving them in float should gain more than the new reformats around them would cost.
    exclude: tuple[str, ...] = ()

    @property
    def is_slower(self) -> bool:
        return _exceeds(self.ms, self.baseline_ms)


@dataclass(frozen=True)
class Comparison:
    ms: float
    baseline: Sequence[Kernel]
    layers: Sequence[LayerTime]

    @property
    def baseline_ms(self) -> float:
        return total_ms(self.baseline)

    @property
    def baseline_precision(self) -> str:
        """That in which the baseline's layers spend the most time."""
        layers = [each for each in self.baseline if each.role in WEIGHTED_ROLES] or self.baseline
        return max(NARROWEST_FIRST, key=lambda name: total_ms([k for k in layers if k.precision == name]))

    @property
    def speedup(self) -> float:
        return self.baseline_ms / self.ms

    @property
    def slower(self) -> list[LayerTime]:
        """The greatest loss first."""
        return sorted((each for each in self.layers if each.is_slower), key=lambda e: e.baseline_ms - e.ms)

    @property
    def exclude(self) -> list[str]:
        return [name for layer in self.slower for name in layer.exclude]


@dataclass(frozen=True, eq=False)
class _Step:
    """A kernel that is no reformat, with the reformats before and after it."""

    kernel: Kernel
    before: list[Kernel]
    after: list[Kernel]

    @property
    def ms(self) -> float:
        return total_ms([*self.before, self.kernel, *self.after])


_Pair = tuple[list[_Step], list[_Step]]


def total_ms(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.ms or 0 for kernel in kernels)


def compare(
    kernels: Sequence[Kernel], baseline: Sequence[Kernel], layer_names: Collection[str]
) -> Comparison:
    """`layer_names` are the model's, and may be empty."""
    ours, theirs = _weighted_steps(kernels), _weighted_steps(baseline)
    pairs = _paired_by_name(ours, theirs)
    # Two exports of one network name their nodes differently, and share a few names by chance.
    if 2 * sum(len(steps) for steps, _ in pairs) <= len(ours):
        pairs = list(_paired_by_size(ours, theirs))
    reformats = [each.ms or 0 for each in kernels if each.role == "reformat"]
    reformat_ms = statistics.median(reformats) if reformats else min(each.ms or 0 for each in kernels)
    layers = [_layer_time(pair, reformat_ms, layer_names) for pair in pairs]
    return Comparison(total_ms(kernels), baseline, layers)


def _exceeds(ms: float, other_ms: float) -> bool:
    return ms - other_ms > max(_NOISE_MS, _NOISE_SHARE * other_ms)


def _weighted_steps(kernels: Sequence[Kernel]) -> list[_Step]:
    """A reformat serves the kernel that runs next, unless its name says that it converts an output."""
    steps: list[_Step] = []
    waiting: list[Kernel] = []
    for kernel in kernels:
        if kernel.role != "reformat":
            steps.append(_Step(kernel, waiting, []))
            waiting = []
        elif steps and "for Output Tensor" in kernel.name:
            steps[-1].after.append(kernel)
        else:
            waiting.append(kernel)
    return [step for step in steps if step.kernel.role in WEIGHTED_ROLES]


def _paired_by_name(ours: Sequence[_Step], theirs: Sequence[_Step]) -> list[_Pair]:
    """The smallest groups that compute the same nodes, since each engine may merge layers that the other splits."""
    holders = defaultdict(list)
    for step in theirs:
        for name in step.kernel.nodes or step.kernel.parts:
            holders[name].append(step)
    groups: list[tuple[list[_Step], set[_Step]]] = []
    for step in ours:
        matches = {other for name in {*step.kernel.nodes, *step.kernel.parts} for other in holders[name]}
        if matches:
            joined = [group for group in groups if group[1] & matches]
            groups = [group for group in groups if not group[1] & matches]
            steps = [each for group in joined for each in group[0]]
            groups.append(([*steps, step], matches.union(*(group[1] for group in joined))))
    return [(steps, list(matches)) for steps, matches in groups]


def _paired_by_size(ours: Sequence[_Step], theirs: Sequence[_Step]) -> Iterator[_Pair]:
    """Kernels of equal multiply-adds, in their order, wherever both engines have equally many."""

    def like(step: _Step, steps: Sequence[_Step]) -> list[_Step]:
        return [each for each in steps if each.kernel.multiply_adds == step.kernel.multiply_adds]

    for step in ours:
        peers, others = like(step, ours), like(step, theirs)
        if step.kernel.multiply_adds and len(peers) == len(others):
            yield [step], [others[peers.index(step)]]


def _layer_time(pair: _Pair, reformat_ms: float, layer_names: Collection[str]) -> LayerTime:
    ours, theirs = pair
    first, last = ours[0], ours[-1]
    names = tuple(dict.fromkeys(name for step in ours for name in _layers_in(step.kernel, layer_names)))
    ms, baseline_ms = sum(step.ms for step in ours), sum(step.ms for step in theirs)
    # In float, it needs a reformat on each side where it now passes quantized data directly. One that
    # quantizes its input then only moves to its output.
    new_ms = 0 if first.before else reformat_ms
    if last.kernel.writes_quantized and not last.after:
        new_ms += max(reformat_ms, total_ms(first.before))
    gains = first.kernel.precision in QUANTIZED and _exceeds(ms, baseline_ms + new_ms)
    name = ", ".join(names) or first.kernel.name
    return LayerTime(name, first.kernel.precision, ms, baseline_ms, names if gains else ())


def _layers_in(kernel: Kernel, layer_names: Collection[str]) -> list[str]:
    """Without the model's names, each is read from a name such as `weights + QuantizeLinear_7 + Conv_9 + Relu_10`."""
    if layer_names:
        return sorted(name for name in {*kernel.parts, *kernel.nodes} if name in layer_names)
    chains = [re.sub(r"^.*?Quant\w*Linear\S* \+ ", "", chain) for chain in kernel.name.split(" || ")]
    firsts = [chain.partition(" + ")[0] for chain in chains]
    return [
        name for name in firsts if re.search("conv|gemm|matmul", name, re.IGNORECASE) and "_myl" not in name
    ]
