"""The shape of the search's steps: each takes a candidate, and proposes a better one for a target."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from calib.graph.model import Model
from calib.graph.patterns.layers import Edge
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import Spec
from calib.quantize.plan.speed import Costs
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.scorer import Score, Scorer
from calib.quantize.steps.probe import Part, Prober, survey
from calib.runtime.batches import Batches
from calib.runtime.device import Device
from calib.runtime.resources import return_freed_memory
from calib.stats.histogram import Histogram

# One sample near a decision boundary can move the total loss by this factor.
_SETBACK = 3
# For fewer weights than this, looking for garbage is not worth its time.
_LARGE_BYTES = 2**23


@dataclass(frozen=True, eq=False)
class Candidate:
    """A float model and the plan that quantizes it. Until it `is_fitted`, the model computes what the user's does."""

    model: Model
    plan: Plan
    # For a cache, the table from which the plan follows.
    scales: Mapping[str, float] = field(default_factory=dict)
    is_fitted: bool = False


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate that a step proposed, starting from `previous`, and how it did."""

    step: str
    candidate: Candidate
    score: Score
    previous: "Trial | None" = None

    @property
    def lineage(self) -> list["Trial"]:
        return [*(self.previous.lineage if self.previous else ()), self]

    @property
    def loss(self) -> float:
        return float(self.score.losses.sum())

    def beats(self, rival: "Trial", standard_errors: float = 1) -> bool:
        """Whether its loss is lower on the typical sample, by more than luck."""
        tiny = np.finfo(float).tiny
        with np.errstate(invalid="ignore"):
            gains = np.log(rival.score.losses + tiny) - np.log(self.score.losses + tiny)
        gains = np.nan_to_num(gains).clip(-3, 3)
        if gains.mean() > standard_errors * gains.std() / np.sqrt(len(gains)):
            return self.loss < _SETBACK * rival.loss
        return _SETBACK * self.loss < rival.loss

    def holds_up_against(self, rival: "Trial") -> bool:
        """Whether these samples fail to show that it is worse. One time in six, chance gives one standard error."""
        return not rival.beats(self, standard_errors=2) and self.loss <= _SETBACK * rival.loss


def helps(new: Trial, old: Trial, _: "Context") -> bool:
    return new.beats(old)


def does_no_harm(new: Trial, old: Trial, _: "Context") -> bool:
    """For a step that has checked itself on far more values than the outputs of a few samples hold."""
    return new.holds_up_against(old) or new.score.evaluation.loss < old.score.evaluation.loss / 1.25


def always(*_: object) -> bool:
    return True


@dataclass(frozen=True)
class Step:
    """With nothing to offer, `propose` returns the candidate that it was given."""

    name: str
    propose: Callable[[Candidate, "Context"], Candidate]
    is_kept: Callable[[Trial, Trial, "Context"], bool] = helps
    # It is skipped with fewer samples to fit on, to which it would fit too well.
    fewest_samples: int = 0
    # A repair runs only while the result falls short of the goal.
    is_repair: bool = False


class Target(Protocol):
    """What the search makes: a cache or a Q/DQ model. Layers are left in float between its two lists of steps."""

    @property
    def model(self) -> Model: ...

    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def last_steps(self) -> Sequence[Step]: ...

    def start(self, scales: Mapping[str, float]) -> Candidate:
        """The candidate that a method's table gives."""

    def movable(self, candidate: Candidate) -> Mapping[Edge, Spec]:
        """The activations whose ranges the search may choose."""

    def with_specs(self, candidate: Candidate, specs: Mapping[Edge, Spec]) -> Candidate: ...

    def parts(self, candidate: Candidate) -> Sequence[Part]:
        """All that is quantized, in graph order, in the smallest parts that can be given up."""

    def without(self, candidate: Candidate, parts: Collection[Part]) -> Candidate: ...

    def expected(self, candidate: Candidate) -> Plan:
        """The plan to probe: with the noise that will be left after the last steps."""


@dataclass
class Context:
    """All that a step works with. Each set of samples begins with the extreme ones."""

    device: Device
    target: Target
    scorer: Scorer
    costs: Costs
    # Of the target's own tensors over all the data. Empty if those counted a text model's padding.
    histograms: Mapping[str, Histogram]
    # The first of the scorer's samples, on which candidates are compared.
    choosing: Batches
    probed: Batches
    # To fit on: other samples than `choosing`, and then those too.
    data: Batches
    all_data: Batches
    _prober: tuple[Model, Prober] | None = None

    def score(self, candidate: Candidate, samples: int | None = None) -> Score:
        """On the first `samples` to choose on, or on all."""
        (score,) = self.scores(candidate, [samples or self.choosing.samples])
        return score

    def scores(self, candidate: Candidate, samples: Sequence[int]) -> Generator[Score, None, None]:
        """On more and more of the samples to choose on. Numbers that come to the same batches give one score."""
        if self._prober is None or self._prober[0] is not candidate.model:
            self.tidy()
        counts = [len(self.choosing.first(each)) for each in samples]
        return self.scorer.scores(simulated(candidate.model, candidate.plan), counts)

    def prober(self, model: Model) -> Prober:
        """The last one is kept, with all that it has measured, until the search moves on to another model."""
        if self._prober is None or self._prober[0] is not model:
            self.tidy()
            self._prober = model, Prober(self.device, model, self.scorer.panel, self.probed)
        return self._prober[1]

    def survey(self, candidate: Candidate) -> dict[Part, float]:
        """The loss that each part of a candidate causes alone, the largest first."""
        plan, prober = self.target.expected(candidate), self.prober(candidate.model)
        return survey(self.target.parts(candidate), lambda edges: prober.loss(plan.only(edges)))

    def tidy(self) -> None:
        """Free the prober, and the weights of candidates that lost."""
        self._prober = None
        if self.target.model.weight_bytes > _LARGE_BYTES:
            return_freed_memory()
