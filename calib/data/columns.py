"""CSV and TSV files from pandas and spreadsheets: their delimiter, header and label column."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from calib.data.sample import Label
from calib.errors import CalibError
from calib.files import PathLike
from calib.text import some

# The columns are inferred from this many lines.
HEAD_LINES = 200

_LABEL_TITLE = re.compile(
    r"(true|gt|gold)?(label|class|target|category|y|groundtruth|gt)(s|es)?(id|idx|index|name|num)?"
)
_INDEX_TITLE = re.compile(r"|unnamed\d+|index|idx|id|no|nr|row|level\d+")


@dataclass(frozen=True)
class Columns:
    """`titles` is empty where the table has none. `rows` are its first ones, and all are equally long."""

    titles: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __len__(self) -> int:
        return len(self.rows[0])

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if row[column]]

    def key(self, column: int) -> str:
        return title_key(self.titles[column]) if self.titles else ""

    def listed(self) -> str:
        return some(self.titles, 20) if self.titles else f"untitled, and begin with {some(self.rows[0], 20)}"

    def is_label(self, column: int) -> bool:
        return is_label_title(self.key(column))

    @property
    def has_label_title(self) -> bool:
        return any(map(is_label_title, self.titles))

    def is_index(self, column: int) -> bool:
        """Whether it numbers the rows, as pandas does. After a shuffle, only the title tells."""
        cells = self.cells(column)
        if not all(cell.isdecimal() for cell in cells):
            return False
        if self.titles:
            return bool(_INDEX_TITLE.fullmatch(self.key(column)))
        return column == 0 and len(self) > 2 and len(set(cells)) == len(cells)

    def label_column(self, taken: Sequence[int], source: PathLike) -> tuple[int | None, str | None]:
        """The only remaining column, or the one with a usual title, preferring numbers. Else an error message."""
        left = [column for column in range(len(self)) if column not in taken and self.cells(column)]
        # In `file,index`, the index is a class's.
        if len(left) == 1 and taken and left[0] > max(taken) and self.key(left[0]):
            return left[0], None
        left = [column for column in left if not self.is_index(column)]
        titled = [column for column in left if self.is_label(column)]
        numbered = [column for column in titled if all(map(is_number, self.cells(column)))]
        best = numbered or titled or left
        if len(best) > 1:
            return None, (
                f"{source} has several columns that could be the label. Its columns are {self.listed()}. "
                "Rename the label column to 'label', and remove other columns with a title like it."
            )
        return best[0] if best else None, None


def delimiter_in(lines: Sequence[str], choices: str = "\t,;|") -> str | None:
    """The delimiter that gives most rows the same number of cells. `csv.Sniffer` trips over titles and stray rows."""

    def score(delimiter: str) -> int:
        with suppress(csv.Error, ValueError):
            rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))]
            width, alike = max(Counter(map(len, rows)).items(), key=lambda entry: entry[::-1])
            if width > 1:
                return alike
        return 0

    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])) and stated[1] in choices:
        return stated[1]
    best = max(choices, key=score)  # The earliest wins a tie.
    return best if score(best) else None


def csv_rows(
    lines: Iterable[str], delimiter: str, source: PathLike, *, quoted: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The non-empty rows, each with the number of its first line."""
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise CalibError(f"{source}, line {number} is not CSV ({error}). Check its quotes.") from None


def title_key(title: str) -> str:
    """`Class ID`, `class_id` and `ClassId` are one title."""
    return re.sub(r"[\W_]", "", title).lower()


def is_label_title(title: str) -> bool:
    return bool(_LABEL_TITLE.fullmatch(title_key(title)))


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?", text))


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def as_label(text: str) -> Label:
    text = unquoted(text.strip())
    try:
        number = float(re.sub(r",(0{1,2})\Z", r".\1", text))
    except ValueError:
        return text or None
    return int(number) if number.is_integer() and "_" not in text else text
