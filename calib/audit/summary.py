"""Summarises a table: its header, its ranges and its defective scales."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from calib.graph.outline import is_builder_made
from calib.table.header import parse_header
from calib.table.scale import SMALLEST_NORMAL, is_usable, range_of
from calib.table.table import Table, origin_of

# Layers that fall back from INT8 mostly run in FP16, so a network's real values lie among its normal numbers.
PLAUSIBLE_RANGES = (2.0**-14, 65504.0)


@dataclass(frozen=True)
class Summary:
    """The least, median and greatest ranges leave out defective scales, and are None if no others remain."""

    tensors: int
    builder_made: int
    distinct_scales: int
    least_range: float | None
    median_range: float | None
    greatest_range: float | None
    odd_scales: dict[str, int]


def summarise(table: Table) -> Summary:
    scales = [scale for _, scale in table.items()]
    ranges = sorted(range_of(scale) for scale in scales if defect(scale) is None)
    return Summary(
        tensors=len(table),
        builder_made=sum(map(is_builder_made, table)),
        distinct_scales=len({scale for scale in scales if not math.isnan(scale)}),
        least_range=ranges[0] if ranges else None,
        median_range=ranges[len(ranges) // 2] if ranges else None,
        greatest_range=ranges[-1] if ranges else None,
        odd_scales=dict(Counter(kind for scale in scales if (kind := defect(scale)))),
    )


def defect(scale: float) -> str | None:
    """What is wrong with a scale: "nan", "infinite", "zero", "negative", "denormal" or None."""
    if SMALLEST_NORMAL <= scale < math.inf:
        return None
    if math.isnan(scale):
        return "nan"
    if math.isinf(scale):
        return "infinite"
    if scale == 0:
        return "zero"
    return "negative" if scale < 0 else "denormal"


def axis_limits(ranges: Iterable[float]) -> tuple[float, float]:
    """Limits for a log axis, ignoring the few extreme ranges that would squeeze all the others together."""
    usable = [range_ for range_ in ranges if is_usable(range_)]
    shown = [range_ for range_ in usable if PLAUSIBLE_RANGES[0] <= range_ <= PLAUSIBLE_RANGES[1]]
    shown = (shown if 2 * len(shown) >= len(usable) else usable) or [1.0]
    margin = max(1.5, (max(shown) / min(shown)) ** 0.07)
    return min(shown) / margin, max(shown) * margin


def header_or_none(table: Table) -> str | None:
    return table.header if origin_of(table).has_header else None


def header_in_words(table: Table) -> str:
    origin = origin_of(table)
    if not origin.has_header:
        return f"none (the {origin.format} format has no header)"
    return f"{table.header}: {parse_header(table.header).describe()}"
