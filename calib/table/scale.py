"""A scale is a float32; its range is 127 times as large. These work on both without NumPy."""

import math
import struct
from collections.abc import Callable

LEVELS = 127
SMALLEST_NORMAL = 2.0**-126

_FLOAT32 = struct.Struct(">f")


def float32(value: float) -> float:
    """`value` rounded to the nearest float32."""
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(value))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def to_hex(scale: float) -> str:
    return _FLOAT32.pack(scale).hex()


def from_hex(digits: str) -> float:
    return float(_FLOAT32.unpack(int(digits, 16).to_bytes(4, "big"))[0])


def range_of(scale: float) -> float:
    return scale * LEVELS


def scale_of(range_: float) -> float:
    return float32(range_ / LEVELS)


def range_text(scale: float) -> str:
    """The range in few digits, yet enough of them to give `scale` back exactly."""
    return _shortest(range_of(scale), lambda value: scale_of(value) == scale)


def scale_text(scale: float) -> str:
    return _shortest(scale, lambda value: float32(value) == scale)


def _shortest(value: float, is_exact: Callable[[float], bool]) -> str:
    texts = (f"{value:.{digits}g}" for digits in (6, 7, 8, 9))
    return next((text for text in texts if is_exact(float(text))), repr(value))


def is_usable(scale: float) -> bool:
    """Whether `scale` is positive and finite."""
    return 0 < scale < math.inf
