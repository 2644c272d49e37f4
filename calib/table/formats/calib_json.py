"""calib's JSON, which is lossless. `calib show --format json` prints the same."""

import json
import math
from collections.abc import Mapping
from typing import Any

from calib.errors import CalibError
from calib.table.formats.cells import VALUE_COLUMNS, scale_in
from calib.table.formats.contents import Contents, excerpt
from calib.table.formats.json_text import JsonObject
from calib.table.header import is_header, make_header
from calib.table.scale import range_of, to_hex


def recognises(document: JsonObject) -> bool:
    tensors = document.get("tensors")
    return isinstance(tensors, list) and (not tensors or isinstance(tensors[0], dict))


def read(document: JsonObject, source: str) -> Contents:
    header = document.get("header")
    if header is not None and not (isinstance(header, str) and is_header(header)):
        raise CalibError(f"{source}: its header is not valid. Give a string such as {make_header()}.")
    entries = []
    for number, tensor in enumerate(document["tensors"], start=1):
        if not isinstance(tensor, dict) or not isinstance(name := tensor.get("name"), str):
            raise CalibError(f"{source}: tensor {number} has no name. Give it one, as a string.")
        place = f"{source}, tensor {excerpt(name)}"
        entries.append((name, scale_in({key: _cell(tensor.get(key)) for key in VALUE_COLUMNS}, place)))
    return Contents(entries, header)


def write(scales: Mapping[str, float], header: str) -> bytes:
    """One tensor per line, so that the file diffs well."""
    lines = ",\n".join(f"  {json.dumps(entry(name, scale))}" for name, scale in scales.items())
    return f'{{"header": {json.dumps(header)}, "tensors": [\n{lines}\n]}}\n'.encode()


def entry(name: str, scale: float) -> dict[str, Any]:
    decimals = (scale, range_of(scale)) if math.isfinite(scale) else (None, None)
    return {"name": name, "hex": to_hex(scale), "scale": decimals[0], "range": decimals[1]}


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, str | float) else type(value).__name__
