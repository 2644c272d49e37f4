"""List files and label files, whose rows hold a file name, a label, or both."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from calib.data.sample import Label
from calib.data.sheet import (
    FILE_NAME,
    KINDS_READ,
    SUFFIXES,
    Columns,
    Row,
    Sheet,
    as_label,
    delimiter_in,
    has_file_name,
    lines_of,
    unquoted,
)
from calib.errors import CalibError, option
from calib.files import PathLike

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")

_NAME_TITLE = re.compile(r"(image|img|file|f|photo|picture|sample)?s?(file)?(name|path|id)?s?")
_SEPARATORS = " \t,;\xa0"
# A name ends at its extension, else at a delimiter, else before an integer. A space before other text is not
# enough, or a missing "cat copy.png" would be read as "cat" with the label "copy.png".
_NAME_AND_LABEL = (
    re.compile(rf"({FILE_NAME.pattern})[{_SEPARATORS}](.+)"),
    re.compile(r"(.+)[\t,;]([^\t,;]+)"),
    re.compile(r"(.+)\s([+-]?\d+(?:\.0*)?)"),
)
_ENDINGS = ("", *SUFFIXES, *(suffix.upper() for suffix in SUFFIXES))


class Entry(NamedTuple):
    """`whole` is all of a plain line, which may be one name or one label. It is empty for a row of a table."""

    number: int
    name: str
    label: Label
    whole: str = ""


def read_entries(
    path: PathLike, columns: Columns, is_file: Callable[[str], object] = lambda _: False
) -> tuple[list[Entry], str | None]:
    """A file's rows, and the error to raise if their labels are needed but ambiguous."""

    def is_title(key: str) -> bool:
        return key in columns.keys or bool(_NAME_TITLE.fullmatch(key))

    def names_a_file(line: str) -> bool:
        entry = _plain(0, line)
        return bool(is_file(entry.whole) or is_file(entry.name))

    def is_sample(row: Row) -> bool:
        return names_a_file(lines[row.number - 1]) or bool(is_file(row.cells[0]))

    lines = ["" if _is_comment(line) and not names_a_file(line) else line for line in lines_of(path)]
    delimiter = delimiter_in(lines, is_title) or (" " if _has_spaced_columns(lines) else None)
    sheet = Sheet.parse(path, lines, delimiter, is_title, is_sample)
    name = sheet.column(columns.data[0]) if columns.data else _name_column(sheet, is_file)
    label, error = sheet.label_column([] if name is None else [name], columns.label)
    # Plain lines put no quotes around a name or a label that holds the delimiter.
    is_plain = sheet.width < 2 or (name == 0 and (sheet.width == 2 or (not sheet.titles and sheet.wider_row)))
    if name and not sheet.titles and not columns.data:
        is_plain = all(names_a_file(lines[row.number - 1]) for row in sheet.rows[:8])
    if is_plain:
        entries = [_pair(row, lines[row.number - 1]) for row in sheet.rows]
        return [entry for entry in entries if entry.whole], error if columns.label else None
    sheet.check_widths()
    return [
        Entry(
            row.number,
            "" if name is None else unquoted(row.cell(name)),
            None if label is None else as_label(row.cell(label)),
        )
        for row in sheet.rows
    ], error


class ListFile:
    """Names are looked up beside the list, then in each data folder, then in the working directory."""

    def __init__(self, path: Path, datadirs: Sequence[PathLike], columns: Columns) -> None:
        self._path = path
        self._folders = list(dict.fromkeys([path.parent, *map(Path, datadirs), Path()]))
        # Any file that is no image or array ends up here, so one that names no file may not be a list at all.
        other_kind = CalibError(f"{path} is not a kind of file that calib reads as data. {KINDS_READ}")
        is_list = path.suffix.lower() in LIST_SUFFIXES
        if len(columns.data) > 1:
            raise CalibError(f"A list has one column of file names. Name only that with {option('column')}.")
        try:
            self._entries, self.label_error = read_entries(path, columns, self._find)
        except CalibError:
            if is_list:
                raise
            raise other_kind from None
        head = self._entries[:20]
        if not any(has_file_name(entry.whole or entry.name) or self._found(entry) for entry in head):
            if not is_list:
                raise other_kind
            if 2 * sum((entry.whole or entry.name).count(" ") > 2 for entry in head) > len(head):
                raise CalibError(
                    f"{path} holds sentences, not the names of files. To calibrate on text, give the model's "
                    f"tokenizer.json with {option('tokenizer')}."
                )

    def entries(self, reject: Callable[[CalibError], None]) -> Iterator[tuple[str, Label]]:
        places = " or ".join(repr(str(folder)) for folder in self._folders)
        remedy = f"Fix the line, name its folder with {option('datadir')}, or pass {option('skip_bad')}."
        for entry in self._entries:
            if found := self._found(entry):
                yield found
            else:
                name = entry.name if has_file_name(entry.name) else entry.whole or entry.name
                where = f"{self._path}, line {entry.number}"
                cause = f"there is no file '{name}' in {places}" if name else "the file's name is missing"
                reject(CalibError(f"{where}: {cause}. {remedy}"))

    def _found(self, entry: Entry) -> tuple[str, Label] | None:
        """A name may hold spaces and commas, so a plain line is tried as one name first."""
        readings = [(entry.whole, None), (entry.name, entry.label)]
        if has_file_name(entry.name) and not entry.whole.lower().endswith(SUFFIXES):
            readings.reverse()  # Failed look-ups are slow.
        return next(((file, label) for name, label in readings if (file := self._find(name))), None)

    def _find(self, name: str) -> str | None:
        posix = name.replace("\\", "/")
        # macOS and other systems spell accents differently.
        spellings = [name, posix, normalize("NFC", posix), normalize("NFD", posix)]
        for spelling in dict.fromkeys(spellings) if name else ():
            for folder in self._folders:
                for ending in _ENDINGS:
                    # Unlike Path.is_file, this answers False for a name too long to exist.
                    if os.path.isfile(candidate := os.path.join(folder, spelling + ending)):  # noqa: PTH113, PTH118
                        return str(Path(candidate))
        return None


def _is_comment(line: str) -> bool:
    """A spreadsheet's header may begin with `#,`, and so may a name with `#1`."""
    return bool(re.match(r"\s*#(?![,;|\t]|\S*\d)", line))


def _has_spaced_columns(lines: Sequence[str]) -> bool:
    """Names and labels may hold spaces, so those divide columns only in `3 cat.png`, or under `file label split`."""
    first = next(filter(None, map(str.split, lines)), [])
    if len(first) == 2:
        return first[0].isdecimal() and first[1].lower().endswith(SUFFIXES)
    are_name_titles = [bool(_NAME_TITLE.fullmatch(word.lower())) for word in first]
    return len(first) > 2 and sum(are_name_titles) == 1 and "label" in first


def _name_column(sheet: Sheet, is_file: Callable[[str], object]) -> int | None:
    """The column that names files. A label file may have none."""
    if sheet.width < 2:
        return None
    left = [each for each in range(sheet.width) if sheet.cells(each) and not sheet.is_label(each)]
    titled = [each for each in left if sheet.key(each) and _NAME_TITLE.fullmatch(sheet.key(each))]
    left = [each for each in left if each in titled or not sheet.is_index(each)]
    existing = [each for each in left if any(map(is_file, sheet.cells(each)[:20]))]
    named = [each for each in left if any(map(has_file_name, sheet.cells(each)[:20]))]
    found = left
    for fitting in (named, existing, titled):
        found = [each for each in found if each in fitting] or found
    if not (existing or named or titled):
        # The first column holds the names, unless it is the only one and so holds the labels.
        has_labels = len(left) > 1 or any(map(sheet.is_label, range(sheet.width)))
        return left[0] if left and has_labels else None
    if len(found) > 1 and (sheet.titles or named):
        raise sheet.unclear("the file names", option("column"))
    return found[0]


def _pair(row: Row, line: str) -> Entry:
    entry = _plain(row.number, line)
    if len(row.cells) == 2 and (row.cells[0].lower().endswith(SUFFIXES) or not has_file_name(line)):
        return entry._replace(name=unquoted(row.cells[0]), label=as_label(row.cells[1]))
    return entry


def _plain(number: int, line: str) -> Entry:
    text = line.strip().strip(_SEPARATORS)
    if found := next(filter(None, (pattern.fullmatch(text) for pattern in _NAME_AND_LABEL)), None):
        name, label = unquoted(found[1].rstrip(_SEPARATORS)), as_label(found[2].lstrip(_SEPARATORS))
        return Entry(number, name, label, unquoted(text))
    return Entry(number, "", None, unquoted(text))
