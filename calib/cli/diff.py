"""`calib diff`."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from calib.audit.diff import Diff, diff
from calib.audit.summary import header_or_none
from calib.cli.output import FINDING, ReportOption, columns, say, say_json
from calib.outputs import REPORT, check_outputs
from calib.report.diff import Order, diff_csv, diff_markdown, in_order, sections, write_diff_report
from calib.table.table import Table, origin_of
from calib.text import counted

EXAMPLE = "calib diff old.cache new.cache --tolerance 0.01 --html diff.html"


class Format(str, Enum):
    text = "text"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def command(
    a: Annotated[Path, Argument(metavar="A", help="The old table, in any format.")],
    b: Annotated[Path, Argument(metavar="B", help="The new table.")],
    tolerance: Annotated[float, Option(help="Ignore changes up to this fraction of A's scale.")] = 0.0,
    ignore_header: Annotated[bool, Option("--ignore-header", help="Compare only the scales.")] = False,
    stats: Annotated[Path | None, Option(help="Statistics, to show each change's effect.")] = None,
    model: Annotated[Path | None, Option(help="The ONNX model, for its inputs and graph order.")] = None,
    sort: Annotated[Order, Option(help="The order of the rows.")] = Order.change,
    top: Annotated[int, Option(min=0, help="Rows to print in each section; 0 prints all.")] = 25,
    html: ReportOption = None,
    format: Annotated[Format, Option(help="The format in which to print the result.")] = Format.text,
) -> None:
    """Compare two tables, and say what the difference means. Exits with 1 if they differ."""
    check_outputs([(html, REPORT)], inputs=[a, b, stats, model])
    found = diff(
        _read(a), _read(b), tolerance=tolerance, ignore_header=ignore_header, model=model, stats=stats
    )
    difference = in_order(found, sort)
    if html:
        write_diff_report(html, difference, sort)
    if format is Format.json:
        say_json(difference.to_dict())
    elif format is Format.csv:
        say(*diff_csv(difference).split("\n")[:-1])
    else:
        say(*(diff_markdown if format is Format.markdown else _text)(difference, top or None))
    if difference.differs:
        raise Exit(FINDING)


def _read(path: Path) -> Table:
    """Git hands a diff driver the null device for a file that was added or deleted."""
    if path.as_posix() in ("/dev/null", os.devnull):
        return Table.from_bytes(b"{}", source=str(path))
    return Table.read(path)


def _text(difference: Diff, top: int | None) -> list[str]:
    files = [
        (
            side,
            f"header {header_or_none(each) or 'none'}",
            counted(len(each), "tensor"),
            origin_of(each).source,
        )
        for side, each in (("A", difference.a), ("B", difference.b))
    ]
    lines = [*difference.parts.lines, "", *columns(files, right=(2,))]
    for section in sections(difference, top):
        rows = columns([section.columns, *section.rows], right=range(section.figures))
        lines += ["", f"{section.title}: {section.total:,}", *(f"  {row}" for row in rows)]
        if section.total > len(section.rows):
            lines.append(f"  ... and {section.total - len(section.rows):,} more (--top 0 lists all)")
    return lines
