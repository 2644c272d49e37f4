"""The part of a page that shows each tensor's range and histogram. It is compact, since there may be ten thousand.

It gives figures and no grades, because a tensor's SQNR does not tell what the model loses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.audit.formatting import decibels, decimal, percent
from calib.audit.summary import axis_limits
from calib.audit.values import RangeEffect, binned, range_effect
from calib.findings import Finding
from calib.graph.outline import Tensor
from calib.report.page import for_chart
from calib.stats.histogram import Floats, Histogram
from calib.stats.statistics import Statistics
from calib.table.scale import is_usable, range_of
from calib.table.table import Table
from calib.text import printable

_BINS = 100
_FACTS = (
    *("Operator", "Values", "Range", "SQNR", "Values clipped", "Minimum to maximum"),
    *("Zeros (not drawn)", "NaN or infinite", "Takes the scale of"),
)
_STATES = {
    "": "",
    "float": "It has no line in the table, so it stays in float.",
    "fused": "It lies inside a fused layer, so TensorRT never applies its scale.",
}


@dataclass(frozen=True)
class TensorRow:
    """`place` is its index in graph order, `effect` is None without a scale, and `state` is a key of `_STATES`."""

    tensor: Tensor
    place: int
    values: Histogram
    effect: RangeEffect | None
    state: str


def tensor_rows(statistics: Statistics, table: Table) -> list[TensorRow]:
    """The lowest SQNR comes first, and the tensors whose scales are never applied come last."""
    rows = []
    for place, tensor in enumerate(statistics.tensors):
        values, scale = statistics.histograms[tensor.name], table.get(tensor.name, 0)
        effect = range_effect(values, range_of(scale)) if is_usable(scale) else None
        state = "fused" if tensor.is_fused else "" if effect else "float"
        rows.append(TensorRow(tensor, place, values, effect, state))
    return sorted(rows, key=lambda row: (row.state, row.effect.sqnr_db if row.effect else 0))


def chart_data(rows: Sequence[TensorRow], findings: Sequence[Finding]) -> dict[str, Any]:
    """What tensors.js draws. A tensor's `facts` follow `labels`, and its name is in its row of the page."""
    said = {each.tensor: printable(f"{each.message} {each.remedy}") for each in reversed(findings)}
    tensors = []
    for row in sorted(rows, key=lambda row: row.place):
        bins = binned(row.values, _BINS)
        tensors.append(
            {
                "range": for_chart(row.effect.range) if row.effect else None,
                "peak": for_chart(row.values.peak),
                "facts": _facts(row),
                "span": [for_chart(bins.edges[0]), for_chart(bins.edges[-1])],
                "log": bins.is_log,
                "bars": _bars(bins.counts),
                "state": row.state,
                "finding": said.get(row.tensor.name, ""),
            }
        )
    ends = (
        end for row in rows if row.effect and not row.state for end in (row.effect.range, row.values.peak)
    )
    return {"labels": _FACTS, "states": _STATES, "tensors": tensors, "limits": axis_limits(ends)}


def _facts(row: TensorRow) -> list[str]:
    values, effect = row.values, row.effect
    facts = {"Operator": row.tensor.op, "Values": f"{values.total:,}"}
    if effect:
        facts["Range"] = decimal(effect.range)
    if effect and not row.state:
        facts |= {"SQNR": decibels(effect.sqnr_db), "Values clipped": percent(effect.clipped)}
    if values.total:
        facts["Minimum to maximum"] = f"{decimal(values.minimum)} to {decimal(values.maximum)}"
        facts["Zeros (not drawn)"] = percent(values.zeros / values.total)
    if values.non_finite:
        facts["NaN or infinite"] = f"{values.non_finite:,}"
    if row.tensor.scale_from:
        facts["Takes the scale of"] = row.tensor.scale_from
    return [printable(facts.get(label, "")) for label in _FACTS]


def _bars(counts: Floats) -> str:
    """Two hex digits for each bin: 00 if it is empty, and otherwise 1 + 6 × log2(count)."""
    levels = np.where(counts > 0, 1 + np.rint(6 * np.log2(np.maximum(counts, 1))), 0)
    return np.minimum(levels, 255).astype(np.uint8).tobytes().hex()
