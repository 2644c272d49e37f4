"""`calib table`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from calib.cli.options.groups import with_groups
from calib.cli.options.method import MethodOptions
from calib.cli.output import Format, FormatOption, ReportOption
from calib.files import check_writable

EXAMPLE = "calib table ssd.npz --method percentile --percentile 99.999 -o percentile.cache"


@with_groups
def command(
    stats: Annotated[Path, Argument(help="Statistics from calib run --stats or calib merge.")],
    output: Annotated[Path, Option("--output", "-o", help="The table to write.")],
    report: ReportOption = None,
    format: FormatOption = Format.text,
    *,
    context: Context,
    choice: MethodOptions,
) -> None:
    """Make a table from saved statistics, without running the model again."""
    from calib.audit.commands import Inputs
    from calib.cli.invocation import Invocation
    from calib.cli.summary import summarise
    from calib.report.calibration import Calibration
    from calib.stats.merge import warn_if_incomplete
    from calib.stats.statistics import Statistics

    method = choice.checked()
    check_writable(output, report, inputs=(stats,))
    statistics = Statistics.read(stats)
    warn_if_incomplete(statistics.provenance)
    commands = Invocation(context).commands(output, stats, Inputs.recorded_in(statistics.provenance))
    run = Calibration(statistics, choice.table(statistics), method, commands)
    if report:
        from calib.report.run import write_run_report

        write_run_report(report, run)
    run.table.write(output)
    summarise(run, {"table": output, "report": report}, format, {})
