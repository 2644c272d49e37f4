"""The one reader of lists, label files and text CSVs: their delimiter, their header and their columns."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from calib.data.arrays import ARRAY_SUFFIXES
from calib.data.images import IMAGE_SUFFIXES
from calib.data.sample import Label
from calib.errors import CalibError, notify, option
from calib.files import PathLike, file_lines
from calib.text import some

KINDS_READ = (
    "calib reads images such as JPEG, PNG and PPM, .npy and .npz arrays, lists of those, and plain text or CSV "
    "with a tokenizer. Convert other data to one of them, and pipe a video's frames in with ffmpeg."
)
SUFFIXES = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)
# Matches up to the end of the first file name in a text.
FILE_NAME = re.compile(rf"(?i:.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))[\"']?(?![\w./\\-])")

# The columns are inferred from so many rows, and the header is among the first few.
_HEAD, _TOP = 200, 12
_LABEL_TITLE = re.compile(
    r"(true|gt|gold)?(label|class|target|category|y|groundtruth|gt)(s|es)?(id|idx|index|name|num)?"
)
_INDEX_TITLE = re.compile(r"|unnamed\d+|index|idx|id|no|nr|row|level\d+")
# JSON, a web page and a Git LFS pointer would otherwise pass for sentences.
_NOT_DATA = re.compile(r'\s*((\[\s*)*\{\s*"|(?i:<!doctype html|<html)|version https://git-lfs)')

# Says whether a `title_key` is one that the caller looks for.
IsTitle = Callable[[str], object]


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, each by its title or by its number from 1."""

    data: tuple[str, ...] = ()
    label: str | None = None

    @classmethod
    def of(cls, data: str | int | Sequence[str | int], label: str | int | None) -> "Columns":
        names = [data] if isinstance(data, str | int) else data
        return cls(tuple(map(str, names)), None if label is None else str(label))

    @property
    def keys(self) -> set[str]:
        return {title_key(name) for name in (*self.data, self.label) if name and not name.isdecimal()}


UNNAMED = Columns()


class Row(NamedTuple):
    """`cells` ends at the last one that is filled."""

    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    """The rows below the header, without blank ones. `titles` is empty where there is no header."""

    path: PathLike
    titles: Sequence[str]
    rows: Sequence[Row]

    @classmethod
    def parse(
        cls,
        path: PathLike,
        lines: Sequence[str],
        delimiter: str | None,
        is_title: IsTitle,
        is_sample: Callable[[Row], bool] = lambda _: False,
    ) -> "Sheet":
        """A row that `is_sample` is never taken for the header, or for a title above it."""
        rows = _rows(lines, delimiter, path)
        top = next((place for place, row in enumerate(rows[:_TOP]) if is_sample(row)), _TOP)
        counts = [_usual_titles(row.cells, is_title) for row in rows[:top]]
        usual = counts.index(max(counts)) if any(counts) else None
        if (header := _unusual_header(rows, top) if usual is None else usual) is None:
            return cls(path, (), rows)
        for row in rows[: header + (usual is None)]:
            notify(f"{path}, line {row.number} is skipped as a heading: {some(row.cells)[:80]}")
        # Files that were joined repeat their header.
        titles = rows[header].cells
        body = [row for row in rows[header + 1 :] if row.cells != titles]
        is_heading = usual is None and body and len(titles) < min(len(row.cells) for row in body)
        return cls(path, () if is_heading else titles, body)

    @cached_property
    def width(self) -> int:
        widths = Counter(len(row.cells) for row in self.rows[:_HEAD])
        return len(self.titles) or max(widths, key=lambda width: (widths[width], width), default=0)

    @property
    def wider_row(self) -> Row | None:
        return next((row for row in self.rows if len(row.cells) > self.width), None)

    def check_widths(self, hint: str = "") -> None:
        """A row may lack its last cells, but one with too many has its cells in the wrong columns."""
        if row := self.wider_row:
            raise CalibError(
                f"{self.path}, line {row.number} has {len(row.cells)} cells, but the table has {self.width}. "
                f"Put quotes around a cell that holds the delimiter. {hint}".rstrip()
            )

    def cells(self, column: int) -> list[str]:
        """The first filled ones."""
        return [cell for row in self.rows[:_HEAD] if (cell := row.cell(column))]

    def key(self, column: int) -> str:
        return title_key(self.titles[column]) if self.titles else ""

    def column(self, name: str) -> int:
        for wanted, titles in (name, self.titles), (title_key(name), list(map(title_key, self.titles))):
            if wanted and titles.count(wanted) == 1:
                return titles.index(wanted)
        if name.isdecimal() and 0 < int(name) <= self.width:
            return int(name) - 1
        raise CalibError(f"{self.path} has no single column '{name}'. {self._listed}")

    def is_label(self, column: int) -> bool:
        return bool(_LABEL_TITLE.fullmatch(self.key(column)))

    def is_index(self, column: int) -> bool:
        """Whether it numbers the rows, as pandas does. After a shuffle, only the title tells."""
        cells = self.cells(column)
        if not all(cell.isdecimal() for cell in cells):
            return False
        if self.titles:
            return bool(_INDEX_TITLE.fullmatch(self.key(column)))
        return column == 0 and self.width > 2 and len(set(cells)) == len(cells)

    def label_column(self, taken: Sequence[int], name: str | None) -> tuple[int | None, str | None]:
        """The named column, the one with a usual title or the only one left. Else a message, for when it matters."""
        if name is not None:
            try:
                return self.column(name), None
            except CalibError as error:  # It may be meant for a label file.
                return None, str(error)
        left = [column for column in range(self.width) if column not in taken and self.cells(column)]
        if len(left) == 1 and taken and left[0] > max(taken) and self.key(left[0]) == "index":
            return left[0], None  # In `file,index`, the index is a class's.
        left = [each for each in left if not self.is_index(each) and not has_file_name(self.cells(each)[0])]
        titled = [column for column in left if self.is_label(column)]
        numbered = [column for column in titled if all(map(is_number, self.cells(column)))]
        best = numbered or titled or left
        if len(best) > 1:
            return None, str(self.unclear("the labels", option("label_column")))
        return best[0] if best else None, None

    def unclear(self, what: str, remedy: str) -> CalibError:
        return CalibError(
            f"{self.path}: it is not clear which column holds {what}. {self._listed} Name it with {remedy}."
        )

    @property
    def _listed(self) -> str:
        if self.titles or not self.rows:
            return f"Its columns are {some(self.titles, 20)}."
        first = [cell[:40] for cell in self.rows[0].cells]
        return f"Its columns go by their numbers from 1, and begin with {some(first, 20)}."


def lines_of(path: PathLike) -> list[str]:
    lines = list(file_lines(path))
    if _NOT_DATA.match("".join(lines[:_TOP])):
        raise CalibError(f"{path} holds JSON, a web page or a Git LFS pointer. {KINDS_READ}")
    return lines


def delimiter_in(lines: Sequence[str], is_title: IsTitle) -> str | None:
    """The one that splits a header into usual titles, or else most rows alike. `csv.Sniffer` trips over headings."""
    head = [line for line in lines[:_HEAD] if line.strip()]
    if head and (stated := _stated_delimiter(head[0])):
        return stated

    def score(delimiter: str) -> tuple[int, int]:
        with suppress(csv.Error, ValueError):
            rows = [
                row for row in csv.reader(head, delimiter=delimiter, skipinitialspace=True) if len(row) > 1
            ]
            titles = max(_usual_titles(row, is_title) for row in rows[:_TOP])
            return titles, max(Counter(map(len, rows)).values())
        return 0, 0

    best = max("\t;,|", key=score)  # The earliest wins a tie, as between `;` and a decimal comma.
    titles, alike = score(best)
    if titles or (2 * alike > len(head) and not _usual_titles(head[:1], is_title)):
        return best
    return None


def title_key(title: str) -> str:
    """`Class ID`, `class_id` and `ClassId` are one title."""
    return re.sub(r"[\W_]", "", title).lower()


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?", text))


def has_file_name(text: str) -> bool:
    return bool(FILE_NAME.match(text))


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def as_label(text: str) -> Label:
    text = unquoted(text.strip())
    try:
        number = float(re.sub(r",(0{1,2})\Z", r".\1", text))
    except ValueError:
        return text or None
    return int(number) if number.is_integer() and "_" not in text else text


def _stated_delimiter(line: str) -> str | None:
    """Excel reads a first line such as `sep=;`."""
    return stated[1] if (stated := re.fullmatch(r'"?sep=([\t;,|])"?\s*', line)) else None


def _rows(lines: Sequence[str], delimiter: str | None, path: PathLike) -> list[Row]:
    if delimiter is None:
        return [Row(number, [line.strip()]) for number, line in enumerate(lines, start=1) if line.strip()]
    if lines and _stated_delimiter(lines[0]):
        lines = ["", *lines[1:]]
    if delimiter != "\t":
        return _split(lines, delimiter, path, quoted=True)
    # GLUE's TSV files hold bare quotes, so a quote is plain text wherever the rows are whole without it.
    bare = _split(lines, delimiter, path, quoted=False)
    with suppress(CalibError):
        quoted = _split(lines, delimiter, path, quoted=True)
        if len(quoted) == len(bare) or len({len(row.cells) for row in bare}) > 1:
            return quoted
    return bare


def _split(lines: Sequence[str], delimiter: str, path: PathLike, *, quoted: bool) -> list[Row]:
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows, number = [], 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise CalibError(f"{path}, line {number} is not CSV ({error}). Check its quotes.") from None
    return rows


def _usual_titles(cells: Sequence[str], is_title: IsTitle) -> int:
    """How many of the cells are usual titles, if all of them could be titles. `y` may as well be a label."""
    if any(is_number(cell.strip()) or has_file_name(cell) or len(cell.split()) > 4 for cell in cells):
        return 0

    def is_usual(title: str) -> bool:
        key = title_key(title)
        return bool(key and (is_title(key) or (key != "y" and _LABEL_TITLE.fullmatch(key))))

    # A plain list has both its titles in one cell, as in `file label`.
    return sum(is_usual(cell) or all(map(is_usual, cell.split() or [""])) for cell in cells)


def _unusual_header(rows: Sequence[Row], top: int) -> int | None:
    """The place of a row that has words above a column of numbers or file names, or has pandas' numbers."""

    def is_value(cell: str) -> bool:
        return is_number(cell) or has_file_name(cell)

    if top and len(rows) > 1:
        numbers = [str(number) for number in range(len(rows[0].cells))]
        if rows[0].cells == ["", *numbers[:-1]] or (
            rows[0].cells == numbers and not all(map(is_number, rows[1].cells))
        ):
            return 0
    first = next((place for place, row in enumerate(rows[: top + 1]) if any(map(is_value, row.cells))), 0)
    body = rows[first:_HEAD]
    for column, title in enumerate(rows[first - 1].cells if first else ()):
        if title and 2 * sum(is_value(row.cell(column)) for row in body) > len(body):
            return first - 1
    return None
