"""Plots that need only tables."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from calib.audit import diff
from calib.audit.changes import Change
from calib.audit.context import Context, ModelLike, StatisticsLike
from calib.audit.summary import axis_limits, defect
from calib.errors import CalibError
from calib.files import PathLike
from calib.plot import style
from calib.plot.style import caption, label, legend, log_axis, styled
from calib.stats.histogram import Floats
from calib.table.scale import range_of
from calib.table.table import Table, as_table, origin_of
from calib.text import counted

_RANGE = "range (scale × 127)"

Limits = tuple[float, float]


def scales(*tables: Table | PathLike, labels: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot a histogram of each table's ranges.

    Args:
        tables: Tables, or their paths.
        labels: A name for each table. By default, the file names are used.
        ax: The matplotlib axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Example:
        calib.plot.scales("old.cache", "new.cache")
    """
    loaded, titles = _load(tables, labels)
    values = [_ranges(table, table) for table in loaded]
    limits = axis_limits(np.concatenate(values))
    edges = np.geomspace(*limits, int(np.clip(2.5 * math.sqrt(max(map(len, loaded))), 12, 48)))
    ax = styled(ax)
    entries: list[tuple[Artist, str]] = []
    for each, title, colour in zip(values, titles, cycle(style.SERIES)):
        counts, _ = np.histogram(each[_inside(each, limits)], edges)
        if len(loaded) == 1:
            ax.bar(edges[:-1], counts, np.diff(edges), align="edge", color=colour, edgecolor="white")
        else:
            ax.stairs(counts, edges, fill=True, color=colour, alpha=0.16)
            entries.append((ax.stairs(counts, edges, color=colour, linewidth=1.6), title))
    log_axis(ax, "x", limits)
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.grid(False, axis="x")
    if entries:
        legend(ax, entries)
    note = _note(values, titles, limits, "Left out")
    caption(ax, "Distribution of scales", _RANGE, "tensors", note)
    return ax


def ranges(
    *tables: Table | PathLike,
    labels: Sequence[str] | None = None,
    model: "ModelLike | None" = None,
    stats: "StatisticsLike | None" = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the range of each tensor.

    Args:
        tables: Tables, or their paths.
        labels: A name for each table. By default, the file names are used.
        model: The float model, to put the tensors in graph order.
        stats: Statistics or their path, which give the graph order and each tensor's largest value.
        ax: The matplotlib axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Example:
        calib.plot.ranges("model.cache", stats="model.npz")
    """
    loaded, titles = _load(tables, labels)
    context = Context.of(model, stats)
    context.check_covers(*loaded)
    names = sorted(dict.fromkeys(name for table in loaded for name in table), key=context.graph_key)
    places = {name: place for place, name in enumerate(names, start=1)}
    values = [_ranges(table, table) for table in loaded]
    histograms = context.statistics.histograms if context.statistics else {}
    peaks = {places[name]: histograms[name].peak for name in names if name in histograms}
    limits = axis_limits([*np.concatenate(values), *peaks.values()])
    ax = styled(ax, style.SIZES["ranges"])
    size = _dot_size(len(names))
    entries: list[tuple[Artist, str]] = []
    for place, (table, each, title) in enumerate(zip(loaded, values, titles, strict=True)):
        # Earlier tables get larger dots, which stay visible behind later ones where the ranges are equal.
        area = size * (2.6 - 1.9 * place / (len(loaded) - 1) if len(loaded) > 1 else 1.2)
        across = np.array([places[name] for name in table])
        dots = _dots(ax, across, each, limits, style.SERIES[place % len(style.SERIES)], area)
        entries.append((dots, title if len(loaded) > 1 else "range"))
    if peaks:
        tops = np.clip(list(peaks.values()), *limits)
        marks = ax.scatter(list(peaks), tops, 2 * size, style.SOFT, marker="_", linewidths=1, zorder=1)
        entries.append((marks, "largest |x| seen"))
    log_axis(ax, "y", limits)
    style.tensor_axis(ax, names)
    if len(entries) > 1:
        legend(ax, entries)
    order = "graph order" if context.places else "the table's order"
    note = _note(values, titles, limits, "Drawn as crosses on the edge")
    caption(ax, "Range per tensor", f"tensors in {order}", _RANGE, note)
    return ax


def compare(
    a: Table | PathLike, b: Table | PathLike, *, labels: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot one table's ranges against another's on log axes, and name the largest changes.

    Args:
        a: The table on the x axis, or its path.
        b: The table on the y axis, or its path.
        labels: A name for each table. By default, the file names are used.
        ax: The matplotlib axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Example:
        calib.plot.compare("old.cache", "new.cache")
    """
    (a, b), titles = _load((a, b), labels)
    changed = diff.compare(a, b, Context()).changed
    names = [name for name in a if name in b]
    across, up = _ranges(a, names), _ranges(b, names)
    limits = axis_limits([*across, *up])
    ax = styled(ax, style.SIZES["compare"])
    ax.plot(limits, limits, color=style.FAINT, linewidth=1, zorder=1)
    moved = {change.name for change in changed}
    same = np.array([name not in moved for name in names], dtype=bool)
    shown = _inside(across, limits) & _inside(up, limits)
    groups = (
        ("unchanged", shown & same, style.FAINT, "o"),
        ("larger", shown & ~same & (up > across), style.ORANGE, "o"),
        ("smaller", shown & ~same & (up < across), style.BLUE, "o"),
        ("off the axes", ~shown, style.RED, "X"),
    )
    entries: list[tuple[Artist, str]] = []
    for words, chosen, colour, marker in groups:
        if chosen.any():
            points = _pinned(across[chosen], limits), _pinned(up[chosen], limits)
            size = 40 if marker == "X" else _dot_size(len(names)) + 6
            dots = ax.scatter(*points, s=size, color=colour, marker=marker, linewidths=0, clip_on=False)
            entries.append((dots, f"{chosen.sum():,} {words}"))
    entries += _number_the_largest(ax, changed, limits)
    for which in "xy":
        log_axis(ax, which, limits)
    if entries:
        legend(ax, entries)
    lone = f"{len(a) - len(names):,} only in A, {len(b) - len(names):,} only in B"
    sides = [side if title == side else f"{side}: {title}" for side, title in zip("AB", titles, strict=True)]
    note = f"{counted(len(names), 'tensor')} in both, {lone}."
    caption(ax, "B against A", f"range in {sides[0]}", f"range in {sides[1]}", note)
    return ax


def _number_the_largest(ax: Axes, changed: Sequence[Change], limits: Limits) -> list[tuple[Artist, str]]:
    """Names would collide on the plot, so it gets numbers, and the legend gets the names."""
    entries: list[tuple[Artist, str]] = []
    for rank, change in enumerate((change for change in changed[:5] if change.distance > 0.01), start=1):
        point = _pinned(np.array([range_of(change.a), range_of(change.b)]), limits)
        across, up = np.log(math.sqrt(limits[0] * limits[1]) / point)
        # The numbers fan out toward the middle, so that those of close points stay apart and on the axes.
        angle = math.atan2(up, across) + 0.6 * (rank - 3)
        ax.annotate(
            str(rank),
            (point[0], point[1]),
            (26 * math.cos(angle), 26 * math.sin(angle)),
            textcoords="offset points",
            annotation_clip=False,
            ha="center",
            va="center",
            fontsize=8,
            color=style.INK,
            bbox={"boxstyle": "circle,pad=0.25", "facecolor": "white", "edgecolor": style.FAINT},
            arrowprops={"arrowstyle": "-", "color": style.FAINT, "shrinkA": 0},
        )
        number = Line2D(
            [], [], linestyle="", marker=f"${rank}$", color=style.INK, markeredgewidth=0, markersize=7
        )
        entries.append((number, f"{change.in_words}  {label(change.name, 26)}"))
    return entries


def _load(tables: Sequence[Table | PathLike], labels: Sequence[str] | None) -> tuple[list[Table], list[str]]:
    if not tables:
        raise CalibError("There is nothing to plot. Give at least one table.")
    loaded = [as_table(table) for table in tables]
    if labels is None:
        sources = [origin_of(table).source or chr(ord("A") + place) for place, table in enumerate(loaded)]
        short = [Path(source).name for source in sources]
        labels = short if len(set(short)) == len(short) else sources
    if isinstance(labels, str) or len(labels) != len(loaded):
        raise CalibError(f"There must be a label for each table. Give a list of {len(loaded)}.")
    return loaded, [label(str(text), 36) for text in labels]


def _ranges(table: Table, names: Iterable[str]) -> Floats:
    return np.array([range_of(table[name]) for name in names], dtype=np.float64)


def _inside(values: Floats, limits: Limits) -> NDArray[np.bool_]:
    return (limits[0] <= values) & (values <= limits[1])


def _pinned(values: Floats, limits: Limits) -> Floats:
    return np.clip(np.nan_to_num(values), *limits)


def _dot_size(count: int) -> float:
    return float(np.clip(2600 / max(count, 1), 9, 34))


def _dots(ax: Axes, x: NDArray[np.int_], y: Floats, limits: Limits, colour: str, area: float) -> Artist:
    """What a log axis cannot show is a cross on its edge."""
    off = ~_inside(y, limits)
    ax.scatter(
        x[off], _pinned(y[off], limits), 70, colour, marker="X", edgecolors="white", clip_on=False, zorder=3
    )
    return ax.scatter(x[~off], y[~off], area, colour, linewidths=0, zorder=2)


def _note(values: Sequence[Floats], titles: Sequence[str], limits: Limits, fate: str) -> str:
    """Counts the tensors, and the scales that lie off the axis. `fate` says what is done with those."""
    outside = (range_ for each in values for range_ in each[~_inside(each, limits)])
    kinds = Counter(defect(range_ / range_of(1)) or "extreme" for range_ in outside)
    odd = f"{fate}: {', '.join(f'{count:,} {kind}' for kind, count in kinds.items())}." if kinds else ""
    if len(values) > 1:
        return odd
    source = "" if titles[0] == "A" else f" in {titles[0]}"
    return f"{counted(len(values[0]), 'tensor')}{source}. {odd}".strip()
