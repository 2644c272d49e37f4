"""Scores candidates against the user's own model, on samples that nothing was fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.data.batching import Batch
from calib.graph.model import Model
from calib.judge.evaluation import Evaluation
from calib.judge.rules import Rules
from calib.quantize.scorer import Scorer
from calib.quantize.steps.objective import Objective, losses
from calib.runtime.device import Device
from calib.runtime.resources import return_freed_memory

# Enough for a choice whose figure is not reported.
FEW_BATCHES = 24
# One sample near a decision boundary can move the total loss by this factor.
_SETBACK = 3
# For fewer weights than this, looking for garbage is not worth its time.
_LARGE_BYTES = 2**23


@dataclass(frozen=True)
class Score:
    """`evaluation` has the task's figures, `losses` each batch's share of the objective, and `noises` of the noise."""

    sqnr_db: float
    evaluation: Evaluation
    losses: np.ndarray
    noises: np.ndarray

    @cached_property
    def figures(self) -> dict[str, Any]:
        found = self.evaluation
        drop = found.drop_against_float if found.drop is None else found.drop
        return {"sqnr_db": self.sqnr_db, "agreement": found.agreement, "drop": drop}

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
    """`sqnr` says where SQNR is taken, and `objective` is the panel's loss."""

    def __init__(self, device: Device, model: Model, batches: Sequence[Batch], rules: Rules) -> None:
        self.batches, self.scorer = batches, Scorer(device, model, batches, rules)
        self._is_large = model.weight_bytes > _LARGE_BYTES
        self.objective, self.sqnr = (Objective(device, self.scorer.panel, each) for each in (False, True))

    def score(self, quantized: Model, batches: int | None = None) -> Score:
        """On the first `batches`, or on all."""
        self.tidy()
        scorecard, of_sqnr, of_objective = self.scorer.panel.scorecard(), [], []
        for batch, fp32, (result,) in self.scorer.passes([quantized], batches):
            scorecard.add(batch, fp32, result)
            of_sqnr.append(self.sqnr.energies(batch, fp32, result))
            of_objective.append(self.objective.energies(batch, fp32, result))
        evaluation = scorecard.evaluation()
        return Score(evaluation.sqnr_db, evaluation, losses(of_objective), losses(of_sqnr))

    def tidy(self) -> None:
        """Free the weights of candidates that lost."""
        if self._is_large:
            return_freed_memory()
