"""The plot of drift between two sets of data."""

import numpy as np
from matplotlib.axes import Axes

from calib.audit import drift as audit
from calib.files import PathLike
from calib.plot.style import BLUE, FAINT, ORANGE, SIZES, caption, legend, log_axis, styled, tensor_axis
from calib.stats.statistics import Statistics
from calib.text import counted

_COLOURS = {"up": ORANGE, "down": BLUE, "same": FAINT}


def drift(a: Statistics | PathLike, b: Statistics | PathLike, *, ax: Axes | None = None) -> Axes:
    """How much each tensor's magnitude changed from the data of `a` to that of `b`, and which moved beyond chance.

    Example:
        calib.plot.drift("day.npz", "night.npz")
    """
    found, ax = audit.drift(a, b), styled(ax, SIZES["ranges"])
    ratios = np.array([each.ratio for each in found.tensors])
    ax.axhline(1, color=FAINT, linewidth=1)
    entries = []
    for way, words in audit.WAYS.items():
        places = np.flatnonzero([each.way == way for each in found.tensors])
        if places.size:
            ax.vlines(places + 1, 1, ratios[places], color=_COLOURS[way], alpha=0.4, linewidth=1)
            entries.append((ax.scatter(places + 1, ratios[places], 22, _COLOURS[way], zorder=3), words))
    log_axis(ax, "y", (ratios.min(initial=0.7) / 1.1, ratios.max(initial=1.4) * 1.1))
    tensor_axis(ax, [each.name for each in found.tensors])
    legend(ax, entries)
    note = f"{len(found.moved):,} of {counted(len(ratios), 'tensor')} moved by more than chance explains"
    caption(
        ax,
        found.headline.removesuffix("."),
        "tensors, in graph order",
        "magnitude in B ÷ magnitude in A",
        note,
    )
    return ax
