"""Describes a user's function, so that statistics made with different functions are not merged."""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np


def describe_function(function: Callable[..., Any]) -> str:
    """Its name, and a digest of its source and the constants that it names, or of an object's `repr`."""
    parts: list[Any] = [function]
    with suppress(OSError, TypeError, ValueError):
        parts = [inspect.getsource(function)]
        named = inspect.getclosurevars(function)
        values = [value for _, value in sorted({**named.globals, **named.nonlocals}.items())]
        parts += [value for value in values if isinstance(value, int | float | str | tuple | np.ndarray)]
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(parts))
    name = getattr(function, "__name__", type(function).__name__)
    return f"function {name} (source {hashlib.sha256(text.encode()).hexdigest()[:8]})"


def are_alike(one: str, other: str) -> bool:
    """Compares texts that may describe functions. Version 1 statistics have another digest, so there names decide."""
    if ("(source " in one) != ("(source " in other):
        one, other = (re.sub(r" \((source )?[0-9a-f]{8}\)", "", text) for text in (one, other))
    return one == other
