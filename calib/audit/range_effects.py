"""What a table's range does to the values that a tensor took during calibration."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from calib.stats.histogram import INT8_MAX, Histogram
from calib.stats.methods.method import Method
from calib.stats.statistics import Statistics
from calib.table.scale import is_usable, range_of
from calib.table.table import Table

# A range is a float32 scale times 127, so rounding can leave it just short of the peak that it was made from.
_ROUNDING = 1 + 1e-6
# A tensor's SQNR is good from GOOD_DB up, and poor below POOR_DB.
GOOD_DB, POOR_DB = 25, 15
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_ACTIVATIONS = frozenset({"Relu", "Clip"})


@dataclass(frozen=True)
class RangeEffect:
    """`clipped` is the share of the values that are clipped, and `lost` the share of the energy that this removes."""

    name: str
    range: float
    peak: float
    clipped: float
    lost: float
    sqnr_db: float

    @property
    def overshoot(self) -> float:
        return self.peak / self.range


def range_effect(name: str, histogram: Histogram, range_: float) -> RangeEffect:
    edges, counts = histogram.edges(), histogram.counts
    beyond = edges > range_ * _ROUNDING
    clipped = lost = 0.0
    if beyond.any():
        clipped = float(counts[beyond].sum() / histogram.total)
        lost = float(np.sum(counts[beyond] * (edges[beyond] - range_) ** 2) / np.sum(counts * edges**2))
    return RangeEffect(name, range_, histogram.peak, clipped, lost, histogram.sqnr_db(range_))


def range_effects(table: Table, stats: Statistics) -> list[RangeEffect]:
    """For each tensor that has a usable scale, in graph order."""
    names = (name for name in stats.histograms if is_usable(table.get(name, 0)))
    return [range_effect(name, stats.histograms[name], range_of(table[name])) for name in names]


def best_effects(names: Iterable[str], stats: Statistics) -> dict[str, RangeEffect]:
    """The effects of the ranges with the least squared error. A tensor that takes its input's scale still does."""
    sources: dict[str, str] = {}
    for tensor in stats.tensors:
        sources[tensor.name] = sources[tensor.scale_from] if tensor.scale_from else tensor.name
    ranges = {name: Method("mse").threshold(stats.histograms[sources[name]]) for name in names}
    return {name: range_effect(name, stats.histograms[name], range_) for name, range_ in ranges.items()}


def fused_tensors(stats: Statistics) -> set[str]:
    """The tensors between a layer and its Relu or Clip. TensorRT fuses the two, and never applies these scales."""
    activated = {name for tensor in stats.tensors if tensor.op in _ACTIVATIONS for name in tensor.inputs}
    shared = {name for tensor in stats.tensors if tensor.op not in _ACTIVATIONS for name in tensor.inputs}
    inner = {tensor.name for tensor in stats.tensors if tensor.op in _LAYERS and not tensor.is_output}
    return inner & (activated - shared)


def outlier_tensors(stats: Statistics, names: Iterable[str]) -> dict[str, float]:
    """The layer inputs whose median and peak are further apart than INT8 can span, with the share that is lost.

    A few large channels then give a high SQNR to a range that rounds all the other channels to zero.
    """
    inputs = {name for tensor in stats.tensors if tensor.op in _LAYERS for name in tensor.inputs}
    shares = {
        name: 1 - each.clipped_share(each.peak / INT8_MAX / 2) * each.total / (each.total - each.zeros)
        for name in names
        if name in inputs and (each := stats.histograms[name]).peak
    }
    return {name: share for name, share in shares.items() if share > 0.5}


def most_clipped(effects: Sequence[RangeEffect]) -> list[RangeEffect]:
    """Ranked by the energy lost or by the peak's overshoot, whichever ranks a tensor higher.

    The share of clipped values would hide a tensor whose rare large values are the ones that matter.
    """
    clipped = sorted((each for each in effects if each.clipped), key=lambda each: -each.lost)
    losses, overshoots = [-each.lost for each in clipped], sorted(-each.overshoot for each in clipped)
    return sorted(
        clipped, key=lambda e: min(bisect_left(losses, -e.lost), bisect_left(overshoots, -e.overshoot))
    )
