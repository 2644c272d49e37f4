"""Decimal ranges, one per line: `name:range` in TensorRT's samples, and `name range` in ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import dataclass

from calib.table.formats import contents
from calib.table.formats.contents import NUMBER, ORT_DROPS_THE_SIGN, Contents, damaged, encode, excerpt
from calib.table.scale import range_text, scale_of


@dataclass(frozen=True)
class RangeLines:
    separator: str
    losses: tuple[str, ...] = ()

    def fits(self, line: str) -> bool:
        _, separator, value = line.rpartition(self.separator)
        return bool(separator and NUMBER.fullmatch(value.lstrip()))

    def read(self, text: str, source: str) -> Contents:
        entries = []
        for number, line in contents.table_lines(text, source):
            if not self.fits(line):
                cause = f"{excerpt(line)} is not of the form 'name{self.separator}2.5', as the others are"
                raise damaged(source, number, line, cause)
            name, _, value = line.rpartition(self.separator)
            entries.append((name, scale_of(float(value.lstrip()))))
        return Contents(entries, losses=self.losses)

    def write(self, scales: Mapping[str, float], header: str) -> bytes:
        contents.check_fit_on_lines(scales)
        return encode("".join(f"{name}{self.separator}{range_text(scales[name])}\n" for name in scales))


RANGES = RangeLines(":")
ORT_CACHE = RangeLines(" ", (ORT_DROPS_THE_SIGN,))
