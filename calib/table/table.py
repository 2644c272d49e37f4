"""`Table`: the scale of every tensor, and the header that names a TensorRT version and calibrator."""

import os
from collections.abc import Collection, ItemsView, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from calib.errors import CalibError, notify
from calib.files import PathLike, first_bytes, is_onnx_file, read_bytes
from calib.outputs import Kind, write_file
from calib.table.formats.contents import Contents
from calib.table.formats.detect import has_signature, read_any, size_limit, writer_for
from calib.table.formats.lines import is_plain_cache
from calib.table.header import DEFAULT_VERSION, LEGACY, dotted, make_header, parse_header
from calib.table.scale import float32, is_usable, range_of, scale_of, to_hex
from calib.text import counted, notebook_html, some

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_HEADER = make_header()


@dataclass(frozen=True)
class Origin:
    """What a table remembers of the file that it was read from."""

    source: str = ""
    format: str = "tensorrt"
    has_header: bool = True
    repeats: Mapping[str, list[float]] = field(default_factory=dict)
    losses: Sequence[str] = ()
    verbatim: bytes | None = None


class Table(Mapping[str, float]):
    """A calibration table (TensorRT's calibration cache): an immutable mapping from tensor names to scales.

    Two tables are equal if their headers and the bits of their scales are.

    Args:
        scales: Each tensor's scale, which is its range divided by 127. It is rounded to float32.
        header: The first line of the cache, which names the TensorRT version and the calibrator.

    Example:
        calib.Table.read("old.cache").with_ranges({"input": 1.0}).with_header("8.6.1").write("new.cache")
    """

    def __init__(self, scales: Mapping[str, float], header: str = DEFAULT_HEADER) -> None:
        parse_header(header)
        self._scales = {str(name): float32(float(scale)) for name, scale in scales.items()}
        self._header = header
        self._origin = Origin()

    @classmethod
    def read(cls, path: PathLike) -> "Table":
        """Returns the table in the file at `path`, whose format is detected from its content."""
        data = read_bytes(path, size_limit(first_bytes(path, 2)))
        return cls._parse(data, str(path), Path(path).parent)

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "table") -> "Table":
        """Returns the table in `data`, in any format that `read` takes. Errors call it `source`."""
        return cls._parse(bytes(data), source)

    @classmethod
    def _parse(cls, data: bytes, source: str, folder: Path | None = None) -> "Table":
        format, contents = read_any(data, source, folder)
        table = cls({}, contents.header or DEFAULT_HEADER)
        table._scales = dict(contents.entries)
        table._origin = Origin(
            source=source,
            format=format,
            has_header=contents.header is not None,
            repeats=_repeats(contents) if len(table) < len(contents.entries) else {},
            losses=contents.losses,
            verbatim=data if format == "tensorrt" and is_plain_cache(data, table.header) else None,
        )
        repeats = table._origin.repeats
        if conflicting := [name for name, scales in repeats.items() if len(set(map(to_hex, scales))) > 1]:
            notify(f"{source} has several scales for {some(conflicting, 3)}, and the last is used.")
        return table

    @property
    def header(self) -> str:
        """The first line of the table in TensorRT's format."""
        return self._header

    def to_bytes(self, format: str = "tensorrt") -> bytes:
        """Returns the file's content in `format`, as for `write`. An unchanged cache keeps its exact bytes."""
        if format == "tensorrt" and self._origin.verbatim:
            return self._origin.verbatim
        return writer_for(format)(self._scales, self._header)

    def write(self, path: PathLike, format: str = "tensorrt") -> None:
        """Write `path` atomically. `format` is tensorrt, json, csv, ranges, ort-json, ort-cache or ort-flatbuffers."""
        write_table(path, self.to_bytes(format), self)

    def with_header(self, trt_version: str | None = None, algorithm: str | None = None) -> "Table":
        """Returns a copy with another `trt_version`, such as "8.6.1", or `algorithm`, such as "minmax"."""
        if trt_version is None and algorithm is None:
            return self
        old = parse_header(self._header)
        if algorithm is None and old.algorithm == LEGACY:
            raise CalibError("A legacy header holds no TensorRT version. Give an algorithm too.")
        if trt_version is None:
            trt_version = dotted(old.version) if old.version else DEFAULT_VERSION
        algorithm = old.algorithm if algorithm is None else algorithm
        return Table(self._scales, make_header(trt_version, algorithm))

    def with_ranges(self, ranges: Mapping[str, float]) -> "Table":
        """Returns a copy with these `ranges`, given by tensor name. A new name adds a tensor."""
        scales = {name: scale_of(float(range_)) for name, range_ in ranges.items()}
        for name, scale in scales.items():
            if not is_usable(scale):
                raise CalibError(
                    f"'{name}' cannot have the range {ranges[name]}. Give a finite range above 0."
                )
        return Table(self._scales | scales, self._header) if scales else self

    def to_frame(self) -> "pd.DataFrame":
        """Returns one row per tensor, with the columns name, hex, scale and range."""
        import pandas as pd

        rows = [(name, to_hex(scale), scale, range_of(scale)) for name, scale in self._scales.items()]
        return pd.DataFrame(rows, columns=["name", "hex", "scale", "range"])

    def __getitem__(self, name: str) -> float:
        return self._scales[name]

    def __contains__(self, name: object) -> bool:
        return name in self._scales

    def items(self) -> ItemsView[str, float]:
        return self._scales.items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._scales)

    def __len__(self) -> int:
        return len(self._scales)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Table):
            return super().__eq__(other)
        return (self._header, self._bits()) == (other._header, other._bits())

    def __repr__(self) -> str:
        return f"<Table of {counted(len(self), 'tensor')}, {self._header}>"

    def _repr_html_(self) -> str:
        return notebook_html(f"{counted(len(self), 'tensor')}, {self._header}", self.to_frame())

    def _bits(self) -> dict[str, str]:
        return {name: to_hex(scale) for name, scale in self._scales.items()}


def as_table(table: Table | PathLike) -> Table:
    if isinstance(table, Table):
        return table
    if isinstance(table, str | os.PathLike):
        return Table.read(table)
    raise CalibError(
        f"Expected a table or its path, not {type(table).__name__}. "
        "Make one with calib.Table(scales) or statistics.table()."
    )


def origin_of(table: Table) -> Origin:
    return table._origin


def _is_table(path: Path) -> bool:
    return has_signature(first_bytes(path, 1024))


TABLE = Kind("table", _is_table)


def write_table(path: PathLike, data: bytes, names: Collection[str]) -> None:
    """A list of labels can read as a table of ranges, so a file of that form must share a tensor to be replaced."""

    def is_earlier_table(old: Path) -> bool:
        with suppress(CalibError):
            return _is_table(old) or (
                not is_onnx_file(old) and any(name in names for name in Table.read(old))
            )
        return False

    write_file(path, data, Kind(TABLE.name, is_earlier_table))


def _repeats(contents: Contents) -> dict[str, list[float]]:
    scales: dict[str, list[float]] = {}
    for name, scale in contents.entries:
        scales.setdefault(name, []).append(scale)
    return {name: found for name, found in scales.items() if len(found) > 1}
