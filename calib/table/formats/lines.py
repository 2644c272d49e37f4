"""Tables of one tensor per line: TensorRT's calibration cache, and two lists of decimal ranges.

A cache has a header, then `name: 3c010a14`. TensorRT's samples write `name:2.5`, and ONNX Runtime `name 2.5`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from calib.table.formats.contents import (
    NUMBER,
    ORT_DROPS_THE_SIGN,
    Contents,
    check_fit_on_lines,
    damaged,
    encode,
    excerpt,
    table_lines,
)
from calib.table.header import is_header, make_header
from calib.table.scale import from_hex, range_text, scale_of, to_hex

_HEX = re.compile(r"[0-9a-fA-F]{1,8}")
# TensorRT pads nothing, so only a missing line ending distinguishes a truncated `3c010a14` from `3c01`.
_CUT_VALUE = re.compile(r": [34][0-9a-fA-F]{0,6}\Z")


def read_cache(text: str, source: str) -> Contents:
    lines = table_lines(text, source)
    number, header = next(lines, (1, ""))
    if not is_header(header := header.strip()):
        raise damaged(source, number, header, f"{excerpt(header)} is not a header such as {make_header()}")
    entries = []
    for number, line in lines:
        name, separator, digits = line.rpartition(": ")
        if not (separator and _HEX.fullmatch(digits := digits.lstrip())):
            raise damaged(source, number, line, _fault(line))
        entries.append((name, from_hex(digits)))
    if _CUT_VALUE.search(text[-10:]):
        raise damaged(source, number, "", "the file ends in the middle of a scale, so it was cut off")
    return Contents(entries, header)


def write_cache(scales: Mapping[str, float], header: str) -> bytes:
    check_fit_on_lines(scales)
    return encode("".join([f"{header}\n", *(f"{name}: {to_hex(scale)}\n" for name, scale in scales.items())]))


def is_plain_cache(data: bytes, header: str) -> bool:
    """Whether the file starts as TensorRT starts it: not with a byte order mark, a blank or UTF-16."""
    return data.startswith((f"{header}\n".encode(), f"{header}\r\n".encode())) or data == header.encode()


def _fault(line: str) -> str:
    _, separator, value = line.rpartition(": ")
    if is_header(line):
        return "is a second header, as if two tables were joined"
    if line.endswith(":"):
        return f"{excerpt(line[:-1])} has no scale"
    if not separator:
        return f"{excerpt(line)} is not of the form 'name: hex'"
    if re.fullmatch(r"[0-9a-fA-F]+", value):
        return f"{excerpt(value)} has {len(value)} hex digits, and a float32 has at most 8"
    return f"{excerpt(value)} is not a scale in hex, such as 3c010a14"


@dataclass(frozen=True)
class RangeLines:
    separator: str
    losses: tuple[str, ...] = ()

    def fits(self, line: str) -> bool:
        _, separator, value = line.rpartition(self.separator)
        return bool(separator and NUMBER.fullmatch(value.lstrip()))

    def read(self, text: str, source: str) -> Contents:
        entries = []
        for number, line in table_lines(text, source):
            if not self.fits(line):
                cause = f"{excerpt(line)} is not of the form 'name{self.separator}2.5', as the others are"
                raise damaged(source, number, line, cause)
            name, _, value = line.rpartition(self.separator)
            entries.append((name, scale_of(float(value.lstrip()))))
        return Contents(entries, losses=self.losses)

    def write(self, scales: Mapping[str, float], header: str) -> bytes:
        check_fit_on_lines(scales)
        return encode("".join(f"{name}{self.separator}{range_text(scales[name])}\n" for name in scales))


RANGES = RangeLines(":")
ORT_CACHE = RangeLines(" ", (ORT_DROPS_THE_SIGN,))
