"""Accuracy gates for CI. A gate that cannot be missed, or has nothing to measure, is an error and never a pass."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from calib.errors import CalibError, option

if TYPE_CHECKING:
    from calib.judge.evaluation import Evaluation

_ROUNDING = 1e-12
# A gate as loose as this allows a ruined model.
_LOOSE = {"min_cosine": 0.7, "min_sqnr": 3}


@dataclass(frozen=True, kw_only=True)
class Gates:
    """Without labels or a metric, `max_drop` limits the share of the float model's answers that change."""

    max_drop: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    min_sqnr: float | None = None

    def __post_init__(self) -> None:
        for name, limit in (("min_agreement", self.min_agreement), ("min_cosine", self.min_cosine)):
            if limit is not None and not 0 < limit <= 1:
                raise CalibError(f"{option(name)} is {limit:g}. Give a fraction above 0, such as 0.98.")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise CalibError(
                f"{option('min_sqnr')} is {self.min_sqnr:g}. Give a number of decibels, such as 20."
            )
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise CalibError(
                f"{option('max_drop')} is {self.max_drop:g}. Give a fraction, such as 0.01 for one point."
            )

    def __bool__(self) -> bool:
        return any(limit is not None for limit in astuple(self))

    def sentences(self) -> list[str]:
        """The gates, for a reader."""
        wordings = ("a drop of at most {:g}", "an agreement of at least {:g}", "a cosine of at least {:g}")
        limits = zip((*wordings, "an SQNR of at least {:g} dB"), astuple(self), strict=True)
        return [words.format(limit) for words, limit in limits if limit is not None]

    def check_limits(self, *, has_metric: bool) -> None:
        """Only a metric has units in which a drop of 1 is not everything."""
        if self.max_drop is not None and self.max_drop >= 1 and not has_metric:
            raise CalibError(
                f"{option('max_drop')} is {self.max_drop:g}, which allows any loss. "
                "Give a fraction, such as 0.01 for one point."
            )

    def check(self, evaluation: "Evaluation", *, needs_labels: bool = False) -> None:
        """Refuse a gate that has nothing to measure. The float model's evaluation against itself will do."""
        self.check_limits(has_metric=_has_metric(evaluation))
        if self and evaluation.blank:
            raise CalibError(
                f"A gate has nothing to measure. {evaluation.blank} Check the data and the preprocessing."
            )
        if self.min_agreement is not None and evaluation.agreement is None:
            raise CalibError(
                f"{option('min_agreement')} has nothing to measure: the float model gives no classes, detections or "
                f"neighbours. Set {option('task')}, or use {option('min_sqnr')}. "
                f"A detector of another layout needs {option('decode')}."
            )
        if self.min_sqnr is not None and math.isnan(evaluation.sqnr_db):
            raise CalibError(
                f"{option('min_sqnr')} has nothing to measure: no output holds floats. Use {option('min_agreement')}."
            )
        if self.max_drop is None or evaluation.drop is not None:
            return
        if evaluation.unfit_labels:
            raise CalibError(
                f"{option('max_drop')} cannot be measured with these labels. {evaluation.unfit_labels}"
            )
        if needs_labels or evaluation.drop_against_float is None:
            other = option("min_sqnr" if evaluation.agreement is None else "min_agreement")
            raise CalibError(
                f"{option('max_drop')} has no accuracy to measure. "
                f"Give {option('labels')} or {option('metric')}, or use {other}."
            )

    def missed(self, evaluation: "Evaluation") -> list[str]:
        """A sentence for each gate that is missed."""
        self.check(evaluation)
        return list(self._missed(evaluation))

    def _missed(self, evaluation: "Evaluation") -> Iterator[str]:
        # Each comparison is negated, so that NaN fails.
        if self.max_drop is not None:
            drop = evaluation.gated_drop
            if drop is None or not drop <= self.max_drop + _ROUNDING:
                yield f"the drop is {drop:.4g}, above {option('max_drop')} {self.max_drop:g}."
            else:
                # A metric has units of its own.
                yield from _unseen(evaluation, "max_drop", 0.5 if _has_metric(evaluation) else self.max_drop)
        for name, least, words, value in (
            ("min_agreement", self.min_agreement, "agreement is {:.4g}", evaluation.agreement),
            ("min_cosine", self.min_cosine, "cosine is {:.6g}", evaluation.cosine),
            ("min_sqnr", self.min_sqnr, "SQNR is {:.4g} dB", evaluation.sqnr_db),
        ):
            if least is None or value is None:
                continue
            if not value >= least:
                yield f"the {words.format(value)}, below {option(name)} {least:g}."
            elif name == "min_agreement":
                yield from _unseen(evaluation, name, 1 - least)
            elif least > _LOOSE[name]:
                yield from _unseen(evaluation, name, 0.5)


def _unseen(evaluation: "Evaluation", gate: str, allowed: float) -> Iterator[str]:
    """A gate's figure can hold while the model is broken: mAP sees neither the scores' level nor the masks."""
    poor = [check for check in evaluation.checks if check.grade == "poor" and not check.harm < allowed]
    if poor and allowed <= 0.5:
        worst = max(poor, key=lambda check: check.loss)
        yield f"{option(gate)} is met only by a figure that does not see the harm. {worst.evidence}"


def _has_metric(evaluation: "Evaluation") -> bool:
    return any(not each.outputs for each in evaluation.judgements)
