"""The look that all plots share, set on each axes so that the user's rcParams stay as they are."""

import math
from collections.abc import Sequence

from matplotlib import font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from calib.audit.formatting import decimal
from calib.audit.names import shortened
from calib.text import printable

# Okabe and Ito's colours, which stay apart under every kind of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
INK, SOFT, FAINT, GRID = "#1a202b", "#5b6575", "#b4bcc8", "#e9ebef"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, RED, SKY)

SIZES = {
    "scales": (8, 4.5),
    "ranges": (10, 5),
    "drift": (10, 5),
    "compare": (8, 5.5),
    "histogram": (10, 5.6),
    "heatmap": (10, 5.4),
}

_MOST_NAMED = 40


def styled(ax: Axes | None, size: tuple[float, float] = SIZES["scales"]) -> Axes:
    """`ax`, or the axes of a new figure of `size` inches."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(FAINT)
    ax.tick_params(which="both", color=FAINT, labelcolor=SOFT, labelsize=9)
    ax.grid(color=GRID, linewidth=0.8)
    ax.set_axisbelow(True)
    return ax


def caption(ax: Axes, title: str, x: str, y: str, note: str) -> None:
    """`note` goes under the title. Names in either must have been through `label`."""
    ax.set_title(title, loc="left", color=INK, fontsize=12, fontweight="bold", pad=22 if note else 10)
    if note:
        ax.annotate(note, (0, 1), (0, 8), "axes fraction", "offset points", color=SOFT, fontsize=9)
    ax.set_xlabel(x, color=SOFT)
    ax.set_ylabel(y, color=SOFT)


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """A legend beside the axes, where it covers no data."""
    handles = [handle for handle, _ in entries]
    box = ax.legend(handles, ["-"] * len(handles), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    # Set afterwards, because matplotlib drops a label that starts with an underscore.
    for text, (_, words) in zip(box.get_texts(), entries, strict=True):
        text.set(text=words, color=INK, fontsize=9)


def label(name: str, most: int = 32) -> str:
    """A name that fits, in characters that the font has, and that is never read as mathematics."""
    text = "".join(
        c if c.isascii() or _in_font(c) else c.encode("unicode_escape").decode() for c in printable(name)
    )
    return shortened(text, most).replace("$", r"\$")


def log_axis(ax: Axes, which: str, limits: tuple[float, float], *, few_ticks: bool = False) -> None:
    """A log axis with plain decimal ticks."""
    ax.set(**{f"{which}scale": "log", f"{which}lim": limits})
    axis: Axis = getattr(ax, f"{which}axis")
    decades = math.log10(limits[1] / limits[0]) * (2 if few_ticks else 1)
    steps = (1,) if decades > 3.5 else (1, 2, 5) if decades > 0.9 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps, numticks=5 if few_ticks else 10))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: decimal(value)))


def tensor_axis(ax: Axes, names: Sequence[str]) -> None:
    """Tensors along x, at 1, 2 and so on: by name where they are few, and else by number."""
    ax.set_xlim(0.5 - len(names) / 200, max(len(names), 1) + 0.5 + len(names) / 200)
    if len(names) > _MOST_NAMED:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        return
    labels = [label(name, 26) for name in names]
    ax.set_xticks(
        range(1, len(names) + 1), labels, rotation=55, ha="right", rotation_mode="anchor", fontsize=8
    )


def _in_font(character: str) -> bool:
    paths = (
        font_manager.findfont(font_manager.FontProperties(family=[family]))
        for family in rcParams["font.family"]
    )
    return any(font_manager.get_font(path).get_char_index(ord(character)) for path in paths)
