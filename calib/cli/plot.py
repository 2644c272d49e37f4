"""`calib plot`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.cli.output import Format, FormatOption, show_result

EXAMPLE = "calib plot old.cache new.cache --kind compare -o change.png"


class Kind(str, Enum):
    scales = "scales"
    ranges = "ranges"
    compare = "compare"
    heatmap = "heatmap"
    drift = "drift"


def command(
    paths: Annotated[list[Path], Argument(metavar="TABLE_OR_STATS...", help="Tables and statistics files.")],
    output: Annotated[Path, Option("--output", "-o", help="The image to write: .png, .svg, .pdf and so on.")],
    kind: Annotated[Kind | None, Option(help="The kind of plot.", show_default="scales")] = None,
    tensor: Annotated[str | None, Option(metavar="NAME", help="Plot this tensor's histogram.")] = None,
    model: Annotated[Path | None, Option(help="The ONNX model, to plot ranges in graph order.")] = None,
    format: FormatOption = Format.text,
) -> None:
    """Plot the ranges in tables, or the activation histograms in statistics."""
    from calib.plot.from_files import write_plot

    drawn = write_plot(output, paths, kind.value if kind else None, tensor, model)
    show_result(format, {"output": str(output), "kind": drawn}, f"Wrote {output}.")
