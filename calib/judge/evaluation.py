"""All the judges' results for one quantized model, and the verdict on it. The worst decides."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from calib.judge.judge import FAIR, GOOD, POOR, Check, Judgement
from calib.text import counted

_HEADLINES = {
    GOOD: "is close to the float model",
    FAIR: "loses some accuracy",
    POOR: "loses too much to ship",
}
_FEW_SAMPLES = 32
# A decoder has dozens of outputs. All are graded, and the JSON has all.
_JUDGES_SHOWN = 4


@dataclass(frozen=True)
class Verdict:
    """`is_sure` is false where the samples are too few to decide."""

    grade: str
    headline: str
    evidence: str
    remedy: str = ""
    is_sure: bool = True

    def __str__(self) -> str:
        return " ".join(filter(None, (self.headline, self.evidence, self.remedy)))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"command": None}


@dataclass(frozen=True)
class OutputNoise:
    """An output compared as it is, whatever its kind. `minkowski` is the mean distance per sample."""

    name: str
    sqnr_db: float
    cosine: float
    minkowski: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`blank` says why the float model gave nothing to compare, and `unfit_labels` why the labels were set aside."""

    judgements: Sequence[Judgement]
    task: str
    samples: int
    outputs: Sequence[OutputNoise] = ()
    blank: str | None = None
    unfit_labels: str | None = None
    notes: Sequence[str] = ()
    integer_outputs: Sequence[str] = ()

    @property
    def grade(self) -> str:
        return POOR if self.blank else self._worst.grade

    @property
    def checks(self) -> list[Check]:
        """Those that need no labels."""
        return [check for each in self.judgements for check in each.checks]

    @property
    def loss(self) -> float:
        """The worst figure that needs no labels, over its limit. Up to 1 is good."""
        return max(check.loss for check in self.checks)

    @property
    def sqnr_db(self) -> float:
        """The lowest of any judge. NaN if no output holds floats."""
        found = self._values("sqnr_db")
        return min(found) if found else math.nan

    @property
    def agreement(self) -> float | None:
        """The lowest share that is kept: of answers, detections, neighbours or exact values."""
        return min(self._values("agreement"), default=None)

    @property
    def drop(self) -> float | None:
        """What is lost of the metric if there is one, and otherwise the most by any labels. None without either."""
        drops = {each.outputs: each.accuracy.drop for each in self.judgements if each.accuracy}
        return drops.get((), max(drops.values(), default=None))

    @property
    def drop_against_float(self) -> float | None:
        """The drop with the float model's answers for labels."""
        kept = min(self._values("map_agreement"), default=self.agreement)
        return None if kept is None else 1 - kept

    @property
    def gated_drop(self) -> float | None:
        """What `max_drop` limits: the drop by the labels or the metric, or else that against the float model."""
        return self.drop_against_float if self.drop is None else self.drop

    @property
    def cosine(self) -> float:
        """The embeddings' mean cosine. Without embeddings it is the lowest output's, in a detailed evaluation."""
        # The cosine of class indices depends on how the classes happen to be numbered.
        floats = [each for each in self.outputs if each.name not in self.integer_outputs] or self.outputs
        return min(self._values("cosine") or [each.cosine for each in floats], default=math.nan)

    @property
    def shown(self) -> list[Judgement]:
        """The judgements that deserve a reader's eye: the main one, and the worst of the rest."""
        rest = [
            each
            for each in self.judgements
            if each is not self._main and (each.is_quoted or each.grade != GOOD)
        ]
        rest.sort(key=lambda each: each.worst.severity, reverse=True)
        return [self._main, *rest[: _JUDGES_SHOWN - 1]]

    def verdict(self, name: str, *, misses_a_gate: bool = False) -> Verdict:
        if self.blank:
            return Verdict(
                POOR, f"{name} cannot be evaluated.", self.blank, "Check the data and the preprocessing."
            )
        worst, samples = self._worst, counted(self.samples, "sample")
        # What the labels show comes first, and a good model is described by its main figure.
        labelled = [each.accuracy.check for each in self.judgements if each.accuracy]
        checks = [*labelled, *(self._main.checks[:1] if worst.grade == GOOD else [worst])]
        evidence = " ".join(dict.fromkeys(check.evidence for check in checks))
        if worst.grade == FAIR and not worst.is_sure:
            evidence += f" So few samples ({self.samples:,}) cannot decide whether that is chance."
            # More samples would settle the grade, but a missed gate calls for a better model.
            remedy = "" if misses_a_gate else "Evaluate it on more samples."
            return Verdict(FAIR, f"{name} may lose some accuracy.", evidence, remedy, False)
        if worst.grade == GOOD and self.samples < _FEW_SAMPLES:
            evidence += f" That rests on only {samples}."
        if worst.grade == GOOD and misses_a_gate:
            return Verdict(FAIR, f"{name} {_HEADLINES[GOOD]}, but misses a gate.", evidence)
        return Verdict(worst.grade, f"{name} {_HEADLINES[worst.grade]}.", evidence)

    def to_dict(self) -> dict[str, Any]:
        """The main judge's figures are at the top, and `judges` has those of each."""
        figures: dict[str, Any] = {}
        for each in (*(each for each in self.judgements if each.is_quoted or each.accuracy), self._main):
            figures |= each.to_dict()
        overall = {"sqnr_db": self.sqnr_db, "agreement": self.agreement, "drop": self.drop}
        for key, value in overall.items():
            if figures.get(key) != value:
                figures.pop(f"{key}_interval", None)
        if self.drop is None:
            del overall["drop"]
        judges = [
            {
                "kind": each.kind,
                "outputs": list(each.outputs),
                "grade": each.grade,
                "evidence": each.worst.evidence,
            }
            | {key: value for key, value in each.to_dict().items() if not key.startswith("per_")}
            for each in self.judgements
        ]
        return {
            "task": self.task,
            "samples": self.samples,
            **figures,
            **overall,
            "loss": self.loss,
            "judges": judges,
            "outputs": [asdict(each) for each in self.outputs],
        }

    @property
    def _worst(self) -> Check:
        return max((each.worst for each in self.judgements), key=lambda check: check.severity)

    @property
    def _main(self) -> Judgement:
        """Kinds are seated from the most particular to the least."""
        return next(each for each in self.judgements if each.outputs and each.is_quoted)

    def _values(self, key: str) -> list[float]:
        quoted = (each for each in self.judgements if each.is_quoted)
        return [value for each in quoted if (value := each.value(key)) is not None]
