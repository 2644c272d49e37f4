"""The data behind each tensor's dialog in the run report. It is compact, since there may be ten thousand."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.audit.formatting import decibels, decimal, percent
from calib.audit.range_effects import GOOD_DB, POOR_DB, RangeEffect, fused_tensors
from calib.audit.values import binned
from calib.report.calibration import Calibration
from calib.report.page import for_chart
from calib.stats.histogram import Floats, Histogram
from calib.stats.records import Tensor
from calib.text import printable

_BINS = 100
_FACTS = (
    *("Operator", "Values", "Range", "SQNR", "Values clipped", "Energy lost", "Minimum to maximum"),
    *("Zeros (not drawn)", "NaN or infinite", "Gap between halves", "Takes the scale of"),
)
_TUNE = "If calib eval shows a loss of accuracy, tune the ranges and the weights together."
_WITHOUT_WARNING = {
    "float": "No action is needed. It has no scale in the table, so it stays in float.",
    "fused": "No action is needed. TensorRT fuses its layer with the next activation, and never applies its scale.",
    "good": "No action is needed. Its SQNR is good.",
    "fair": f"Its SQNR is fair, which most models tolerate. {_TUNE}",
    "poor": f"Its SQNR is poor. {_TUNE}",
}


def dialog_data(
    run: Calibration, effects: Mapping[str, RangeEffect], gaps: Mapping[str, float]
) -> dict[str, Any]:
    """A tensor's `remedy` is a key of `remedies`, and its `facts` follow `labels`. Its name is in its row."""
    statistics, advice = run.statistics, run.advice
    tune, fused = run.commands.tune(), fused_tensors(statistics)
    remedies = {key: (text, tune if _TUNE in text else None) for key, text in _WITHOUT_WARNING.items()}
    remedies |= {each.rule: (each.remedy, each.command and printable(each.command)) for each in advice}
    warned = {name: each for each in reversed(advice) for name in each.tensors}
    tensors = []
    for tensor in statistics.tensors:
        name, values, effect = tensor.name, statistics.histograms[tensor.name], effects.get(tensor.name)
        bins, warning = binned(values, _BINS), warned.get(name)
        tensors.append(
            {
                "range": for_chart(effect.range) if effect else None,
                "peak": for_chart(values.peak),
                "facts": _facts(tensor, values, effect, gaps.get(name)),
                "span": [for_chart(bins.edges[0]), for_chart(bins.edges[-1])],
                "log": bins.is_log,
                "bars": _bars(bins.counts),
                "fault": printable(warning.tensors[name].removeprefix(f"'{name}' ")) if warning else "",
                "remedy": warning.rule if warning else _status(effect, name in fused),
            }
        )
    return {"labels": _FACTS, "remedies": remedies, "tensors": tensors}


def _status(effect: RangeEffect | None, is_fused: bool) -> str:
    if effect is None or is_fused:
        return "fused" if effect else "float"
    return "good" if effect.sqnr_db >= GOOD_DB else "fair" if effect.sqnr_db >= POOR_DB else "poor"


def _facts(tensor: Tensor, values: Histogram, effect: RangeEffect | None, gap: float | None) -> list[str]:
    facts = {"Operator": tensor.op, "Values": f"{values.total:,}", "Range": "none, so it stays in float"}
    if effect:
        facts |= {"Range": decimal(effect.range), "SQNR": decibels(effect.sqnr_db)}
        facts |= {"Values clipped": percent(effect.clipped), "Energy lost": percent(effect.lost)}
    if values.total:
        facts["Minimum to maximum"] = f"{decimal(values.minimum)} to {decimal(values.maximum)}"
        facts["Zeros (not drawn)"] = percent(values.zeros / values.total)
    if values.non_finite:
        facts["NaN or infinite"] = f"{values.non_finite:,}"
    if gap is not None:
        facts["Gap between halves"] = percent(gap)
    if tensor.scale_from:
        facts["Takes the scale of"] = tensor.scale_from
    return [printable(facts.get(label, "")) for label in _FACTS]


def _bars(counts: Floats) -> str:
    """Two hex digits for each bin: 00 if it is empty, and otherwise 1 + 6 × log2(count)."""
    levels = np.where(counts > 0, 1 + np.rint(6 * np.log2(np.maximum(counts, 1))), 0)
    return np.minimum(levels, 255).astype(np.uint8).tobytes().hex()
