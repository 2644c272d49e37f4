"""`calib table`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.cli.options import MethodOptions, with_groups
from calib.cli.output import Format, FormatOption, ReportOption, ResultFormat
from calib.cli.score_summary import finish
from calib.outputs import REPORT, check_outputs
from calib.table.table import TABLE

EXAMPLE = "calib table ssd.npz --method percentile --percentile 99.999 -o percentile.cache"


@with_groups
def command(
    stats: Annotated[Path, Argument(help="Statistics from calib run --stats or calib merge.")],
    output: Annotated[Path, Option("--output", "-o", help="The table to write.")],
    report: ReportOption = None,
    format: FormatOption = Format.text,
    *,
    choice: MethodOptions,
) -> None:
    """Make a table from saved statistics, without running the model. It needs a plain --method, such as mse."""
    from calib.quantize.calibrate import tabulate
    from calib.quantize.tables import TableRule

    rule = TableRule.of(**choice.arguments())
    check_outputs([(output, TABLE), (report, REPORT)], inputs=[stats])
    finish(tabulate(stats, output, rule), ResultFormat(format.value), report)
