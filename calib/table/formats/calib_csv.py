"""calib's CSV, for spreadsheets: name, hex, scale and range. The name and one value column are enough."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from calib.errors import CalibError, notify
from calib.table.formats.cells import VALUE_COLUMNS, scale_in
from calib.table.formats.contents import Contents, check_fit_on_lines, damaged, encode, table_lines
from calib.table.scale import range_text, scale_text, to_hex

# What a spreadsheet would run as a formula, or rewrite as a number or a date. Plain integers survive it.
_NOT_KEPT_AS_TEXT = re.compile(r"[=+\-@]|(?![1-9]\d{0,10}\Z)\d[\d.,:/e+\-%]*\Z|(true|false)\Z", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def as_cell(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would not keep it as text."""
    return f"'{name}" if _needs_guard(name) else name


def csv_text(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def delimiter_of(line: str) -> str | None:
    """The delimiter, if `line` is the row of column names."""
    for delimiter in ",;\t|":
        columns = _columns(line, delimiter)
        if "name" in columns and any(column in columns for column in VALUE_COLUMNS):
            return delimiter
    return None


def read(text: str, source: str) -> Contents:
    lines = table_lines(text, source)
    for _, line in lines:
        if delimiter := delimiter_of(line):
            break
    else:
        raise CalibError(f"{source} has no row of column names. Start it with: name,range")
    columns = _columns(line, delimiter)
    rows = []
    for number, line in lines:
        try:
            row = next(csv.reader([line], delimiter=delimiter, strict=True))
        except csv.Error as error:
            raise damaged(source, number, line, f"is not CSV ({error})") from None
        if any(row[len(columns) :]):
            raise damaged(source, number, line, f"has {len(row)} cells under {len(columns)} column names")
        if any(cell.strip() for cell in row) and not delimiter_of(line):
            rows.append((dict(zip(columns, row, strict=False)), f"{source}, line {number}"))
    entries = [_entry(*row) for row in rows[:-1]]
    if entries and _is_total(rows[-1][0], entries):
        notify(f"{rows[-1][1]} is a row of totals, so it is skipped.")
        return Contents(entries)
    return Contents(entries + [_entry(*row) for row in rows[-1:]])


def write(scales: Mapping[str, float], header: str) -> bytes:
    check_fit_on_lines(scales)
    # Without its 0x, a spreadsheet would take 3e000000 for the number 3.
    rows = ((as_cell(name), f"0x{to_hex(s)}", scale_text(s), range_text(s)) for name, s in scales.items())
    return encode(csv_text([("name", *VALUE_COLUMNS), *rows]))


def _needs_guard(name: str) -> bool:
    """Reading also drops the blanks round an unguarded name, and refuses an empty one."""
    bare = name.lstrip("'")
    return not bare or bare != bare.strip() or bool(_NOT_KEPT_AS_TEXT.match(bare))


def _columns(line: str, delimiter: str) -> list[str]:
    columns = [cell.strip(' \t"\xa0').lower() for cell in line.split(delimiter)]
    return ["name" if column == "tensor" else column for column in columns]


def _is_total(row: dict[str, str], above: Sequence[tuple[str, float]]) -> bool:
    """A tensor may be called Total too, so the row must also add up, and lack the hex that our own rows have."""
    if not _TOTAL.fullmatch(row.get("name", "").strip()) or row.get("hex", "").strip():
        return False
    total = sum(scale for _, scale in above)
    try:
        return math.isclose(_entry(row, "")[1], total, rel_tol=1e-3)
    except CalibError:
        return True


def _entry(row: dict[str, str], place: str) -> tuple[str, float]:
    name = row.get("name", "")
    if name.startswith("'") and _needs_guard(name):
        name = name[1:]
    elif not (name := name.strip()):
        raise CalibError(f"{place} has no name. Give it one, or delete the row.")
    cells = {column: row.get(column, "").strip() for column in VALUE_COLUMNS}
    for column, cell in cells.items():
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) and not cells["hex"]:
            raise CalibError(f"{place}: the comma in {cell} may mark decimals or thousands. Use a point.")
        cells[column] = cell if "." in cell or cell.count(",") > 1 else cell.replace(",", ".")
    return name, scale_in(cells, place)
