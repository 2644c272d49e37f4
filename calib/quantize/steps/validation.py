"""Scores candidates against the user's own model, on samples that nothing was fitted to."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.data.batching import Batch
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.patterns.head import before_head
from calib.judge.comparison import comparisons
from calib.judge.gates import drop_of
from calib.judge.rules import Rules, settled
from calib.judge.scorecard import Scorecard
from calib.judge.sqnr import decibels
from calib.quantize.steps.objective import DetectionObjective, Objective, losses
from calib.runtime.device import Device
from calib.runtime.memory import bytes_in
from calib.runtime.resources import return_freed_memory
from calib.runtime.runner import Runner

# Enough for a choice whose figure is not reported.
FEW_BATCHES = 24
_BATCHES_TO_TELL_THE_TASK = 8
# One sample near a decision boundary can move the total loss by this factor.
_SETBACK = 3
# For fewer weights than this, looking for garbage is not worth its time.
_LARGE_BYTES = 2**23


@dataclass(frozen=True)
class Score:
    """`scorecard` has the task's figures, `losses` each batch's share of the objective, and `noises` of the noise."""

    sqnr_db: float
    scorecard: Scorecard
    losses: np.ndarray
    noises: np.ndarray

    @cached_property
    def figures(self) -> dict[str, Any]:
        figures = self.scorecard.figures()
        return {"sqnr_db": self.sqnr_db, "agreement": figures["agreement"], "drop": drop_of(figures)}

    def beats(self, rival: "Score", standard_errors: float = 1) -> bool:
        """By the objective or, where that is too erratic to tell, as a detector's is on few samples, by the noise."""
        if _is_lower(self.losses, rival.losses, standard_errors):
            return True
        is_worse = (
            _is_lower(rival.losses, self.losses, 1) or self.losses.sum() > _SETBACK * rival.losses.sum()
        )
        return not is_worse and _is_lower(self.noises, rival.noises, standard_errors)

    def holds_up_against(self, rival: "Score") -> bool:
        """Whether these samples fail to show that it is worse. One time in six, chance gives one standard error."""
        is_worse = rival.beats(self, standard_errors=2)
        return not is_worse and bool(self.losses.sum() < _SETBACK * rival.losses.sum())

    def meets(self, max_drop: float) -> bool:
        return (drop := self.figures["drop"]) is not None and drop <= max_drop + 1e-12


def _is_lower(losses: np.ndarray, rivals: np.ndarray, standard_errors: float) -> bool:
    """Whether `losses` are lower on the typical sample, by more than luck."""
    tiny = np.finfo(float).tiny
    with np.errstate(invalid="ignore"):
        gains = np.nan_to_num(np.log(rivals + tiny) - np.log(losses + tiny)).clip(-3, 3)
    if gains.mean() > standard_errors * gains.std() / np.sqrt(len(gains)):
        return bool(losses.sum() < _SETBACK * rivals.sum())
    return bool(gains.mean() >= 0 and _SETBACK * losses.sum() < rivals.sum())


class Validation:
    """`rules` has its task settled, `sqnr` says where SQNR is taken, and `objective` is what suits the task."""

    def __init__(self, device: Device, model: Model, batches: Sequence[Batch], rules: Rules) -> None:
        self.batches, self._device = batches, device
        smooth = [name for name in before_head(model.ir.graph) if name not in model.blocked]
        self._outputs = (
            [name for name in model.outputs if name not in model.blocked] or smooth or list(model.outputs)
        )
        self._watched = list(dict.fromkeys([*smooth, *self._outputs]))
        self._float: Runner | None = device.runner(model, self._watched)
        self._is_large = model.weight_bytes > _LARGE_BYTES
        self._kept: dict[int, Feeds] = {}

        first = range(min(len(batches), _BATCHES_TO_TELL_THE_TASK))
        runs = [
            (batch, self._at_outputs(fp32))
            for batch, fp32 in device.map_stacks(self._references, first, self._load)
        ]
        pairs = [pair for batch, fp32 in runs for pair in comparisons(batch, fp32, fp32)]
        self.rules = settled(rules, pairs)
        are_logits = self.rules.task == "classify" and smooth == self._outputs
        self.objective = self.sqnr = Objective(device, smooth or self._outputs, are_logits, rules.reordered)
        layout = self.rules.layout if rules.reordered.isdisjoint(self._outputs) else None
        if layout and layout.anchors(pairs[0].fp32, pairs[0].geometry.canvas) is not None:
            detection = DetectionObjective(device, self._outputs, layout=layout)
            # Where the samples hold nothing to detect, only the raw outputs are left to go by.
            if any(detection.energies(batch, fp32, fp32).any() for batch, fp32 in runs):
                self.objective = detection
        if self._kept:
            # The rest are made now, so that the float model's session is gone before a candidate's opens.
            deque(device.map_stacks(self._references, range(len(first), len(batches)), self._load), maxlen=0)

    def score(self, quantized: Model, batches: int | None = None) -> Score:
        """On the first `batches`, or on all."""
        self.tidy()
        runner, scorecard = self._device.runner(quantized, self._watched), Scorecard(self.rules)

        def run(stack: list[tuple[int, Batch]]) -> Iterator[tuple[tuple[Batch, Feeds], Feeds]]:
            return zip(
                self._references(stack), runner.together([batch.feeds for _, batch in stack]), strict=True
            )

        of_sqnr, of_objective = [], []
        for (batch, fp32), result in self._device.map_stacks(
            run, range(len(self.batches))[:batches], self._load
        ):
            scorecard.add(batch, self._at_outputs(fp32), self._at_outputs(result))
            of_sqnr.append(self.sqnr.energies(batch, fp32, result))
            is_same = self.objective is self.sqnr
            of_objective.append(of_sqnr[-1] if is_same else self.objective.energies(batch, fp32, result))
        noises = losses(of_sqnr)
        return Score(decibels(noises.sum()), scorecard, losses(of_objective), noises)

    def tidy(self) -> None:
        """Free the float model's session once its outputs are all kept, and the weights of candidates that lost."""
        if len(self._kept) == len(self.batches):
            self._float = None
        if self._is_large:
            return_freed_memory()

    def _load(self, index: int) -> tuple[int, Batch]:
        return index, self.batches[index]

    def _references(self, stack: list[tuple[int, Batch]]) -> list[tuple[Batch, Feeds]]:
        missing = {index: batch.feeds for index, batch in stack if index not in self._kept}
        found = dict(
            zip(missing, self._float.together([*missing.values()]) if self._float else (), strict=True)
        )
        for index, fp32 in found.items():
            if bytes_in(fp32) * len(self.batches) <= self._device.memory.outputs:
                self._kept[index] = fp32
        return [(batch, found[index] if index in found else self._kept[index]) for index, batch in stack]

    def _at_outputs(self, tensors: Feeds) -> Feeds:
        return {name: tensors[name] for name in self._outputs}
