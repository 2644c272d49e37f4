"""One tensor's scale in two tables."""

import math
from dataclasses import dataclass

from calib.audit.formatting import factor
from calib.audit.summary import defect
from calib.table.scale import is_usable

# The ratio is never exactly 255, because calibration clips an input by a few percent, depending on the data.
_NEAR_255 = math.log(1.15)


@dataclass(frozen=True, slots=True)
class Change:
    """`a` and `b` are scales. The clipped shares and SQNRs are known only with statistics."""

    name: str
    a: float
    b: float
    clipped_a: float | None = None
    clipped_b: float | None = None
    sqnr_db_a: float | None = None
    sqnr_db_b: float | None = None

    @property
    def ratio(self) -> float:
        return self.b / self.a if self.a else self.b * math.inf


def is_within(a: float, b: float, tolerance: float) -> bool:
    """No tolerance covers a change to or from zero, infinity, NaN or a negative scale."""
    if a == b or (math.isnan(a) and math.isnan(b)):
        return True
    return is_usable(a) and is_usable(b) and abs(b - a) <= tolerance * a


def distance(change: Change) -> float:
    """The absolute log ratio, which is infinite if either scale is broken."""
    return abs(math.log(change.ratio)) if is_usable(change.a) and is_usable(change.b) else math.inf


def is_255(change: Change) -> bool:
    return abs(distance(change) - math.log(255)) <= _NEAR_255


def in_words(change: Change) -> str:
    if not is_usable(change.b):
        return f"to {broken_value(change.b)}"
    return factor(change.ratio) if is_usable(change.a) else f"from {broken_value(change.a)}"


def broken_value(scale: float) -> str:
    """The word for a broken scale: zero, negative, infinity or NaN."""
    kind = defect(scale) or ""
    return {"infinite": "infinity", "nan": "NaN"}.get(kind, kind)
