"""Parses list files and label files, whose rows hold a file name, a label, or both."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import NamedTuple

from calib.data import titles
from calib.data.columns import HEAD_LINES, Columns, as_label, csv_rows, delimiter_in, is_number, unquoted
from calib.data.sample import Label
from calib.errors import CalibError, notify
from calib.files import PathLike, file_lines

_SEPARATORS = " \t,;\xa0"
# A name ends at its extension, else at a delimiter, else before an integer. A space before other text is not
# enough, or a missing "cat copy.png" would be read as "cat" with the label "copy.png".
_NAME_AND_LABEL = (
    re.compile(rf"(.+?(?:{'|'.join(map(re.escape, titles.SUFFIXES))})[\"']?)[{_SEPARATORS}](.+)"),
    re.compile(r"(.+)[\t,;]([^\t,;]+)"),
    re.compile(r"(.+)\s([+-]?\d+(?:\.0*)?)"),
)
# As in "cat.png,tabby, tabby cat": commas that are followed by a space belong to the label.
_NAME_AND_PHRASES = re.compile(r"[^,]+,[^,\s][^,]*(, [^,]+)+")


class Row(NamedTuple):
    """`name` and `label` are None if the row has none. If it `is_plain`, all of `text` may be one file name."""

    number: int
    text: str
    name: str | None
    label: Label
    is_plain: bool

    @property
    def is_comment(self) -> bool:
        return self.text.startswith(("#", "sep="))


class NamedRows:
    """Reads a file once: as a table if its first lines have columns, and otherwise as plain lines.

    `is_file` says whether a name exists. A line that names a file is never taken for a header or a total.
    """

    def __init__(self, path: PathLike, is_file: titles.IsFile = lambda _: False) -> None:
        self._path, self._is_file = path, is_file
        self.label_error: str | None = None
        self._name: int | None = None
        self._label: int | None = None
        lines = file_lines(path)
        head = list(islice(lines, HEAD_LINES))
        self._lines = chain(head, lines)
        self._delimiter, self._width = "", 0
        self._header_line = titles.lone_title(head, self._names_a_file)
        if delimiter := delimiter_in([line for line in head if not line.startswith("# ")], "\t,;| "):
            self._find_columns(head, delimiter)
        for number, line in enumerate(head[: self._header_line], start=1):
            if not titles.are_titles(re.split(r"[\s,;|]", line), all):
                self._report_skipped(_plain(number, line), "header")

    def __iter__(self) -> Iterator[Row]:
        if not self._width:
            lines = islice(enumerate(self._lines, start=1), self._header_line, None)
            yield from (_plain(number, line) for number, line in lines if line.strip(f'{_SEPARATORS}"\n'))
            return
        rows = csv_rows(self._lines_noting_latest(), self._delimiter, self._path)
        body = ((number, cells, self._latest) for number, cells in rows if number > self._header_line)
        for row, following in pairwise(chain(body, [None])):
            if row and not following and titles.is_totals(row[1]) and not self._names_a_file(row[2]):
                self._report_skipped(_plain(row[0], row[2]), "row of totals")
            elif row:
                yield self._row(*row)

    def _row(self, number: int, cells: list[str], line: str) -> Row:
        plain, is_pair = _plain(number, line), self._width == 2 and self._name == 0
        if len(cells) <= (self._name or 0) or (len(cells) == 1 and self._name is not None):
            return plain
        if any(cells[self._width :]):  # A name or a label holds the delimiter, and has no quotes.
            if is_pair or plain.is_comment or (self._width == 2 and self._names_a_file(line)):
                return plain
            raise CalibError(
                f"{self._path}, line {number} has {len(cells)} cells, but the rows above have {self._width}. "
                "Put quotes around a cell that holds the delimiter."
            )
        if is_pair and titles.has_names([plain.name or ""]) and not titles.has_names(cells[:1]):
            return plain
        cells += [""] * (self._width - len(cells))
        name = None if self._name is None else unquoted(cells[self._name])
        label = None if self._label is None else as_label(cells[self._label])
        return Row(number, plain.text, name, label, self._width == 2 and name is not None)

    def _names_a_file(self, line: str) -> bool:
        row = _plain(0, line)
        return self._is_file(unquoted(row.text)) or self._is_file(row.name or "")

    def _report_skipped(self, row: Row, kind: str) -> None:
        if row.text and not row.is_comment:
            notify(f"{self._path}, line {row.number} is skipped as a {kind}: {row.text[:80]}")

    def _lines_noting_latest(self) -> Iterator[str]:
        for line in self._lines:
            self._latest = line
            yield line

    def _find_columns(self, head: Sequence[str], delimiter: str) -> None:
        rows: list[tuple[int, list[str]]] = []
        with suppress(CalibError):  # The head may end inside quotes. A real error is raised when it is read.
            rows.extend(row for row in csv_rows(head, delimiter, self._path) if not titles.is_remark(row[1]))
        # A delimiter that ends every line, like any trailing space, adds no column.
        if delimiter == " " or not any(cells[-1] for _, cells in rows if len(cells) > 1):
            rows = [(number, cells if cells[-1] else cells[:-1]) for number, cells in rows]
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        width = max(widths, key=widths.__getitem__, default=0)
        full = [(number, cells) for number, cells in rows if len(cells) == width]
        place = titles.title_row([cells for _, cells in full], self._is_file)
        header_line, header = (0, []) if place is None else full[place]
        if any(self._names_a_file(line) or titles.has_names(line.split()) for line in head[:header_line]):
            header_line, header = 0, []
        header_line = header_line or self._header_line
        body = [cells for number, cells in full if number > header_line]
        if body[1:] and titles.is_totals(body[-1]):
            body.pop()
        if not body:
            return
        columns = Columns(header, body)
        name = titles.name_column(columns, self._is_file)
        if name is None and not (header and (not header[0] or columns.has_label_title)):
            return
        if not header and self._are_plain(head[header_line:][:8], columns, name, is_even=len(widths) == 1):
            return
        is_label_first = width == 2 and name == 1 and all(map(is_number, columns.cells(0)))
        has_header = titles.are_titles(header) and header[0].isidentifier()
        if titles.are_titles(header, all) and min(widths) < width:  # "file name label" heads two columns.
            has_header = False
        if delimiter == " " and not (is_label_first or has_header):  # Names may hold spaces.
            return
        self._delimiter, self._width, self._header_line, self._name = delimiter, width, header_line, name
        self._label, self.label_error = columns.label_column([] if name is None else [name], self._path)

    def _are_plain(self, lines: Sequence[str], columns: Columns, name: int | None, *, is_even: bool) -> bool:
        """Whether apparent columns are only commas inside names or labels, as in ImageNet's class names."""
        numeric = [all(map(is_number, columns.cells(column))) for column in range(len(columns))]
        if (not is_even and not numeric[1]) or (name and len(columns) > 2 and not numeric[0]):
            return True
        if name == 0 and not numeric[1] and all(map(_NAME_AND_PHRASES.fullmatch, lines)):
            return True
        return any(self._names_a_file(line) if name else self._is_file(line.strip()) for line in lines)


def _plain(number: int, line: str) -> Row:
    text = line.strip().strip(_SEPARATORS)
    found = next(filter(None, (pattern.fullmatch(text) for pattern in _NAME_AND_LABEL)), None)
    if not found:
        return Row(number, text, None, None, True)
    name, label = found[1].rstrip(_SEPARATORS), found[2].lstrip(_SEPARATORS)
    return Row(number, text, unquoted(name), as_label(label), True)
