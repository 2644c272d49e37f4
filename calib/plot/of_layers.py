"""The plot of each layer's sensitivity to INT8."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from calib.plot import style
from calib.plot.style import caption, label, legend, styled
from calib.text import counted

if TYPE_CHECKING:
    import pandas as pd

_MOST_LAYERS = 20
_SIDES = (
    ("weights_sqnr_db", "weights", style.BLUE, "o"),
    ("activations_sqnr_db", "activations", style.ORANGE, "D"),
)


class Layers(Protocol):
    """What `calib.sensitivity` returns. Its frame has the most sensitive layer first."""

    def to_frame(self) -> "pd.DataFrame": ...


def sensitivity(layers: Layers, *, ax: Axes | None = None) -> Axes:
    """Plot the layers that lose the most accuracy in INT8.

    Args:
        layers: The result of `calib.sensitivity`.
        ax: The matplotlib axes to draw on. By default, a new figure is made.

    Returns:
        The axes.

    Example:
        calib.plot.sensitivity(calib.sensitivity("model.onnx", "model.cache", stream))
    """
    frame = layers.to_frame()
    shown = frame.head(_MOST_LAYERS)
    ax = styled(ax, (9, 1.8 + 0.24 * len(shown)))
    rows = np.arange(len(shown))
    entries: list[tuple[Artist, str]] = []
    for column, words, colour, marker in _SIDES:
        values = shown[column].to_numpy(dtype=float)
        finite = np.isfinite(values)
        dots = ax.scatter(values[finite], rows[finite], s=34, color=colour, marker=marker, linewidths=0)
        entries.append((dots, words))
    ax.set_yticks(rows, [label(str(name), 40) for name in shown["layer"]])
    ax.set_ylim(max(len(shown), 1) - 0.4, -0.6)
    legend(ax, entries)
    which = f"The {len(shown)} worst of " if len(shown) < len(frame) else ""
    note = f"{which}{counted(len(frame), 'layer')}, each quantized alone. Further left is worse."
    caption(ax, "Sensitivity to INT8", "SQNR of the model's outputs (dB)", "", note)
    return ax
