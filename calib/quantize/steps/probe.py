"""Measures what quantizing a few edges does to a model's results, on a few samples."""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Protocol

import numpy as np

from calib.data.batching import Batch, grouped
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.layers import Edge
from calib.judge.panel import Panel
from calib.progress import progress_bar
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.write_qdq import simulate
from calib.runtime.device import Device
from calib.runtime.resources import bytes_in
from calib.runtime.segments import Segment, Segments

PROBE_SAMPLES = 8
# A survey takes no more probes however deep the model, so its time grows only as a forward pass does.
_MOST_PROBES, _FIRST_GROUPS, _BRANCHES = 128, 16, 4
# It ends when the groups that it has not opened hold this share of the loss, and this share of a good model's.
_UNEXPLAINED = 0.3


class Loss(Protocol):
    """What a `Panel` offers a probe."""

    @property
    def tensors(self) -> Sequence[str]: ...

    def energies(self, batch: Batch, fp32: Feeds, quantized: Feeds) -> np.ndarray: ...


class Prober:
    """Keeps each batch's float tensors at a few cuts. A change reruns only what follows the last cut before it."""

    def __init__(self, device: Device, model: Model, loss: Loss, batches: Iterable[Batch]) -> None:
        self._device, self._loss = device, loss
        self._graph = Segments(device, model, loss.tensors)
        layers = [index for index, node in enumerate(self._graph.nodes) if has_trait(node, Trait.LAYER)]
        step = max(1, math.isqrt(len(layers)))
        self._cuts = [0, *layers[step::step], len(self._graph.nodes)]
        self._segments: list[Segment] = []
        self._states: list[Sequence[Feeds]] = []
        self._measured: dict[Hashable, np.ndarray] = {}
        # Those that there is memory for.
        self.batches: list[Batch] = []
        held = 0
        for stack in grouped(batches, device.stack_depth):
            for batch, states in zip(stack, self._trace([batch.feeds for batch in stack]), strict=True):
                self.batches.append(batch)
                self._states.append(states)
                if (held := held + sum(map(bytes_in, states))) > device.memory.activations:
                    return

    def loss(self, plan: Plan) -> float:
        return float(self.losses(plan).sum())

    def each_loss(self, plans: Sequence[Plan]) -> list[float]:
        found = []
        with progress_bar("Probing", len(plans), unit="probes") as advance:
            for plan in plans:
                found.append(self.loss(plan))
                advance(1)
        return found

    def losses(self, plan: Plan) -> np.ndarray:
        """Each batch's share of the loss, when only `plan` is quantized. Small losses add up."""
        key = frozenset((edge, spec.format, spec.scales.tobytes()) for edge, spec in plan.specs.items())
        if key not in self._measured:
            self._measured[key] = self._measure(plan)
        return self._measured[key]

    def _measure(self, plan: Plan) -> np.ndarray:
        positions = [at for edge in plan.specs if (at := self._graph.liveness.made_at(edge.reader)) >= 0]
        if not positions:
            return np.zeros(len(self.batches))
        first, last = bisect_right(self._cuts, min(positions)) - 1, bisect_right(self._cuts, max(positions))
        changed = self._graph.cut(
            self._cuts[first], self._cuts[last], self._states[0][first], partial(simulate, plan=plan)
        )

        def run(indices: list[int]) -> Iterator[np.ndarray]:
            starts = [self._states[index][first] for index in indices]
            ends = reduce(
                lambda states, each: each.together(states), [changed, *self._segments[last:]], starts
            )
            for index, result in zip(indices, ends, strict=True):
                yield self._loss.energies(self.batches[index], self._states[index][-1], result)

        return Panel.losses(list(self._device.map_stacks(run, range(len(self.batches)))))

    def _trace(self, passes: list[Feeds]) -> Iterator[Sequence[Feeds]]:
        """Each pass's tensors at every cut."""
        states = [passes]
        for index, (start, stop) in enumerate(pairwise(self._cuts)):
            if index == len(self._segments):
                self._segments.append(self._graph.cut(start, stop, states[-1][0]))
            states.append(self._segments[index].together(states[-1]))
        return zip(*states, strict=True)


@dataclass(frozen=True)
class Part:
    """Edges that are probed as one, and the layers or lines to give up so that they stay in float."""

    names: tuple[str, ...]
    edges: tuple[Edge, ...]


def survey(parts: Sequence[Part], loss_of: Callable[[Sequence[Edge]], float]) -> dict[Part, float]:
    """Where the loss comes from, the largest first. Neighbours are probed together, and apart only if they matter."""
    found: dict[Sequence[Part], float] = {}
    with progress_bar("Probing", None, unit="probes") as advance:

        def probe_apart(group: Sequence[Part], pieces: int) -> int:
            ends = np.linspace(0, len(group), min(pieces, len(group)) + 1).astype(int)
            for start, stop in pairwise(ends):
                found[group[start:stop]] = loss_of(_joined(group[start:stop]).edges)
                advance(1)
            return len(ends) - 1

        probes = probe_apart(tuple(parts), _FIRST_GROUPS)
        while probes < _MOST_PROBES and (closed := {key: loss for key, loss in found.items() if key[1:]}):
            if sum(closed.values()) <= _UNEXPLAINED * min(1, sum(found.values())):
                break
            del found[worst := max(closed, key=closed.__getitem__)]
            probes += probe_apart(worst, len(worst) if len(worst) < 2 * _BRANCHES else _BRANCHES)
    return {_joined(group): found[group] for group in sorted(found, key=found.__getitem__, reverse=True)}


def _joined(parts: Sequence[Part]) -> Part:
    return Part(
        tuple(name for part in parts for name in part.names),
        tuple(edge for part in parts for edge in part.edges),
    )
