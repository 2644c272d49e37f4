"""Draws the plots of `calib plot` from files into an image file, without a display."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from calib.audit.context import is_statistics
from calib.errors import CalibError
from calib.outputs import PLOT, check_outputs, replacing
from calib.plot.of_drift import drift
from calib.plot.of_statistics import heatmap, histogram
from calib.plot.of_tables import compare, ranges, scales
from calib.plot.style import SIZES
from calib.stats.statistics import Statistics
from calib.table.table import Table

# Only an image that names Matplotlib is ever replaced. The other usual formats do so by themselves.
_SIGNATURES: dict[str, dict[str, Any]] = {
    **{suffix: {"pil_kwargs": {"comment": "Matplotlib"}} for suffix in ("jpg", "jpeg")},
    **{suffix: {"pil_kwargs": {"software": "Matplotlib"}} for suffix in ("tif", "tiff")},
}


def write_plot(
    output: Path, paths: Sequence[Path], kind: str | None, tensor: str | None, model: Path | None
) -> str:
    """Returns the kind that was drawn."""
    if tensor is not None and kind is not None:
        raise CalibError("--tensor draws a histogram, so it cannot be used with --kind. Leave one out.")
    kind = "histogram" if tensor is not None else kind or ("ranges" if model else "scales")
    if model and kind != "ranges":
        raise CalibError("--model is only used by --kind ranges. Leave it out.")
    file_type = output.suffix.lower().removeprefix(".") or "png"
    # PGF would need a TeX installation.
    if file_type not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:
        raise CalibError(f"{output} has an unknown image format. End the name in .png, .svg or .pdf.")
    check_outputs([(output, PLOT)], inputs=[*paths, model])
    sources = [Statistics.read(path) if is_statistics(path) else Table.read(path) for path in paths]
    figure = Figure(figsize=SIZES[kind], layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.1))
    if kind in ("histogram", "heatmap"):
        _draw_statistics(figure.subplots(), sources, tensor)
    elif kind == "drift":
        statistics = [source for source in sources if isinstance(source, Statistics)]
        if not len(statistics) == len(sources) == 2:
            raise CalibError(
                "--kind drift takes two statistics files. Give the old data's, then the new data's."
            )
        drift(statistics[0], statistics[1], ax=figure.subplots())
    else:
        _draw_tables(figure.subplots(), paths, sources, kind, model)
    with replacing(output, PLOT) as file:
        figure.savefig(file, format=file_type, dpi=150, **_SIGNATURES.get(file_type, {}))
    return kind


def _draw_statistics(ax: Axes, sources: Sequence[Table | Statistics], tensor: str | None) -> None:
    statistics = [source for source in sources if isinstance(source, Statistics)]
    tables = [source for source in sources if isinstance(source, Table)]
    if len(statistics) != 1 or len(tables) > 1:
        raise CalibError(
            "This plot needs one statistics file, and at most one table. Save statistics with --stats of `calib run`."
        )
    table = tables[0] if tables else None
    if tensor is None:
        heatmap(statistics[0], table=table, ax=ax)
    else:
        histogram(statistics[0], tensor, table=table, ax=ax)


def _draw_tables(
    ax: Axes, paths: Sequence[Path], sources: Sequence[Table | Statistics], kind: str, model: Path | None
) -> None:
    statistics = next((source for source in sources if isinstance(source, Statistics)), None)
    distinct = len({path.name for path in paths}) == len(paths)
    # Statistics stand for their entropy table, unless they only add the order and the peaks to a plot of ranges.
    only_context = kind == "ranges" and any(isinstance(source, Table) for source in sources)
    tables, labels = [], []
    for path, source in zip(paths, sources, strict=True):
        name = path.name if distinct else str(path)
        if isinstance(source, Table) or not only_context:
            tables.append(source if isinstance(source, Table) else source.table())
            labels.append(name if isinstance(source, Table) else f"{name} (entropy)")
    if kind == "scales":
        scales(*tables, labels=labels, ax=ax)
    elif kind == "ranges":
        ranges(*tables, labels=labels, model=model, stats=statistics, ax=ax)
    elif len(tables) == 2:
        compare(tables[0], tables[1], labels=labels, ax=ax)
    else:
        raise CalibError(f"--kind compare takes two tables, not {len(tables)}. Give A and B.")
