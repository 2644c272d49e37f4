"""calib's JSON and CSV give each value as hex, scale and range. This decides which of them to use."""

import math
import re
from collections.abc import Mapping

from calib.errors import CalibError, notify
from calib.table.formats.contents import NUMBER, excerpt
from calib.table.scale import float32, from_hex, scale_of

VALUE_COLUMNS = ("hex", "scale", "range")

_HEX = re.compile(r"(0x)?[0-9a-f]{1,8}", re.IGNORECASE)


def scale_in(cells: Mapping[str, str], place: str) -> float:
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
