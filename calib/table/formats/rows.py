"""calib's own JSON and CSV, whose rows give each tensor's name, hex, scale and range. One value is enough."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from calib.errors import CalibError, notify
from calib.table.formats.contents import (
    NUMBER,
    Contents,
    JsonObject,
    check_fit_on_lines,
    damaged,
    encode,
    excerpt,
    table_lines,
)
from calib.table.header import is_header, make_header
from calib.table.scale import float32, from_hex, range_of, range_text, scale_of, scale_text, to_hex

# What a spreadsheet would run as a formula, or rewrite as a number or a date. Plain integers survive it.
_NOT_KEPT_AS_TEXT = re.compile(r"[=+\-@]|(?![1-9]\d{0,10}\Z)\d[\d.,:/e+\-%]*\Z|(true|false)\Z", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
VALUE_COLUMNS = ("hex", "scale", "range")

_HEX = re.compile(r"(0x)?[0-9a-f]{1,8}", re.IGNORECASE)


def is_json(document: JsonObject) -> bool:
    tensors = document.get("tensors")
    return isinstance(tensors, list) and (not tensors or isinstance(tensors[0], dict))


def read_json(document: JsonObject, source: str) -> Contents:
    header = document.get("header")
    if header is not None and not (isinstance(header, str) and is_header(header)):
        raise CalibError(f"{source}: its header is not valid. Give a string such as {make_header()}.")
    entries = []
    for number, tensor in enumerate(document["tensors"], start=1):
        if not isinstance(tensor, dict) or not isinstance(name := tensor.get("name"), str):
            raise CalibError(f"{source}: tensor {number} has no name. Give it one, as a string.")
        place = f"{source}, tensor {excerpt(name)}"
        entries.append((name, _scale_in({key: _json_cell(tensor.get(key)) for key in VALUE_COLUMNS}, place)))
    return Contents(entries, header)


def write_json(scales: Mapping[str, float], header: str) -> bytes:
    """One tensor per line, so that the file diffs well."""
    lines = ",\n".join(f"  {json.dumps(entry(name, scale))}" for name, scale in scales.items())
    return f'{{"header": {json.dumps(header)}, "tensors": [\n{lines}\n]}}\n'.encode()


def entry(name: str, scale: float) -> dict[str, Any]:
    decimals = (scale, range_of(scale)) if math.isfinite(scale) else (None, None)
    return {"name": name, "hex": to_hex(scale), "scale": decimals[0], "range": decimals[1]}


def _json_cell(value: Any) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, str | float) else type(value).__name__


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


def read_csv(text: str, source: str) -> Contents:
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
    entries = [_csv_entry(*row) for row in rows[:-1]]
    if entries and _is_total(rows[-1][0], entries):
        notify(f"{rows[-1][1]} is a row of totals, so it is skipped.")
        return Contents(entries)
    return Contents(entries + [_csv_entry(*row) for row in rows[-1:]])


def write_csv(scales: Mapping[str, float], header: str) -> bytes:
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
        return math.isclose(_csv_entry(row, "")[1], total, rel_tol=1e-3)
    except CalibError:
        return True


def _csv_entry(row: dict[str, str], place: str) -> tuple[str, float]:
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
    return name, _scale_in(cells, place)


def _scale_in(cells: Mapping[str, str], place: str) -> float:
    """The scale that a row's cells give. If just one decimal differs from the hex, it was edited, and is used."""
    scales = {column: _parse(column, cells[column], place) for column in VALUE_COLUMNS if cells.get(column)}
    if not scales:
        raise CalibError(f"{place} has no hex, scale or range. Give one, or delete the tensor.")
    exact = next(iter(scales.values()))
    differing = [column for column, scale in scales.items() if not _agree(scale, exact, cells[column])]
    if not differing:
        return exact
    if len(scales) == 3 and len(differing) == 1:
        notify(f"{place}: the {differing[0]} was edited, so it replaces the hex.")
        return scales[differing[0]]
    raise CalibError(f"{place}: its {' and '.join(scales)} disagree. Keep the right one and empty the rest.")


def _parse(column: str, text: str, place: str) -> float:
    if column == "hex" and _HEX.fullmatch(text):
        return from_hex(text)
    if column != "hex" and NUMBER.fullmatch(text):
        return float32(float(text)) if column == "scale" else scale_of(float(text))
    example = "3c010a14" if column == "hex" else "2.5"
    raise CalibError(f"{place}: {excerpt(text)} is not a {column} value. Write one such as {example}.")


def _agree(scale: float, exact: float, text: str) -> bool:
    # A spreadsheet saves what it shows: about nine digits, or three beside an exponent.
    tolerance = 5e-3 if re.fullmatch(r"-?\d(\.\d\d?)?E[+-]\d+", text) else 1e-5
    return math.isclose(scale, exact, rel_tol=tolerance) or (math.isnan(scale) and math.isnan(exact))
