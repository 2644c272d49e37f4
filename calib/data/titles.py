"""Separates a list's header, comments and totals from its data, and finds the column of file names."""

import re
from collections.abc import Callable, Iterator, Sequence

from calib.data.arrays import ARRAY_SUFFIXES
from calib.data.columns import Columns, is_label_title, is_number, title_key, unquoted
from calib.data.images import IMAGE_SUFFIXES

IsFile = Callable[[str], bool]

SUFFIXES = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES, *(suffix.upper() for suffix in IMAGE_SUFFIXES))
_NAME_TITLE = re.compile(r"(image|img|file|f|photo|picture|sample)?s?(file)?(name|path|id)?s?")
_TOTALS = re.compile(r"(grand|sub)?totals?|sum|count|average|mean")


def title_row(rows: Sequence[Sequence[str]], is_file: IsFile) -> int | None:
    """The index of the header row. A first row whose file is missing must not be taken for it."""
    if len(rows) > 1:
        numbers = [str(number) for number in range(len(rows[0]))]
        if rows[0] == ["", *numbers[:-1]] or (rows[0] == numbers and has_names(rows[1])):
            return 0  # pandas numbers the columns that have no title.
    for place, cells in enumerate(rows[:8]):
        if has_names(cells) or any(map(is_number, cells)):
            break
        if are_titles(cells, all):
            return place
        below = list(zip(*(row for row in rows[place + 1 :] if row != cells), strict=True))
        if any(map(is_file, cells)) or any(map(_is_like_those_below, cells, below)):
            break
        if any(is_label_title(cell) for cell in cells if len(cell) > 1):  # "y" may as well be a label.
            return place
        if not any(is_number(column[0]) or has_names(column[:1]) for column in below):
            continue  # A heading, with the titles still to come.
        if any(map(has_names, below)) or any(all(map(is_number, column)) for column in below[1:]):
            return place
    return None


def lone_title(head: Sequence[str], is_file: IsFile) -> int:
    """The line on which a single column has its title, or 0."""
    lines = [(number, line.strip()) for number, line in enumerate(head, start=1) if line.strip()]
    lines = [(number, line) for number, line in lines if not line.startswith(("#", "sep="))]
    if not lines or is_file(lines[0][1]):
        return 0
    first, *rest = (unquoted(line) for _, line in lines)
    are_names = bool(rest) and all(line.lower().endswith(SUFFIXES) for line in rest)
    has_numbers = bool(rest) and all(map(is_number, rest))
    is_title = (
        (are_titles(re.split(r"[\s,;]+", first), all) and first not in rest)
        or (has_numbers and re.fullmatch(r"[^\W\d]+", first))
        or (are_names and first == "0")
    )
    return lines[0][0] if is_title else 0


def name_column(columns: Columns, is_file: IsFile) -> int | None:
    def score(column: int) -> tuple[bool, ...]:
        cells, key = columns.cells(column)[:20], columns.key(column)
        if is_label_title(key) or not cells:
            return (False,)
        signs = (any(map(is_file, cells)), has_names(cells), bool(key and _NAME_TITLE.fullmatch(key)))
        return any(signs), *signs, not columns.is_index(column)

    best = max(range(len(columns)), key=score)
    if score(best)[0]:
        return best
    left = [column for column in range(len(columns)) if not columns.is_index(column)]
    others = [column for column in left if not columns.is_label(column)]
    return others[0] if columns.titles and others and len(left) > 1 else None


def are_titles(cells: Sequence[str], how_many: Callable[[Iterator[bool]], bool] = any) -> bool:
    if any("." in cell for cell in cells[1:]):
        return False
    keys = list(filter(None, map(title_key, cells)))
    return bool(keys) and how_many(
        bool(_NAME_TITLE.fullmatch(key)) or is_label_title(key) or key == "index" for key in keys
    )


def is_remark(cells: Sequence[str]) -> bool:
    return f"{cells[0]} ".startswith("# ") and not are_titles(cells, all)


def is_totals(cells: Sequence[str]) -> bool:
    """Whether a last row is a spreadsheet's totals: a word such as Total, and then only numbers."""
    word, *rest = filter(None, cells)
    return bool(_TOTALS.fullmatch(title_key(word))) and all(map(is_number, rest))


def has_names(cells: Sequence[str]) -> bool:
    return any(cell.lower().endswith(SUFFIXES) for cell in cells)


def _is_like_those_below(cell: str, column: Sequence[str]) -> bool:
    """A label may be `y` or `target`, but it then recurs below, or its file is numbered like the next."""
    return bool(cell) and any(re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", each) for each in column)
