"""The search of `tune`: each algorithm proposes a candidate, and the held-out samples decide whether it stays."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from calib.errors import notify
from calib.progress import begin_stage
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import Prepared
from calib.quantize.steps.algorithm import Algorithm, Candidate, Context
from calib.quantize.steps.bias_correction import ENOUGH_FOR_GPTQ, bias_correction
from calib.quantize.steps.equalization import equalization
from calib.quantize.steps.gptq import as_if_fitted, gptq
from calib.quantize.steps.mixed_precision import float_attention, float_layers, most_sensitive
from calib.quantize.steps.probe import Prober
from calib.quantize.steps.range_search import range_search
from calib.quantize.steps.smoothquant import smoothquant
from calib.quantize.steps.validation import FEW_BATCHES, Score

# By the names of their steps, in order. Layers are left in float between the two groups.
ON_ACTIVATIONS: Mapping[str, Algorithm] = {
    "equalization": equalization,
    "smoothing": smoothquant,
    "ranges": range_search,
}
ON_WEIGHTS: Mapping[str, Algorithm] = {
    "float attention": float_attention,
    "weights": gptq,
    "biases": bias_correction,
}
FLOAT_LAYERS = "float layers"
# These propose only what they have already seen win on the held-out samples.
_SELF_VALIDATED = {"equalization"}
# It is seldom far from the best method, so another has to prove itself against it.
_SAFE_METHOD = "mse"
_ENOUGH_HELD_OUT = 16
# Equalization amplifies channels under a Clip, whose bound a rare value may then meet.
_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Step:
    """`previous` is the step whose candidate this one started from."""

    name: str
    candidate: Candidate
    score: Score
    previous: "Step | None" = None

    @property
    def lineage(self) -> list["Step"]:
        return [*(self.previous.lineage if self.previous else ()), self]

    def last_to_meet(self, max_drop: float) -> "Step | None":
        return next((step for step in reversed(self.lineage) if step.score.meets(max_drop)), None)


class Search:
    """`trials` has the name and the score of every step that was tried. The models of those that lost are freed."""

    def __init__(self, prepared: Prepared, context: Context, max_drop: float | None) -> None:
        self._prepared, self._context, self._max_drop = prepared, context, max_drop
        self._best_to_meet: Step | None = None
        self.trials: list[tuple[str, Score]] = []

    def best_plain(self, plans: Mapping[str, Plan]) -> Step:
        steps = {
            method: self._scored(method, Candidate(self._prepared.model, plan), None)
            for method, plan in plans.items()
        }
        best = min(steps.values(), key=lambda step: step.score.losses.sum())
        safe = steps.get(_SAFE_METHOD, best)
        return best if best.score.beats(safe.score) and self._is_confirmed(best, safe) else safe

    def _is_confirmed(self, winner: Step, rival: Step) -> bool:
        """A few held-out samples may lack the rare values that a method clips. The other samples then decide."""
        context = self._context
        if sum(len(batch.samples) for batch in context.validation.batches) >= _ENOUGH_HELD_OUT:
            return True
        prober = Prober(self._prepared.model, context.objective, context.data)
        return prober.loss(winner.candidate.plan) < prober.loss(rival.candidate.plan)

    def improved(self, start: Step, max_float: int | None) -> Step:
        """The most accurate result; but first, with `max_drop`, one that meets it with few layers in float."""
        ranged = self._through(start, ON_ACTIVATIONS)
        if (max_drop := self._max_drop) is None:
            return self._finished(ranged, self._ranking(ranged, max_float or 0))
        before = len(self.trials)
        result = self._finished(ranged, [])
        if meeting := result.last_to_meet(max_drop) or self._best_to_meet:
            return meeting
        ranking = self._ranking(ranged, len(start.candidate.plan.layers) if max_float is None else max_float)
        count = self._fewest(ranged.candidate, ranking, max_drop)
        while count:
            del self.trials[before:]
            result = self._finished(ranged, ranking[:count])
            if meeting := result.last_to_meet(max_drop) or self._best_to_meet:
                return meeting
            count = min(2 * count, len(ranking)) if count < len(ranking) else 0
        return result

    def _ranking(self, ranged: Step, count: int) -> list[str]:
        begin_stage(FLOAT_LAYERS)
        return most_sensitive(ranged.candidate, self._context, count) if count else []

    def _finished(self, ranged: Step, floats: Sequence[str]) -> Step:
        result = self._through(ranged, {FLOAT_LAYERS: partial(float_layers, names=floats), **ON_WEIGHTS})
        plain = result.lineage[0]
        if self._is_well_fitted(result.candidate):
            return result if result.score.holds_up_against(plain.score) else plain
        return plain if plain.score.beats(result.score) else result

    def _is_well_fitted(self, candidate: Candidate) -> bool:
        """Each layer's fit was then checked on thousands of values. A few dozen logits can miss a gain of 3 dB."""
        return candidate.is_fitted and self._context.data.samples >= ENOUGH_FOR_GPTQ

    def _through(self, current: Step, algorithms: Mapping[str, Algorithm]) -> Step:
        for name, algorithm in algorithms.items():
            begin_stage(name)
            self._context.validation.tidy()
            current = self._validated(name, algorithm(current.candidate, self._context), current)
        return current

    def _validated(self, name: str, proposal: Candidate, current: Step) -> Step:
        """The step to go on from: that of `proposal` if it is sound and helps, or else `current`."""
        if proposal is current.candidate:
            return current
        is_rewritten = proposal.model is not current.candidate.model and not proposal.is_fitted
        if is_rewritten and (mismatch := self._prepared.reference.mismatch(proposal.model, _TOLERANCE)):
            notify(f"The step '{name}' is undone, because with it {mismatch}.")
            return current
        step = self._scored(name, proposal, current)
        return step if self._is_kept(step, current, is_rewritten) else current

    def _is_kept(self, step: Step, current: Step, is_rewritten: bool) -> bool:
        new, old = step.candidate, current.candidate
        # Quantizing less can only look worse by chance.
        quantizes_less = new.model is old.model and len(new.plan.specs) < len(old.plan.specs)
        if step.name in _SELF_VALIDATED or quantizes_less or step.score.beats(current.score):
            return True
        if self._is_well_fitted(new):
            return step.score.holds_up_against(current.score)
        if not is_rewritten:
            return False
        # It has moved noise into the weights, where fitting will remove most of it.
        first, second = (
            self._context.validation.score(simulated(each.model, as_if_fitted(each.plan)), FEW_BATCHES)
            for each in (new, old)
        )
        return first.beats(second)

    def _fewest(self, candidate: Candidate, ranking: Sequence[str], max_drop: float) -> int:
        """How many of `ranking` to leave in float, found without a fit for each count."""

        def suffices(count: int) -> bool:
            attention = [layer.name for layer in candidate.plan.layers if layer.block]
            fewer = float_layers(candidate, self._context, [*ranking[:count], *attention])
            return self._context.validation.score(simulated(fewer.model, as_if_fitted(fewer.plan))).meets(
                max_drop
            )

        return min(len(ranking), 1 + bisect_left(range(1, len(ranking)), True, key=suffices))

    def _scored(self, name: str, candidate: Candidate, previous: Step | None) -> Step:
        score = self._context.validation.score(simulated(candidate.model, candidate.plan))
        self.trials.append((name, score))
        step, best = Step(name, candidate, score, previous), self._best_to_meet
        # A step that loses on noise may still be the only one to meet the limit without more float layers.
        meets = self._max_drop is not None and score.meets(self._max_drop)
        if meets and (best is None or score.losses.sum() < best.score.losses.sum()):
            self._best_to_meet = step
        return step
