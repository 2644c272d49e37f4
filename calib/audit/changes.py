"""What became of a tensor between two tables: its scale changed, or it has another name."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from calib.audit.formatting import factor
from calib.audit.names import is_numbered, natural_key, without_numbers
from calib.audit.summary import defect
from calib.graph.outline import is_builder_made
from calib.table.scale import is_usable

# Many unrelated tensors share a scale such as Relu6's, so a larger group of equal scales proves nothing.
_LARGEST_GROUP = 4
_SIMILAR = math.log(1.25)

_Scales = Mapping[str, float]
_Key = Callable[[str, float], Hashable]


@dataclass(frozen=True, slots=True)
class Change:
    """`a` and `b` are scales. The other fields need statistics. TensorRT never applies a `fused` tensor's scale."""

    name: str
    a: float
    b: float
    clipped_a: float | None = None
    clipped_b: float | None = None
    sqnr_db_a: float | None = None
    sqnr_db_b: float | None = None
    fused: bool = False

    @property
    def ratio(self) -> float:
        return self.b / self.a if self.a else self.b * math.inf

    @property
    def distance(self) -> float:
        """The absolute log ratio, which is infinite if either scale is broken."""
        return abs(math.log(self.ratio)) if is_usable(self.a) and is_usable(self.b) else math.inf

    @property
    def has_effects(self) -> bool:
        return self.sqnr_db_a is not None or self.sqnr_db_b is not None

    @property
    def in_words(self) -> str:
        if not is_usable(self.b):
            return f"to {broken_value(self.b)}"
        return factor(self.ratio) if is_usable(self.a) else f"from {broken_value(self.a)}"


@dataclass(frozen=True, slots=True)
class Rename:
    """A guess that the tensor named `a` in one table is the one named `b` in the other."""

    a: str
    b: str
    evidence: str


def is_within(a: float, b: float, tolerance: float) -> bool:
    """No tolerance covers a change to or from zero, infinity, NaN or a negative scale."""
    if a == b or (math.isnan(a) and math.isnan(b)):
        return True
    return is_usable(a) and is_usable(b) and abs(b - a) <= tolerance * a


def broken_value(scale: float) -> str:
    """The word for a broken scale: zero, negative, infinity or NaN."""
    kind = defect(scale) or ""
    return {"infinite": "infinity", "nan": "NaN"}.get(kind, kind)


def guess_renames(
    a: _Scales, b: _Scales, only_a: Sequence[str], only_b: Sequence[str], changed: Sequence[str]
) -> list[Rename]:
    """After a renumbering, a number that both tables hold may belong to two different tensors.

    But scales also coincide by chance. So a renumbering must leave some number in one table only, and must
    account for most of the numbers whose scales changed.
    """
    reused = {name for name in changed if is_numbered(name)}
    if reused and any(map(is_numbered, (*only_a, *only_b))):
        renames = _pairs(a, b, only_a, only_b, reused)
        if 2 * len(reused & renamed_names(renames)) > len(reused):
            return renames
    return _pairs(a, b, only_a, only_b, set())


def _pairs(
    a: _Scales, b: _Scales, only_a: Sequence[str], only_b: Sequence[str], reused: set[str]
) -> list[Rename]:
    """Each round pairs what the last one left, in time that grows with the number of names."""
    left, right = _candidates(a, {*only_a, *reused}), _candidates(b, {*only_b, *reused})
    renames: list[Rename] = []

    def pair(olds: list[str], news: list[str], evidence: str) -> None:
        for old, new in zip(olds, news, strict=False):
            renames.append(Rename(old, new, evidence))
            del left[old], right[new]

    for olds, news in _groups(left, right, lambda name, scale: (scale, without_numbers(name))):
        if len(olds) == len(news) and (len(olds) <= _LARGEST_GROUP or is_builder_made(olds[0])):
            pair(sorted(olds, key=natural_key), sorted(news, key=natural_key), "same scale")
    for olds, news in _groups(left, right, lambda _, scale: scale):
        if max(len(olds), len(news)) <= _LARGEST_GROUP:
            pair(olds, news, "same scale")
    for name in reused:
        left.pop(name, None)
        right.pop(name, None)
    for olds, news in _groups(left, right, lambda name, _: without_numbers(name)):
        if len(olds) != len(news) or not is_builder_made(olds[0]):
            continue
        olds, news = sorted(olds, key=natural_key), sorted(news, key=natural_key)
        steps = sorted(abs(math.log(b[new] / a[old])) for old, new in zip(olds, news, strict=True))
        if len(olds) == 1 or steps[len(steps) // 2] <= _SIMILAR:
            pair(olds, news, "same place")
    places = {name: place for place, name in enumerate(a)}
    return sorted(renames, key=lambda rename: places[rename.a])


def renamed_names(renames: Iterable[Rename]) -> set[str]:
    """The names on either side."""
    return {name for rename in renames for name in (rename.a, rename.b)}


def _candidates(scales: _Scales, names: set[str]) -> dict[str, float]:
    return {name: scale for name, scale in scales.items() if name in names and is_usable(scale)}


def _groups(left: _Scales, right: _Scales, key: _Key) -> Iterator[tuple[list[str], list[str]]]:
    """The names on each side that share a key, where both sides have some."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, scales in enumerate((left, right)):
        for name, scale in scales.items():
            groups[key(name, scale)][side].append(name)
    return (group for group in groups.values() if all(group))
