"""Parses a text file: one sentence per line, or a table with a column of text and perhaps one of labels."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from calib.data.columns import HEAD_LINES, Columns, as_label, csv_rows, delimiter_in, is_number, title_key
from calib.data.other_kinds import kind_of
from calib.data.sample import Label
from calib.data.tokens import Text
from calib.errors import CalibError
from calib.files import file_lines, reading

_TEXT_TITLES = (
    *(("texta", "textb"), ("text1", "text2"), ("sentence1", "sentence2"), ("question1", "question2")),
    *(("1string", "2string"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "context")),
    *(("question", "passage"), ("query", "passage")),
    *zip(("text", "texta", "sentence", "content", "review", "question", "query", "prompt"), strict=True),
)


class Line(NamedTuple):
    number: int
    text: Text
    label: Label = None


def read_texts(path: Path) -> tuple[list[Line], str | None]:
    """The file's texts, and the error to raise if their labels are needed but ambiguous."""
    if path.is_dir():
        raise CalibError(f"{path} is a folder, and --tokenizer takes text files. Give the files in it.")
    if path.is_file():
        with reading(path) as file:
            if kind := kind_of(path, file.read(64)):
                raise CalibError(f"{path} {kind}")
    lines = list(file_lines(path))
    filled = [line for line in lines[:HEAD_LINES] if line.strip()]
    if path.suffix.lower() == ".csv":
        delimiter = delimiter_in(filled) or ","
    elif path.suffix.lower() == ".tsv" or (filled and all("\t" in line.strip() for line in filled)):
        delimiter = "\t"
    else:
        return [
            Line(number, (line.strip(),)) for number, line in enumerate(lines, start=1) if line.strip()
        ], None
    return _from_table(_table(lines, delimiter, path), path)


def _from_table(rows: list[tuple[int, list[str]]], path: Path) -> tuple[list[Line], str | None]:
    head = [cells for _, cells in rows[:HEAD_LINES]]
    has_titles = bool(head) and _has_titles(head)
    if not head[has_titles:]:
        return [], None
    columns = Columns(head[0] if has_titles else (), head[has_titles:])
    taken = _text_columns(columns, path)
    label, error = columns.label_column(taken, path)
    return [
        Line(number, text, None if label is None else as_label(cells[label]))
        for number, cells in rows[has_titles:]
        if any(text := tuple(cells[each] for each in taken))
    ], error


def _table(lines: Sequence[str], delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    """GLUE's TSV files hold bare quotes, so in those a quote is plain text wherever rows need no joining."""
    rows = list(csv_rows(lines, delimiter, path, quoted=delimiter != "\t"))
    if delimiter == "\t":
        with suppress(CalibError):
            quoted = list(csv_rows(lines, delimiter, path))
            if len(quoted) == len(rows) or len({len(cells) for _, cells in rows}) > 1:
                rows = quoted
    # A report may have a title above its table.
    titled = (place for place, (_, cells) in enumerate(rows[:8]) if len(cells) > 1 and _has_text_title(cells))
    rows = [(number, cells) for number, cells in rows[next(titled, 0) :] if not cells[0].startswith("sep=")]
    for number, cells in rows:
        if len(cells) != len(rows[0][1]):
            raise CalibError(
                f"{path}, line {number} has {len(cells)} cells, but line {rows[0][0]} has {len(rows[0][1])}. Put "
                "quotes around text that holds the delimiter. A file of plain sentences must end in .txt."
            )
    return rows


def _has_text_title(cells: Sequence[str]) -> bool:
    is_titled = any(title_key(cell) in titles for cell in cells for titles in _TEXT_TITLES)
    return is_titled and all(cell.count(" ") < 2 and not is_number(cell) for cell in cells)


def _has_titles(rows: Sequence[Sequence[str]]) -> bool:
    first, *rest = rows
    if any(map(is_number, first)):
        return False
    heads_numbers = any(all(map(is_number, cells)) for cells in zip(*rest, strict=True))
    return _has_text_title(first) or heads_numbers or Columns(first, rest).has_label_title


def _text_columns(columns: Columns, path: Path) -> list[int]:
    """The columns with usual titles, or else the only one that holds sentences."""
    keys = [columns.key(column) for column in range(len(columns))]
    for titles in _TEXT_TITLES:
        if set(titles) <= set(keys):
            return [keys.index(title) for title in titles]
    textual = [
        column
        for column in range(len(columns))
        if not columns.is_label(column) and not all(map(is_number, columns.cells(column)))
    ]
    sentences = [each for each in textual if any(cell.count(" ") > 1 for cell in columns.cells(each))]
    found = sentences or textual
    if len(found) != 1:
        raise CalibError(
            f"{path}: it is not clear which column is the text. Its columns are {columns.listed()}. "
            "Title it 'text', or title a pair of columns 'text_a' and 'text_b'."
        )
    return found
