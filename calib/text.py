"""Small helpers for messages, which keep users' own names from being interpreted."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes escaped, so that a terminal does not interpret them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """'1 tensor', '1,024 tensors'."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, quoted, and how many more there are."""
    listed = ", ".join(f"'{name}'" for name in names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most:,} more"


def notebook_html(title: str, frame: "pd.DataFrame") -> str:
    """A heading over a frame, for `_repr_html_`. The classes keep Jupyter from typesetting `$x$`."""
    rows = frame.to_html(max_rows=30, border=0, float_format="{:.4g}".format)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(printable(title))}</b></p>{rows}</div>'
