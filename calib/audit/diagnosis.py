"""Says in words how two tables differ, and what that usually means."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from calib.audit.changes import Change, distance, in_words, is_255, is_within
from calib.audit.formatting import decimal, factor, percent
from calib.audit.names import is_builder_made, looks_like_input
from calib.audit.renames import Rename, renamed_names
from calib.audit.summary import defect
from calib.table.scale import LEVELS, range_of
from calib.table.table import Table
from calib.text import counted

# Calibrating on other hardware changes scales by less than this.
SLIGHT = 0.01
_ROUNDING = 1e-5
_LARGEST_NORMALISED = 16
# An input's range changes by this factor or more if its preprocessing does.
OTHER_PREPROCESSING = 1.9


@dataclass(frozen=True)
class Facts:
    """`changed` has the largest change first. `inputs` is None if they must be guessed from the names."""

    a: Table
    b: Table
    changed: Sequence[Change]
    common: Sequence[str]
    renames: Sequence[Rename]
    header_changed: bool
    tolerance: float
    inputs: Collection[str] | None

    @property
    def same_names(self) -> bool:
        return len(self.a) == len(self.b) == len(self.common)


def diagnose(facts: Facts) -> tuple[str, str]:
    """The kind of difference, and its description: a short first sentence, then the evidence."""
    if facts.same_names and not facts.changed:
        return _unchanged(facts)
    if _is_another_network(facts):
        return "another-network", (
            f"These tables are probably for different networks. Of {len(facts.a):,} and {len(facts.b):,} "
            f"tensors, they share {counted(len(facts.common), 'name')}."
        )
    kind, verdict = _describe_scales(facts)
    return kind, " ".join([verdict, *_remarks(facts)])


def _unchanged(facts: Facts) -> tuple[str, str]:
    exact = all(is_within(facts.a[name], facts.b[name], 0) for name in facts.common)
    agree = "are equal" if exact else f"agree within {100 * facts.tolerance:g}%"
    scales = f"All scales {agree} ({counted(len(facts.common), 'tensor')})."
    if facts.header_changed:
        headers = f"It went from {facts.a.header} to {facts.b.header}."
        return "header-only", f"Only the header changed. {headers} {scales}"
    return "same", f"The tables are the same. {scales}"


def _is_another_network(facts: Facts) -> bool:
    a, b, common = facts.a, facts.b, facts.common
    if 2 * len(common) >= max(len(a), len(b)) or not a or not b:
        return False
    named = [sum(not is_builder_made(name) for name in names) for names in (a, b, common)]
    if named[2] >= 3 and 2 * named[2] >= max(named[:2]):
        return False
    scales_a, scales_b = set(a.values()), set(b.values())
    if 2 * len(scales_a & scales_b) >= max(len(scales_a), len(scales_b), 3):
        return False
    # One table may be a subset of the other, as a Q/DQ model's scales are of a calibration cache's.
    moved = sum(distance(change) > math.log(1.25) for change in facts.changed)
    return not (len(common) >= 0.8 * min(len(a), len(b)) and 2 * moved < len(common))


def _describe_scales(facts: Facts) -> tuple[str, str]:
    if not facts.changed:
        return "names-only", _describe_names(facts)
    uniform, moved = _one_factor(facts), changed_input(facts)
    if moved and (uniform is None or is_255(moved)):
        rest = "" if uniform is None else " Every other scale changed by the same factor."
        return "preprocessing", _preprocessing(moved) + rest
    if uniform is not None:
        is_127 = math.isclose(max(uniform, 1 / uniform), LEVELS, rel_tol=1e-3)
        hint = " One table holds ranges instead of scales." if is_127 else ""
        return "one-factor", f"All scales changed by one factor. B's are {uniform:.6g} times A's.{hint}"
    return _describe_changes(facts)


def _describe_names(facts: Facts) -> str:
    if not facts.a or not facts.b:
        return f"{'B' if facts.a else 'A'} is empty."
    if _rescaled_renames(facts):
        return "The tables hold different names, but the tensors that they share have the same scales."
    return "No scale changed, but the tables hold different names."


def _rescaled_renames(facts: Facts) -> list[Change]:
    """The scales that changed along with their names, which `changed` cannot hold."""
    pairs = (Change(rename.b, facts.a[rename.a], facts.b[rename.b]) for rename in facts.renames)
    return [pair for pair in pairs if not is_within(pair.a, pair.b, facts.tolerance)]


def _one_factor(facts: Facts) -> float | None:
    # Defective scales are left out, since a denormal has too few bits to follow a factor.
    pairs = ((facts.a[name], facts.b[name]) for name in facts.common)
    ratios = sorted(b / a for a, b in pairs if not (defect(a) or defect(b)))
    if len(ratios) < 2 or len(facts.changed) < len(ratios):
        return None
    middle = ratios[len(ratios) // 2]
    slack = min(0.02, 0.1 * abs(math.log(middle)))
    return middle if math.log(ratios[-1] / ratios[0]) < slack else None


def changed_input(facts: Facts) -> Change | None:
    least = math.log(OTHER_PREPROCESSING)
    large = [change for change in facts.changed if least <= distance(change) < math.inf]
    if not large:
        return None
    inputs = _guess_inputs(facts, large) if facts.inputs is None else facts.inputs
    return next((change for change in large if change.name in inputs), None)


def _guess_inputs(facts: Facts, large: Sequence[Change]) -> set[str]:
    first = {next(iter(facts.a))} & {next(iter(facts.b))}
    by_255 = {change.name: change for change in large if is_255(change)}
    # PyTorch names tensors all through a graph `input.4`, `x.1` and so on.
    named = {
        name
        for name in facts.common
        if looks_like_input(name) and (name in first or name in by_255 or not name[-1].isdigit())
    }
    # A sigmoid's output has the range 1 too, so that range only counts if no name looks like an input's.
    unit = {name for name, change in by_255.items() if abs(range_of(min(change.a, change.b)) - 1) < 0.1}
    return (first & by_255.keys()) | (named or unit)


def is_divided_twice(moved: Change) -> bool:
    return range_of(max(moved.a, moved.b)) < _LARGEST_NORMALISED


def _preprocessing(change: Change) -> str:
    a, b = decimal(range_of(change.a)), decimal(range_of(change.b))
    ranges = f"'{change.name}' has the range {a} in A and {b} in B"
    if is_255(change):
        larger, smaller = ("B", "A") if change.ratio > 1 else ("A", "B")
        cause = (
            f"{smaller}'s pixels were probably divided by 255 twice"
            if is_divided_twice(change)
            else f"{larger} was probably fed pixels as 0-255, and {smaller} as 0-1"
        )
        return f"The input scale is off by 255, so the preprocessing differs. {ranges}: {cause}."
    return (
        f"The input scale changed by {factor(change.ratio)}, so the preprocessing probably differs. {ranges}. "
        "If the input has outliers, another calibration method can also cause this."
    )


def _describe_changes(facts: Facts) -> tuple[str, str]:
    changed, common = facts.changed, len(facts.common)
    most = changed[0]
    share = f"{len(changed):,} of {counted(common, 'scale')} changed"
    if distance(most) < _ROUNDING:
        extent = f"{share}, by at most {percent(abs(most.ratio - 1))}, which is rounding."
    else:
        extent = f"{share}. The largest change is in '{most.name}' ({in_words(most)})."
    if len(changed) <= max(common // 5, min(3, common // 2), 1):
        return "few-moved", f"{'One scale' if len(changed) == 1 else 'A few scales'} changed. {extent}"
    median = changed[len(changed) // 2]
    if _ROUNDING <= distance(median) < math.inf:
        size = in_words(median).lstrip("+-").replace("÷", "×")
        extent += f" The median change is {size}, which other samples, weights or methods can cause."
    slightly = " slightly" if distance(most) < SLIGHT else ""
    how_many = "All" if len(changed) == common else "Most" if 2 * len(changed) > common else "Many"
    return "many-moved", f"{how_many} scales changed{slightly}. {extent}"


def _remarks(facts: Facts) -> list[str]:
    remarks = []
    renamed = renamed_names(facts.renames)
    if reused := sum(change.name in renamed for change in facts.changed):
        how_many = "all" if reused == len(facts.changed) else f"{reused:,}"
        remarks.append(f"Renumbering probably explains {how_many} of the changes.")
    only = len(facts.a) - len(facts.common), len(facts.b) - len(facts.common)
    if any(only):
        guess = f", with {counted(len(facts.renames), 'probable rename')}" if facts.renames else ""
        remarks.append(
            f"A has {counted(only[0], 'name')} that B lacks, and B has {only[1]:,} that A lacks{guess}."
        )
    if moved := _rescaled_renames(facts):
        count, most = counted(len(moved), "more scale"), in_words(max(moved, key=distance))
        remarks.append(f"If the renames are right, {count} changed, by up to {most}.")
    if facts.header_changed:
        remarks.append("The header changed too.")
    if facts.tolerance:
        remarks.append(f"Scales within the tolerance of {100 * facts.tolerance:g}% count as the same.")
    return remarks
