"""The user's own score for each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from calib.errors import CalibError
from calib.judge.judge import Accuracy, Change, Check, Figure, Hearing, Judge, Judgement, Limits
from calib.judge.noise import ratio_of
from calib.judge.pair import Pair
from calib.judge.rules import Case, Metric
from calib.usercode import FAILURES, describe_failure

# As a share of the float model's score, since the metric's unit is not known.
_LOSS = Limits(0.01, 0.03)


def metric(hearing: Hearing) -> Iterator[Judge]:
    if hearing.rules.metric:
        yield UserMetric(hearing.rules.metric, hearing.outputs)


@dataclass
class UserMetric(Judge):
    """It reads every output, and takes none from the other judges."""

    function: Metric
    reads: Sequence[str]
    outputs: tuple[str, ...] = ()
    kind = "your metric"
    _scores: list[tuple[float, float]] = field(init=False, default_factory=list)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        return []

    def add(self, pair: Pair) -> float:
        fp32, quantized = ({name: side[name] for name in self.reads} for side in (pair.fp32, pair.quantized))
        case = Case(pair.sample.index, pair.sample.name, pair.sample.label, fp32)
        try:
            before, after = float(self.function(fp32, case)), float(self.function(quantized, case))
        except FAILURES as error:
            raise CalibError(
                f"{case.name}: the metric failed: {describe_failure(error)}. "
                "It is called as metric(outputs, sample), and must return one number."
            ) from error
        self._scores.append((before, after))
        return before - after

    def change(self, pair: Pair) -> Change:
        return Change(pair.sample, "Your metric goes from {:.4g} to {:.4g}".format(*self._scores[-1]))

    def judgement(self, detailed: bool) -> Judgement:
        fp32, quantized = np.mean(self._scores, axis=0).tolist()
        drop, evidence = fp32 - quantized, f"Your metric goes from {fp32:.4g} to {quantized:.4g}."
        check = Check(0.0 if drop <= 0 else ratio_of(drop, abs(fp32)), _LOSS, evidence)
        return Judgement(
            [], [Figure.paired("metric", "Metric", fp32, quantized, "number")], Accuracy(drop, check)
        )
