"""Measures what quantizing a few edges does to a model's results, on a few samples."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from calib.data.batching import Batch, grouped
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.progress import progress_bar
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.write_qdq import simulate
from calib.quantize.steps.objective import Objective, losses
from calib.runtime.memory import bytes_in
from calib.runtime.segments import Segment, Segments

PROBE_SAMPLES = 8


class Prober:
    """Keeps each batch's float tensors at a few cuts. A change reruns only what follows the last cut before it."""

    def __init__(self, model: Model, objective: Objective, batches: Iterable[Batch]) -> None:
        self._objective, self._device = objective, objective.device
        self._graph = Segments(self._device, model, objective.tensors)
        layers = [index for index, node in enumerate(self._graph.nodes) if has_trait(node, Trait.LAYER)]
        step = max(1, math.isqrt(len(layers)))
        self._cuts = [0, *layers[step::step], len(self._graph.nodes)]
        self._segments: list[Segment] = []
        self._states: list[Sequence[Feeds]] = []
        # Those that there is memory for.
        self.batches: list[Batch] = []
        held = 0
        for stack in grouped(batches, self._device.stack_depth):
            for batch, states in zip(stack, self._trace([batch.feeds for batch in stack]), strict=True):
                self.batches.append(batch)
                self._states.append(states)
                if (held := held + sum(map(bytes_in, states))) > self._device.memory.activations:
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
        positions = [at for edge in plan.specs if (at := self._graph.liveness.made_at(edge.reader)) >= 0]
        if not positions:
            return np.zeros(len(self.batches))
        first, last = bisect_right(self._cuts, min(positions)) - 1, bisect_right(self._cuts, max(positions))
        changed = self._graph.cut(
            self._cuts[first], self._cuts[last], self._states[0][first], partial(simulate, plan=plan)
        )
        results = self._through([changed, *self._segments[last:]], [states[first] for states in self._states])
        references = (states[-1] for states in self._states)
        return losses(list(map(self._objective.energies, self.batches, references, results)))

    def _through(self, chain: Sequence[Segment], starts: Sequence[Feeds]) -> Iterator[Feeds]:
        def run(group: list[Feeds]) -> list[Feeds]:
            return reduce(lambda states, segment: segment.together(states), chain, group)

        return self._device.map_stacks(run, starts)

    def _trace(self, passes: list[Feeds]) -> Iterator[Sequence[Feeds]]:
        """Each pass's tensors at every cut."""
        states = [passes]
        for index, (start, stop) in enumerate(pairwise(self._cuts)):
            if index == len(self._segments):
                self._segments.append(self._graph.cut(start, stop, states[-1][0]))
            states.append(self._segments[index].together(states[-1]))
        return zip(*states, strict=True)
