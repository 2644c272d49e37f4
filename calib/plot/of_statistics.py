"""Plots of the values that tensors took."""

from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.ticker import NullLocator

from calib.audit.context import Context
from calib.audit.formatting import decibels, decimal, percent
from calib.audit.summary import axis_limits
from calib.audit.values import binned, nonzero_magnitudes, quantile, range_effect
from calib.errors import CalibError, did_you_mean
from calib.files import PathLike
from calib.plot import style
from calib.plot.style import caption, label, legend, log_axis, styled
from calib.stats.histogram import Floats, Histogram
from calib.stats.methods.entropy import entropy_curve
from calib.stats.methods.method import METHODS, Method, scale_for
from calib.stats.statistics import Statistics, as_statistics
from calib.table.scale import is_usable, range_of
from calib.table.table import Table, as_table
from calib.text import counted

_DASHES = ("-", (0, (5, 2)), (0, (1, 1.2)), (0, (6, 2, 1, 2)), (0, (3, 3)))
_HEAT_ROWS = 96


def histogram(
    stats: Statistics | PathLike,
    tensor: str,
    *,
    table: Table | PathLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one tensor's histogram with every method's range, above the entropy method's KL divergence curve.

    Args:
        stats: Statistics, or their path.
        tensor: The tensor's name.
        table: A table or its path, whose range is marked too.
        ax: The matplotlib axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Example:
        calib.plot.histogram("model.npz", "conv1", table="model.cache")
    """
    statistics = as_statistics(stats)
    if tensor not in statistics.histograms:
        hint = did_you_mean(tensor, statistics.histograms) or " `calib show` lists a table's names."
        raise CalibError(f"The statistics have no tensor '{tensor}'.{hint}")
    values = statistics.histograms[tensor]
    scales = {str(Method(name)): scale_for(Method(name).threshold(values)) for name in METHODS}

    bins = binned(values, 160)
    ax = styled(ax, style.SIZES["histogram"])
    ax.stairs(bins.counts, bins.edges, fill=True, color=style.FAINT, alpha=0.75, linewidth=0)
    ax.set(ylim=(0.5, 3 * max(bins.counts.max(), 1)), yscale="log")
    ax.yaxis.set_minor_locator(NullLocator())
    lines: list[Artist] = [
        ax.axvline(range_of(scale), color=colour, linestyle=dashes, linewidth=1.6)
        for scale, colour, dashes in zip(scales.values(), cycle(style.SERIES), cycle(_DASHES))
    ]
    if table is not None and is_usable(scale := as_table(table).get(tensor, 0.0)):
        scales["the table"] = scale
        # A band, so that the method whose range it shares still shows.
        lines.append(ax.axvline(range_of(scale), color=style.INK, alpha=0.25, linewidth=7, zorder=1.5))
    entries = [
        (line, _legend_entry(name, values, scale))
        for line, (name, scale) in zip(lines, scales.items(), strict=True)
    ]
    legend(ax, entries)
    caption(ax, label(tensor, 56), "", "values", _subtitle(statistics, tensor))

    below = _panel_below(ax)
    _draw_divergence(below, values)
    ends = [range_of(scale) for scale in scales.values()]
    if bins.is_log:
        log_axis(below, "x", (min(bins.edges[0], min(ends) / 2), 1.3 * max(bins.edges[-1], *ends)))
    else:
        below.set_xlim(0, 1.03 * max(bins.edges[-1], *ends))
    return ax


def heatmap(
    stats: Statistics | PathLike, *, table: Table | PathLike | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the distributions of all tensors, with a column for each in graph order.

    Args:
        stats: Statistics, or their path.
        table: A table or its path, whose ranges are marked.
        ax: The matplotlib axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Example:
        calib.plot.heatmap("model.npz", table="model.cache")
    """
    statistics = as_statistics(stats)
    names = list(statistics.histograms)
    columns = [nonzero_magnitudes(each) for each in statistics.histograms.values()]
    medians = [quantile(*column, 0.5) for column in columns if column[0].size]
    high = axis_limits(each.peak for each in statistics.histograms.values())[1]
    limits = (max(min(axis_limits(medians)[0] / 8, high / 100), high / 1e7), high)
    edges = np.geomspace(*limits, _HEAT_ROWS + 1)
    shares = [
        np.histogram(np.minimum(at, edges[-1]), edges, weights=counts / max(counts.sum(), 1))[0]
        for at, counts in columns
    ]

    ax = styled(ax, style.SIZES["heatmap"])
    across = np.arange(0.5, len(names) + 1, dtype=np.float64)
    _draw_shares(ax, across, edges, np.transpose(shares))
    note = f"{counted(len(names), 'tensor')} over {counted(statistics.samples, 'sample')}, zeros left out."
    if table is not None:
        table = as_table(table)
        Context(statistics=statistics).check_covers(table)
        ranges = np.clip([range_of(table.get(name, np.nan)) for name in names], *limits)
        ax.hlines(ranges, across[:-1], across[1:], color=style.RED, linewidth=2)
        note += " Values above an orange mark are clipped."
    log_axis(ax, "y", limits)
    style.tensor_axis(ax, names)
    ax.grid(False)
    caption(ax, "Distribution of every tensor", "tensors in graph order", "|x|", note)
    return ax


def _draw_shares(ax: Axes, across: Floats, edges: Floats, shares: Floats) -> None:
    # The palest blues are dropped, so that a lone outlier still shows against white.
    blues = ListedColormap(colormaps["Blues"](np.linspace(0.12, 1, 128)))
    cells = np.ma.masked_less_equal(shares, 0)
    mesh = ax.pcolormesh(across, edges, cells, cmap=blues, norm=PowerNorm(0.5, 0, 0.08), rasterized=True)
    bar = ax.figure.colorbar(mesh, ax=ax, fraction=0.03, pad=0.015, aspect=30)
    bar.set_ticks([0, 0.001, 0.01, 0.04, 0.08], labels=["rare", "0.1%", "1%", "4%", "8%+"])
    bar.set_label("share of the tensor's values", color=style.SOFT)
    bar.ax.tick_params(color=style.FAINT, labelcolor=style.SOFT, labelsize=9)
    bar.ax.spines[:].set_visible(False)


def _legend_entry(method: str, values: Histogram, scale: float) -> str:
    effect = range_effect(values, range_of(scale))
    return f"{method}: {decimal(effect.range)}\n{decibels(effect.sqnr_db)}, {percent(effect.clipped)} clipped"


def _subtitle(statistics: Statistics, name: str) -> str:
    values = statistics.histograms[name]
    tensor = next(tensor for tensor in statistics.tensors if tensor.name == name)
    parts = [label(tensor.op), counted(values.total, "value")]
    if values.zeros:
        parts.append(f"{percent(values.zeros / values.total)} zeros (not drawn)")
    if values.non_finite:
        parts.append(f"{values.non_finite:,} not finite")
    if tensor.scale_from:
        parts.append(f"in a table it takes the scale of {label(tensor.scale_from, 24)}")
    return ", ".join(parts)


def _panel_below(ax: Axes) -> Axes:
    """New axes in the lower part of `ax`'s place, with the same x."""
    ax.tick_params(labelbottom=False)
    if (place := ax.get_subplotspec()) is None:
        return styled(ax.inset_axes((0, -0.42, 1, 0.36), sharex=ax))
    rows = place.subgridspec(2, 1, height_ratios=(3, 1), hspace=0.04)
    ax.set_subplotspec(rows[0])
    return styled(ax.figure.add_subplot(rows[1], sharex=ax))


def _draw_divergence(ax: Axes, values: Histogram) -> None:
    ax.set_xlabel("|x|, and the ranges that the entropy method tries", color=style.SOFT)
    ax.set_ylabel("KL divergence", color=style.SOFT)
    thresholds, curve = entropy_curve(values)
    tried = np.isfinite(curve) & (curve > 1e-12) & (thresholds <= values.peak * 1.002)
    if tried.any():
        ax.plot(thresholds[tried], curve[tried], color=style.BLUE, linewidth=1.2)
        ax.axvline(Method().threshold(values), color=style.BLUE, linewidth=0.8)
        log_axis(ax, "y", (curve[tried].min() / 1.5, curve[tried].max() * 1.5), few_ticks=True)
    else:
        ax.set_yticks([])
        ax.text(0.5, 0.5, "no candidates", color=style.SOFT, ha="center", va="center", transform=ax.transAxes)
