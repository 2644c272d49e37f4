"""Accuracy gates for CI. A gate with nothing to measure is an error, never a pass."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

from calib.errors import CalibError

Figures = Mapping[str, Any]

_ROUNDING = 1e-12


@dataclass(frozen=True, kw_only=True)
class Gates:
    max_drop: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    min_sqnr: float | None = None

    def __post_init__(self) -> None:
        for flag, limit in (("--min-agreement", self.min_agreement), ("--min-cosine", self.min_cosine)):
            if limit is not None and not 0 <= limit <= 1:
                raise CalibError(f"{flag} is {limit:g}. Give a fraction, such as 0.98.")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise CalibError(f"--min-sqnr is {self.min_sqnr:g}. Give a number of decibels, such as 20.")

    def __bool__(self) -> bool:
        return any(limit is not None for limit in astuple(self))

    def missed(self, figures: Figures) -> list[str]:
        """A sentence for each gate that one model's figures miss."""
        if self:
            self._check_measurable(figures)
        return [f"{figures['name']}: {line}" for line in self._missed(figures)]

    def _missed(self, figures: Figures) -> Iterator[str]:
        # Each comparison is negated, so that NaN fails.
        if self.max_drop is not None and not figures["drop"] <= self.max_drop + _ROUNDING:
            yield f"the drop is {figures['drop']:.4g}, above --max-drop {self.max_drop:g}."
        cosine = figures.get("cosine", min((each["cosine"] for each in figures["outputs"]), default=math.nan))
        for flag, least, words, value in (
            ("--min-agreement", self.min_agreement, "agreement is {:.4g}", figures["agreement"]),
            ("--min-cosine", self.min_cosine, "cosine is {:.6g}", cosine),
            ("--min-sqnr", self.min_sqnr, "SQNR is {:.4g} dB", figures["sqnr_db"]),
        ):
            if least is not None and not value >= least:
                yield f"the {words.format(value)}, below {flag} {least:g}."

    def _check_measurable(self, figures: Figures) -> None:
        if is_all_float(figures):
            raise CalibError(
                f"{figures['name']} puts no layer in INT8, so a gate has nothing to measure. Check it with calib lint."
            )
        if figures.get("detections_fp32") == 0 and "drop" not in figures:
            raise CalibError(
                f"The float model finds nothing in outputs read as {figures['layout']}, so a gate has nothing to "
                "measure. Check the preprocessing and --confidence, or read them with --decode FILE.py:FUNCTION."
            )
        if is_blank(figures):
            raise CalibError(
                "The float model's outputs are zero or empty on every sample, so a gate has nothing to measure. "
                "Check the data and the preprocessing."
            )
        if figures.get("top1_fp32") == 0 and "metric_fp32" not in figures:
            raise CalibError(
                "The float model gets no label right, so a gate has nothing to measure. "
                "Check the preprocessing, and that the labels count from 0."
            )
        if self.min_agreement is not None and figures["agreement"] is None:
            raise CalibError(
                "--min-agreement has nothing to measure: FP32 gave no classes, detections or neighbours. "
                "Check --task, or use --min-sqnr."
            )
        if self.max_drop is not None and figures.get("drop") is None:
            raise CalibError(
                "--max-drop has no accuracy to measure. Pass --labels or --metric, or use --min-agreement."
            )


def drop_of(figures: Figures) -> float | None:
    """The loss of accuracy. With no labels or metric, the float model's answers stand in for them."""
    kept = figures.get("map_agreement", figures["agreement"])
    return figures.get("drop", None if kept is None else 1 - kept)


def is_blank(figures: Figures) -> bool:
    """Whether the float outputs hold no signal, and no metric of the user's scores them instead."""
    return math.isnan(figures["sqnr_db"]) and "metric_fp32" not in figures


def layer_counts(figures: Figures) -> dict[str, int]:
    """How many layers run in each precision. An engine's figures have none."""
    keys = (key for key in figures if key.startswith("layers_") and key != "layers_float")
    return {key.removeprefix("layers_"): figures[key] or 0 for key in keys}


def quantized_layers(figures: Figures) -> int:
    return sum(count for name, count in layer_counts(figures).items() if name not in ("fp16", "fp32"))


def is_all_float(figures: Figures) -> bool:
    return bool(figures["layers_float"]) and not quantized_layers(figures)
