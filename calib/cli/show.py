"""`calib show`."""

import math
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.audit.formatting import decimal
from calib.audit.names import filtered, natural_key
from calib.audit.summary import Summary, header_in_words, header_or_none, summarise
from calib.cli.output import Format, FormatOption, columns, say, say_json
from calib.table.formats.rows import entry
from calib.table.header import parse_header
from calib.table.scale import range_of, to_hex
from calib.table.table import Table, origin_of
from calib.text import counted

EXAMPLE = "calib show model.cache --sort range --reverse --top 10"


class Sort(str, Enum):
    file = "file"
    name = "name"
    range = "range"


def command(
    path: Annotated[Path, Argument(metavar="TABLE", help="A table in any format.")],
    sort: Annotated[Sort, Option(help="The order of the rows.")] = Sort.file,
    reverse: Annotated[bool, Option("--reverse", help="Reverse the order.")] = False,
    patterns: Annotated[
        list[str] | None, Option("--filter", help="Show names with this text or wildcard. Can be repeated.")
    ] = None,
    top: Annotated[int | None, Option(min=0, metavar="N", help="Show only the first N rows.")] = None,
    format: FormatOption = Format.text,
) -> None:
    """Print a table's ranges and scales, with a summary and an explanation of its header."""
    table = Table.read(path)
    names = filtered(table, patterns) if patterns else list(table)
    if sort is Sort.name:
        names.sort(key=natural_key)
    elif sort is Sort.range:
        names.sort(key=lambda name: math.inf if math.isnan(table[name]) else table[name])
    names = (names[::-1] if reverse else names)[:top]
    (_print_json if format is Format.json else _print_text)(table, names)


def _print_json(table: Table, names: list[str]) -> None:
    header = header_or_none(table)
    say_json(
        {
            "header": header,
            "description": header and parse_header(header).describe(),
            "format": origin_of(table).format,
            "summary": asdict(summarise(table)),
            "tensors": [entry(name, table[name]) for name in names],
        }
    )


def _print_text(table: Table, names: list[str]) -> None:
    say(*columns([("Header", header_in_words(table)), *_summary_rows(summarise(table))]))
    if names:
        scales = ((table[name], name) for name in names)
        rows = [(decimal(range_of(scale)), decimal(scale), to_hex(scale), name) for scale, name in scales]
        say("", *columns([("range", "scale", "hex", "tensor"), *rows], right=(0, 1)))
    if 0 < len(names) < len(table):
        say("", f"{len(names):,} of {counted(len(table), 'tensor')} shown.")


def _summary_rows(summary: Summary) -> list[tuple[str, str]]:
    builder = f", {summary.builder_made:,} of them named by TensorRT" if summary.builder_made else ""
    rows = [
        ("Tensors", f"{summary.tensors:,}{builder}; {counted(summary.distinct_scales, 'distinct scale')}")
    ]
    ranges = summary.least_range, summary.greatest_range, summary.median_range
    if known := [decimal(range_) for range_ in ranges if range_ is not None]:
        rows.append(("Ranges", "{} to {}, median {}".format(*known)))
    if summary.odd_scales:
        odd = ", ".join(f"{count:,} {kind}" for kind, count in summary.odd_scales.items())
        rows.append(("Bad scales", f"{odd} (`calib lint` lists them)"))
    return rows
