"""A classifier's figures: how often INT8 agrees with FP32, and with the labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from calib.data.sample import Sample
from calib.errors import CalibError, warn
from calib.graph.inputs import Feeds
from calib.judge.comparison import Change, Comparison, shapes_of
from calib.judge.intervals import drop_interval, share
from calib.text import some


def looks_like_logits(outputs: Feeds) -> bool:
    """Whether one sample's outputs are a single row of two or more scores."""
    if len(outputs) != 1:
        return False
    (array,) = outputs.values()
    return array.dtype.kind == "f" and array.ndim > 1 and 1 < array.size == max(array.shape[1:])


class Classification:
    def __init__(self, class_names: Mapping[int, str]) -> None:
        self._names = class_names
        self._counts: Counter[str] = Counter()
        self._by_class: dict[int, Counter[str]] = defaultdict(Counter)

    def add(self, pair: Comparison) -> Change:
        sample, fp32, int8 = pair.sample, pair.fp32, pair.int8
        names = [name for name, array in fp32.items() if looks_like_logits({name: array})]
        if not names:
            raise CalibError(
                f"The task classify needs an output of [batch, classes], but the model gives {shapes_of(fp32)}. "
                "Choose another task."
            )
        if len(names) > 1:
            raise CalibError(
                f"The task classify needs one output of [batch, classes], but the model has {some(names)}. "
                "Score the right one with --metric."
            )
        reference, quantized = fp32[names[0]].ravel(), int8[names[0]].ravel()
        old, new = int(reference.argmax()), int(quantized.argmax())
        self._counts.update(samples=1, agreed=int(old == new))
        if (label := self._class_of(sample, len(reference))) is not None:
            before, after = _rank(reference, label), _rank(quantized, label)
            self._counts.update(
                labelled=1,
                top1_fp32=int(before < 1),
                top1_int8=int(after < 1),
                top5_fp32=int(before < 5),
                top5_int8=int(after < 5),
                lost=int(before < 1 <= after),
                won=int(after < 1 <= before),
            )
        # Without labels, FP32's answers stand in for them.
        right = old if label is None else label
        self._by_class[right].update(count=1, fp32=int(old == right), int8=int(new == right))
        text = f"FP32 says {self._name(old)}, INT8 says {self._name(new)}"
        # The further FP32 was from INT8's answer, the worse the change.
        margin = float(reference[old]) - float(reference[new])
        return Change(margin, sample, text if label is None else f"{text}; the label is {self._name(label)}")

    def figures(self) -> dict[str, Any]:
        counts = self._counts
        figures = share("agreement", counts["agreed"], counts["samples"])
        if labelled := counts["labelled"]:
            for key in ("top1_fp32", "top1_int8", "top5_fp32", "top5_int8"):
                figures |= share(key, counts[key], labelled)
            figures["drop"] = (counts["lost"] - counts["won"]) / labelled
            figures["drop_interval"] = drop_interval(counts["lost"], counts["won"], labelled)
        return figures

    def details(self) -> dict[str, Any]:
        return {
            "per_class": [
                {"class": number, "name": self._names.get(number), "count": counts["count"]}
                | {side: counts[side] / counts["count"] for side in ("fp32", "int8")}
                for number, counts in sorted(self._by_class.items())
            ]
        }

    def _name(self, number: int) -> str:
        return self._names.get(number, f"class {number}")

    def _class_of(self, sample: Sample, classes: int) -> int | None:
        label: Any = sample.label
        if label is None:
            return None
        if not (isinstance(label, Integral) or (isinstance(label, float) and label.is_integer())):
            self._counts.update(unusable=1)
            if self._counts["unusable"] == 1:
                warn(f"{sample.name}: its label '{label}' is not a class index. Number the classes from 0.")
            return None
        if not 0 <= int(label) < classes:
            raise CalibError(
                f"{sample.name} has the label {label}, but the model's classes run from 0 to {classes - 1}. "
                "Check that the labels count from 0."
            )
        return int(label)


def _rank(scores: np.ndarray, label: int) -> int:
    """How many classes come before `label`. Ties go to the lower index, as in argmax."""
    return int(np.flatnonzero(np.argsort(-scores, kind="stable") == label)[0])
