"""What commands print: results on standard output, everything else on standard error."""

import json
import math
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from calib.outputs import writing
from calib.text import printable

# The exit code for a difference, a lint error or a missed gate.
FINDING = 1


class Format(str, Enum):
    text = "text"
    json = "json"


class ResultFormat(str, Enum):
    """For the commands that measure a result, which a pull request may show."""

    text = "text"
    json = "json"
    markdown = "markdown"


FormatOption = Annotated[Format, typer.Option("--format", help="The format in which to print the result.")]
ResultFormatOption = Annotated[
    ResultFormat, typer.Option("--format", help="The format in which to print the result.")
]
ReportOption = Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")]


def say(*lines: str) -> None:
    """Print lines as plain text: no markup is read, and control characters are spelled out."""
    _print("".join(f"{printable(line)}\n" for line in lines))


def complain(kind: str, message: str) -> None:
    """Print an error, a warning or a note on standard error."""
    with suppress(OSError):  # There is nowhere left to say so, and the exit code must not change.
        _write(sys.stderr, f"{kind}: {printable(message)}\n")


def say_json(result: Any) -> None:
    """Print strict JSON, in which a non-finite number is null."""
    _print(json.dumps(_finite(result), indent=2, allow_nan=False) + "\n")


def show_result(format: Format, result: Any, *lines: str) -> None:
    """Print `result` as JSON, or else the lines of text."""
    if format is Format.json:
        say_json(result)
    else:
        say(*lines)


def columns(rows: Iterable[Sequence[str]], *, right: Collection[int] = ()) -> list[str]:
    """Align rows of cells. The last column is never padded, so that is where long names go."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    layout = "  ".join(f"{{:{'>' if i in right else '<'}{width}}}" for i, width in enumerate(widths))
    return [layout.format(*row).rstrip() for row in table]


def discard(stream: TextIO) -> None:
    """Give up on a stream that failed. Python would flush it again at exit, complain, and exit with 120."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def _print(text: str) -> None:
    with writing("standard output"):
        _write(sys.stdout, text)


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, errors="backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        discard(stream)
        raise


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
