"""Parses the two JSON formats."""

import json
from typing import Any

from calib import limits
from calib.errors import CalibError
from calib.table.formats.contents import damaged


class JsonObject(dict[str, Any]):
    """A dict that remembers repeated keys, which lint reports."""

    __slots__ = ("pairs",)

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def parse(text: str, source: str) -> JsonObject:
    """The object that `text` holds. Every number in it is a float."""
    _check_size(text, source)
    try:
        document: JsonObject = json.loads(
            text.strip("\ufeff\0\x1a"), object_pairs_hook=JsonObject, parse_int=float
        )
    except json.JSONDecodeError as error:
        raise damaged(source, error.lineno, "", f"is not JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise CalibError(f"{source} nests too deeply to be a table. Check the path.") from None
    return document


def _check_size(text: str, source: str) -> None:
    """Parsed JSON can take fifty times its text's size, so its parts are counted first."""
    most = limits.TABLE_TENSORS + 16
    tagged = min(text.count('"CLS"'), 3 * most)  # ONNX Runtime has three such objects per tensor.
    allowed = {"{": most + tagged, "[": 3 * most, '":': 4 * most + 2 * tagged, ",": 12 * most}
    if any(text.count(mark) > count for mark, count in allowed.items()):
        raise CalibError(
            f"{source} is too large for a table, given the limit of {limits.TABLE_TENSORS:,} tensors. "
            "Check that it is the right file."
        )
