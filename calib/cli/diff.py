"""`calib diff`."""

import os
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from calib.audit.diff import Diff, diff
from calib.audit.summary import header_or_none
from calib.cli.output import FINDING, ReportOption, columns, say, say_json
from calib.outputs import REPORT, check_outputs
from calib.report.diff import Order, Section, diff_csv, diff_markdown, in_order, sections, write_diff_report
from calib.table.table import Table, origin_of
from calib.text import counted

if TYPE_CHECKING:
    from calib.audit.drift import Drift

EXAMPLE = "calib diff old.cache new.cache --tolerance 0.01 --html diff.html"


class Format(str, Enum):
    text = "text"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def command(
    a: Annotated[Path, Argument(metavar="A", help="The old table, in any format, or statistics.")],
    b: Annotated[Path, Argument(metavar="B", help="The new table, or statistics of newer data.")],
    tolerance: Annotated[float, Option(help="Ignore changes up to this fraction of A's scale.")] = 0.0,
    ignore_header: Annotated[bool, Option("--ignore-header", help="Compare only the scales.")] = False,
    stats: Annotated[Path | None, Option(help="Statistics, to show each change's effect.")] = None,
    model: Annotated[Path | None, Option(help="The ONNX model, for its inputs and graph order.")] = None,
    sort: Annotated[Order, Option(help="The order of the rows.")] = Order.change,
    top: Annotated[int, Option(min=0, help="Rows to print in each section; 0 prints all.")] = 25,
    html: ReportOption = None,
    format: Annotated[Format, Option(help="The format in which to print the result.")] = Format.text,
) -> None:
    """Compare two tables, or the data behind two statistics files. Exits with 1 if they differ."""
    check_outputs([(html, REPORT)], inputs=[a, b, stats, model])
    found = diff(
        _source(a), _source(b), tolerance=tolerance, ignore_header=ignore_header, model=model, stats=stats
    )
    if isinstance(found, Diff):
        _show_diff(in_order(found, sort), sort, top or None, html, format)
    else:
        _show_drift(found, top or None, html, format)
    if found.differs:
        raise Exit(FINDING)


def _source(path: Path) -> Table | Path:
    """Git hands a diff driver the null device for a file that was added or deleted."""
    if path.as_posix() in ("/dev/null", os.devnull):
        return Table.from_bytes(b"{}", source=str(path))
    return path


def _show_diff(difference: Diff, sort: Order, top: int | None, html: Path | None, format: Format) -> None:
    if html:
        write_diff_report(html, difference, sort)
    if format is Format.json:
        say_json(difference.to_dict())
    elif format is Format.csv:
        say(*diff_csv(difference).split("\n")[:-1])
    elif format is Format.markdown:
        say(*diff_markdown(difference, top))
    else:
        files = [
            (
                side,
                f"header {header_or_none(each) or 'none'}",
                counted(len(each), "tensor"),
                origin_of(each).source,
            )
            for side, each in (("A", difference.a), ("B", difference.b))
        ]
        say(*difference.parts.lines, "", *columns(files, right=(2,)))
        for section in sections(difference, top):
            _say_section(section)


def _show_drift(drift: "Drift", top: int | None, html: Path | None, format: Format) -> None:
    from calib.report.drift import COLUMNS, cells, drift_csv, drift_markdown, sides, write_drift_report

    if html:
        write_drift_report(html, drift)
    if format is Format.json:
        say_json(drift.to_dict())
    elif format is Format.csv:
        say(*drift_csv(drift).split("\n")[:-1])
    elif format is Format.markdown:
        say(*drift_markdown(drift, top))
    else:
        say(
            *filter(None, (drift.headline, drift.evidence, drift.remedy)),
            "",
            *columns(sides(drift), right=(1,)),
        )
        if moved := drift.moved:
            _say_section(Section("Moved", COLUMNS, len(COLUMNS) - 1, [*map(cells, moved[:top])], len(moved)))


def _say_section(section: Section) -> None:
    rows = columns([section.columns, *section.rows], right=range(section.figures))
    say("", f"{section.title}: {section.total:,}", *(f"  {row}" for row in rows))
    if section.total > len(section.rows):
        say(f"  ... and {section.total - len(section.rows):,} more (--top 0 lists all)")
