"""How a quantized model is scored."""
# ruff: noqa: RUF009 (the calls make dataclass fields)

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.cli.options.groups import flags_of
from calib.judge.gates import Gates
from calib.usercode import files_behind, load_function

_flag = flags_of("Scoring")


@dataclass(frozen=True)
class ScoringOptions:
    labels: Path | None = _flag("The ground truth: a file of classes, a folder of YOLO labels or masks, or COCO JSON.")
    task: str = _flag("How to read the outputs: auto, classify, detect, ssd, yolo, embed or none.", "auto")
    confidence: float = _flag("The lowest score at which a detection counts.", 0.25)
    metric: str | None = _flag("A file.py:function to run, which scores each sample.")
    decode: str | None = _flag("A file.py:function to run, which turns the outputs into boxes and scores.")
    max_drop: float | None = _flag("The largest loss of accuracy to accept. 0.01 is one percentage point.")

    @property
    def files(self) -> list[str]:
        return files_behind(self.labels, self.metric, self.decode)

    def arguments(self) -> dict[str, Any]:
        Gates(max_drop=self.max_drop).check_limits(has_metric=bool(self.metric))
        metric = load_function(self.metric) if self.metric else None
        return {
            "labels": self.labels,
            "task": self.task.lower(),
            "confidence": self.confidence,
            "metric": metric,
            "decode": load_function(self.decode) if self.decode else None,
        }


@dataclass(frozen=True)
class GateOptions:
    min_agreement: float | None = _flag(
        "The lowest share of the float model's answers to keep, such as 0.98."
    )
    min_cosine: float | None = _flag("The lowest cosine similarity with the float outputs, such as 0.99.")
    min_sqnr: float | None = _flag("The lowest signal-to-quantization-noise ratio of the outputs, in dB.")

    def gates(self, max_drop: float | None = None) -> Gates:
        return Gates(max_drop=max_drop, **vars(self))
