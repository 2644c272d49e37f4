"""Gathers one quantized model's figures, sample by sample."""

from dataclasses import replace
from typing import Any

import numpy as np

from calib.data.batching import Batch
from calib.errors import CalibError, warn
from calib.graph.inputs import Feeds
from calib.judge.classify import Classification, looks_like_logits
from calib.judge.comparison import Change, Comparison, comparisons, floats_of
from calib.judge.detect import Detection
from calib.judge.embed import Embedding, unpadded
from calib.judge.rules import Case, Metric, Rules, settled
from calib.runtime.memory import bytes_in
from calib.usercode import FAILURES, describe_failure

# The task is detected from this many samples with non-zero outputs, or from as many as fit in these bytes.
_EXAMPLES, _EXAMPLE_BYTES = 8, 2**27


class Scorecard:
    """Add every batch, then ask for the figures."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._samples = 0
        self._waiting: list[Comparison] = []
        self._task: Classification | Detection | Embedding | None = None
        self._metrics = np.zeros(2)

    def add(self, batch: Batch, fp32: Feeds, int8: Feeds) -> None:
        self._waiting += comparisons(batch, fp32, int8)
        if self.rules.is_settled or self._has_examples():
            self._score_waiting()

    def figures(self) -> dict[str, Any]:
        """The figures needed to rank models."""
        self._score_waiting()
        figures = {
            "task": self.rules.task,
            "samples": self._samples,
            "agreement": None,
            **(self._task.figures() if self._task else {}),
        }
        if self.rules.metric:
            reference, quantized = (self._metrics / self._samples).tolist()
            figures |= {"metric_fp32": reference, "metric_int8": quantized, "drop": reference - quantized}
        return figures

    def _has_examples(self) -> bool:
        non_zero = sum(any(array.any() for array in pair.fp32.values()) for pair in self._waiting)
        held = sum(bytes_in(pair.feeds) + 2 * bytes_in(pair.fp32) for pair in self._waiting)
        return non_zero >= _EXAMPLES or held >= _EXAMPLE_BYTES

    def _score_waiting(self) -> None:
        pairs, self._waiting = self._waiting, []
        for pair in pairs:
            self._check(pair)
        if pairs and not self._samples:
            self._begin(pairs)
        for pair in pairs:
            self._samples += 1
            if metric := self.rules.metric:
                case = Case(pair.sample.index, pair.sample.name, pair.sample.label, pair.fp32)
                self._metrics += [_measure(metric, outputs, case) for outputs in (pair.fp32, pair.int8)]
            self._score(unpadded(pair) if self.rules.task == "embed" else pair)

    def _begin(self, pairs: list[Comparison]) -> None:
        self.rules = rules = settled(self.rules, pairs)
        if rules.layout:
            self._task = Detection(rules)
        elif rules.task == "classify":
            self._task = Classification(rules.class_names)
        elif rules.task != "none":
            self._task = Embedding(rules.poolers)
        if pairs[0].sample.label is not None and rules.task != "classify" and not rules.metric:
            warn(
                "The labels are not used, as the outputs are not one row of class scores. Pass --task or --metric."
            )

    def _check(self, pair: Comparison) -> None:
        for name, array in floats_of(pair.fp32).items():
            nans = np.isnan(array)
            are_logits = self.rules.task in ("auto", "classify") and looks_like_logits({name: array})
            if nans.any() and (nans.all() or are_logits):
                raise CalibError(
                    f"{pair.sample.name}: the float model gives NaN in '{name}'. Check the preprocessing."
                )

    def _score(self, pair: Comparison) -> Change | None:
        if self.rules.is_guess and self.rules.task == "classify" and not looks_like_logits(pair.fp32):
            # The first samples gave one row by chance.
            self.rules, self._task = replace(self.rules, task="none"), None
        if self._task:
            return self._task.add(pair)
        for name, array in floats_of(pair.fp32).items():
            if array.shape != pair.int8[name].shape:
                warn(
                    f"'{name}' has another length in INT8 for some samples. Their rows cannot be paired, so "
                    "both outputs count wholly as noise. For a detector pass --decode, and otherwise --metric."
                )
        return None


def _measure(metric: Metric, outputs: Feeds, case: Case) -> float:
    try:
        return float(metric(outputs, case))
    except FAILURES as error:
        raise CalibError(
            f"{case.name}: the metric failed: {describe_failure(error)}. "
            "It is called as metric(outputs, sample), and must return one number."
        ) from error
