"""`calib merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.cli.output import Format, FormatOption, show_result
from calib.outputs import STATISTICS, check_outputs
from calib.text import counted

EXAMPLE = "calib merge shard-*.npz -o all.npz"


def command(
    stats: Annotated[list[Path], Argument(help="Statistics of one model, from shards or different data.")],
    output: Annotated[Path, Option("--output", "-o", help="The statistics to write.")],
    format: FormatOption = Format.text,
) -> None:
    """Merge statistics files into one, for calib run --from-stats or calib table."""
    from calib.stats.merge import merge

    check_outputs([(output, STATISTICS)], inputs=stats)
    merged = merge(stats)
    merged.write(output)
    result = {"samples": merged.samples, "tensors": len(merged.tensors), "files": {"statistics": str(output)}}
    sizes = f"{counted(len(merged.tensors), 'tensor')} over {counted(merged.samples, 'sample')}"
    show_result(format, result, f"Merged {counted(len(stats), 'file')} into {output}: {sizes}.")
