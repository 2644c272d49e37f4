"""What every format's reader returns, and the checks that readers and writers share."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from calib import limits
from calib.errors import CalibError
from calib.files import text_lines

NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.ASCII | re.IGNORECASE)

ORT_DROPS_THE_SIGN = (
    "ONNX Runtime writes the larger of a tensor's two ends to this format, not the larger magnitude, "
    "so [-10, 2] becomes 2. If it wrote this file, use the calibration.json beside it."
)


@dataclass(frozen=True)
class Contents:
    """Names and float32 scales in the file's order, repeats included.

    `losses` are sentences on the information that is lost in reading this format as a table.
    """

    entries: Sequence[tuple[str, float]]
    header: str | None = None
    losses: Sequence[str] = ()


class JsonObject(dict[str, Any]):
    """A dict that remembers repeated keys, which lint reports."""

    __slots__ = ("pairs",)

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def table_lines(text: str, source: str) -> Iterator[tuple[int, str]]:
    check_count(max(text.count("\n"), text.count("\r")) - 1, source)
    return text_lines(text, source)


def check_count(tensors: int, source: str) -> None:
    if tensors > limits.TABLE_TENSORS:
        raise CalibError(
            f"{source} holds more than the limit of {limits.TABLE_TENSORS:,} tensors. "
            "Check that it is the right file."
        )


def damaged(source: str, number: int, line: str, cause: str) -> CalibError:
    """The error for a line that cannot be read."""
    place = f"{source}, line {number}"
    if re.match(r"(<{7}|={7}|>{7})( |$)", line):
        return CalibError(
            f"{place} is a merge conflict marker. Keep the whole table from one side of the conflict."
        )
    joint = " " if cause.startswith(("is ", "has ")) else ": "
    return CalibError(f"{place}{joint}{cause}. Fix the line, or get a fresh copy of the table.")


def excerpt(text: str) -> str:
    return f"'{text}'" if len(text) <= 60 else f"'{text[:28]}...{text[-28:]}'"


def check_fit_on_lines(names: Iterable[str]) -> None:
    """Refuse names that would not survive a round trip through a format of one tensor per line."""
    for name in names:
        if "\n" in name or "\r" in name or "\0" in name or name.startswith("\ufeff"):
            cause = "holds a line break or a control character"
        elif len(name) > limits.LINE_CHARACTERS - 64:
            cause = "is too long for a line"
        else:
            continue
        raise CalibError(f"The tensor name {excerpt(name)} {cause}. Rename the tensor, or write JSON.")


def encode(text: str) -> bytes:
    """The inverse of `decode_text`: bytes that were not UTF-8 go back as they came."""
    try:
        return text.encode("utf-8", errors="surrogateescape")
    except UnicodeEncodeError as error:
        near = excerpt(text[max(error.start - 20, 0) : error.end + 20])
        raise CalibError(f"The tensor name in {near} is not Unicode. Rename it, or write JSON.") from None
