"""The one search, for a cache and for a Q/DQ model: steps propose candidates, and samples decide which stay."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral

from calib.errors import CalibError, notify, option
from calib.judge.evaluation import Evaluation
from calib.judge.gates import Gates
from calib.judge.judge import GOOD, POOR
from calib.progress import begin_stage
from calib.quantize.reference import Reference
from calib.quantize.result import StepRow
from calib.quantize.scorer import Score
from calib.quantize.steps.float_layers import MOST_FLOAT, ranked
from calib.quantize.steps.probe import Part
from calib.quantize.steps.step import Candidate, Context, Step, Trial

METHODS_STAGE, FLOAT_LAYERS = "methods", "float layers"
# It is seldom far from the best method, so another has to prove itself against it.
SAFE_METHOD = "mse"
# A method is dropped if it is behind the leader after so many samples, or after the first few by this factor.
_HEATS, _EARLY_MARGIN = (8, 16), 1.5
_CLEAR_LEAD = 1.25
# What is only just good on the samples that chose it is seldom good on others.
_AIM = 0.8
# A start this far within good has nothing to gain from the steps that only change activations.
_IMPERCEPTIBLE = 0.15
# Where no float layers are enough, the last ones are not worth their time unless the loss is this much higher without.
_WORTHWHILE = 1.25
# Equalization amplifies channels under a Clip, whose bound a rare value may then meet.
_REWRITE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Goal:
    """By default, a good result with at most a third of the work in float. Gates may take more."""

    gates: Gates
    max_float: int | None = None

    def __post_init__(self) -> None:
        if self.max_float is not None and not (isinstance(self.max_float, Integral) and self.max_float >= 0):
            raise CalibError(
                f"{option('max_float')} is {self.max_float!r}. Give a number of layers, 0 or more."
            )

    @property
    def is_a_budget(self) -> bool:
        """A number of float layers, with no gate to meet, asks for the most accurate result within it."""
        return self.max_float is not None and not self.gates

    def is_accurate(self, evaluation: Evaluation, loss: float) -> bool:
        """With `max_drop` the user has said how much may be lost."""
        if self.gates.max_drop is not None:
            return evaluation.grade != POOR
        return loss <= _AIM and (evaluation.grade == GOOD or bool(evaluation.blank))


class Search:
    """`passes` says whether a candidate meets the gates, on more samples than the search chooses on."""

    def __init__(
        self, context: Context, goal: Goal, reference: Reference, passes: Callable[[Candidate], bool]
    ) -> None:
        self._context, self._target, self._goal = context, context.target, goal
        self._reference, self._passes = reference, passes
        # Without their candidates, so that the models of those that lost are freed.
        self._tried: list[tuple[str, Score]] = []

    def best(self, tables: Mapping[str, Mapping[str, float]], then: Sequence[Step] = ()) -> Trial:
        """The best that the methods' `tables` lead to, and `then` some steps of the caller's."""
        unfinished = self._best_method(tables)
        if self._goal.is_a_budget or unfinished.loss > _IMPERCEPTIBLE or not self._is_enough(unfinished):
            unfinished = self._through(unfinished, self._target.steps)
        finish = self._within_budget if self._goal.is_a_budget else self._with_fewest_float_layers
        return self._through(finish(unfinished), then)

    def steps(self, result: Trial) -> list[StepRow]:
        """All that was tried on the way to `result`."""
        kept = [trial.score for trial in result.lineage]
        return [
            StepRow(
                name,
                found.sqnr_db,
                found.loss,
                any(score is each for each in kept),
                found.agreement,
                found.gated_drop,
                found.samples,
            )
            for name, score in self._tried
            for found in [score.evaluation]
        ]

    def _best_method(self, tables: Mapping[str, Mapping[str, float]]) -> Trial:
        """Each method in turn challenges the best so far, and is dropped as soon as it has clearly lost."""
        begin_stage(METHODS_STAGE)
        first, *others = sorted(tables, key=lambda name: name != SAFE_METHOD)
        leader = self._raced(first, tables[first], [])
        for name in others:
            heats = self._raced(name, tables[name], leader)
            has_finished = len(heats) == len(leader)
            if has_finished and _overtakes(heats[-1], leader[-1]):
                leader = heats
        return leader[-1]

    def _raced(self, name: str, table: Mapping[str, float], leader: Sequence[Trial]) -> list[Trial]:
        """A method's trials on more and more samples, for as long as it keeps up with the `leader`'s."""
        start, heats = self._target.start(table), []
        limits = map(_limit_of_heat, leader)
        with closing(self._context.scores(start, [*_HEATS, self._context.choosing.samples])) as scores:
            for score in scores:
                heats.append(Trial(name, start, score))
                if _standing(heats[-1]) > next(limits, math.inf):
                    break
        self._noted(heats[-1])
        return heats

    def _through(self, current: Trial, steps: Sequence[Step]) -> Trial:
        context = self._context
        for step in steps:
            if context.data.samples < step.fewest_samples or (
                step.is_repair and not self._goal.is_a_budget and self._is_enough(current)
            ):
                continue
            begin_stage(step.name)
            proposal = step.propose(current.candidate, context)
            if proposal is not current.candidate and self._is_sound(step, proposal, current.candidate):
                trial = self._noted(Trial(step.name, proposal, context.score(proposal), current))
                current = trial if step.is_kept(trial, current, context) else current
        return current

    def _is_sound(self, step: Step, proposal: Candidate, previous: Candidate) -> bool:
        """Until its weights are fitted, a rewritten model must still compute what the user's does."""
        is_rewritten = proposal.model is not previous.model and not proposal.is_fitted
        if is_rewritten and (mismatch := self._reference.mismatch(proposal.model, _REWRITE_TOLERANCE)):
            notify(f"The step '{step.name}' is undone, because with it {mismatch}.")
            return False
        return True

    def _within_budget(self, unfinished: Trial) -> Trial:
        parts = self._ranking(unfinished, 1) if self._goal.max_float else []
        start = self._noted(self._without(unfinished, parts)) if parts else unfinished
        return self._through(start, self._target.last_steps)

    def _with_fewest_float_layers(self, unfinished: Trial) -> Trial:
        result = self._through(unfinished, self._target.last_steps)
        if self._goal.max_float == 0 or self._is_enough(result):
            return result
        parts, fewest = self._fewest(result, unfinished)
        if not parts:
            return result
        if result is unfinished or self._is_enough(fewest, result):
            return self._noted(fewest)
        # The last steps do better once they know which layers stay in float.
        again = self._through(self._noted(self._without(unfinished, parts)), self._target.last_steps)
        best = min(again, fewest, key=lambda trial: (not self._is_enough(trial, result), trial.loss))
        if not self._is_worthwhile(best, result):
            return result
        return again if best is again else self._noted(fewest)

    def _fewest(self, result: Trial, unfinished: Trial) -> tuple[Sequence[Part], Trial]:
        """The shortest start of the ranking that meets the goal, or else that gains what the whole ranking does."""
        for share in (MOST_FLOAT, 1) if self._goal.max_float is None else (1,):
            parts = self._ranking(unfinished, share)
            if self._meets_gates(most := self._without(result, parts)):
                break
        trials = {0: result, len(parts): most}
        is_reachable = self._is_enough(most, result)

        def suffices(count: int) -> bool:
            if count not in trials:
                trials[count] = self._without(result, parts[:count])
            trial = trials[count]
            return self._is_enough(trial, result) if is_reachable else self._is_nearly(trial, most)

        count = bisect_left(range(len(parts)), True, key=suffices)
        return parts[:count], trials[count]

    def _ranking(self, trial: Trial, most_share: float) -> list[Part]:
        begin_stage(FLOAT_LAYERS)
        return list(ranked(trial.candidate, self._context, self._goal.max_float, most_share))

    def _without(self, trial: Trial, parts: Sequence[Part]) -> Trial:
        if not parts:
            return trial
        candidate = self._target.without(trial.candidate, parts)
        return Trial(FLOAT_LAYERS, candidate, self._context.score(candidate), trial)

    def _is_enough(self, trial: Trial, start: Trial | None = None) -> bool:
        """A judge's loss jumps with single samples. `start`'s, scaled by the smooth loss's fall, is a second guess."""
        evaluation = trial.score.evaluation
        loss = evaluation.loss
        if start and 0 < start.loss < math.inf:
            loss = min(loss, start.score.evaluation.loss * trial.loss / start.loss)
        return self._goal.is_accurate(evaluation, loss) and self._meets_gates(trial)

    def _is_nearly(self, trial: Trial, best: Trial) -> bool:
        return (
            trial.loss <= _WORTHWHILE * best.loss
            and trial.score.evaluation.grade in (GOOD, best.score.evaluation.grade)
            and (not self._meets_gates(best) or self._meets_gates(trial))
        )

    def _is_worthwhile(self, trial: Trial, start: Trial) -> bool:
        return (
            self._is_enough(trial, start)
            or _WORTHWHILE * trial.score.evaluation.loss < start.score.evaluation.loss
            or self._meets_gates(trial) > self._meets_gates(start)
        )

    def _meets_gates(self, trial: Trial) -> bool:
        return not self._goal.gates or self._passes(trial.candidate)

    def _noted(self, trial: Trial) -> Trial:
        self._tried.append((trial.step, trial.score))
        return trial


def _limit_of_heat(leader: Trial) -> float:
    """The worst standing with which a method goes on from the samples that `leader` ran on."""
    is_early = leader.score.evaluation.samples < _HEATS[-1]
    return _standing(leader) * (_EARLY_MARGIN if is_early else 1)


def _overtakes(trial: Trial, leader: Trial) -> bool:
    """A narrow lead over the safe method must not be luck."""
    if _CLEAR_LEAD * _standing(trial) < _standing(leader):
        return True
    return _standing(trial) < _standing(leader) and (leader.step != SAFE_METHOD or trial.beats(leader))


def _standing(trial: Trial) -> float:
    """The loss is what matters, but a few samples near a decision rule it. Plain noise is steady, so both count."""
    sqnr_db = trial.score.evaluation.sqnr_db
    noise = 1 if math.isnan(sqnr_db) else 10 ** (-sqnr_db / 10)
    standing = math.sqrt(trial.loss * noise)
    return math.inf if math.isnan(standing) else standing
