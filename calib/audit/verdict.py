"""A diff's verdict: how two tables differ, what that usually means, and what to do.

It never says which table is more accurate. Only running the model can tell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from calib.audit.changes import Change, Rename, broken_value, is_within, renamed_names
from calib.audit.context import Context
from calib.audit.formatting import decimal, factor, percent
from calib.audit.names import looks_like_input
from calib.audit.summary import defect
from calib.errors import option
from calib.graph.outline import is_builder_made
from calib.table.scale import LEVELS, is_usable, range_of
from calib.table.table import Table
from calib.text import counted, some

if TYPE_CHECKING:
    from calib.stats.histogram import Histogram

# Calibrating on other hardware changes scales by less than this.
_SLIGHT = 0.01
_ROUNDING = 1e-5
_LARGEST_NORMALISED = 16
# An input's range changes by this factor or more if its preprocessing does.
_OTHER_PREPROCESSING = 1.9
# The ratio is never exactly 255, because calibration clips an input by a few percent, depending on the data.
_NEAR_255 = math.log(1.15)
# The largest share of an input's values that calibration clips as outliers.
_OUTLIERS = 0.05
_REMEDIES = {
    "same": "",
    "another-network": "Check the paths. A table only fits the model that it was made from.",
    "header-only": "Keep the table whose header names the TensorRT version that builds the engine.",
    "names-only": "Keep the table that was made from the model that you build. A tensor with no scale stays in float.",
    "one-factor": "Calibration does not do that, so check how the tables were converted, and keep the original.",
}


@dataclass(frozen=True)
class Facts:
    """`changed` has the largest change first, and those of fused tensors last."""

    a: Table
    b: Table
    changed: Sequence[Change]
    common: Sequence[str]
    renames: Sequence[Rename]
    header_changed: bool
    tolerance: float
    context: Context

    @property
    def same_names(self) -> bool:
        return len(self.a) == len(self.b) == len(self.common)


@dataclass(frozen=True)
class Verdict:
    """`headline` is one short sentence that quotes no name."""

    kind: str
    headline: str
    evidence: str
    remedy: str

    @property
    def lines(self) -> list[str]:
        return [line for line in (self.headline, self.evidence, self.remedy) if line]


def verdict_on(facts: Facts) -> Verdict:
    """What matters most comes first: broken scales, then the preprocessing, then the other changes."""
    a, b = facts.a, facts.b
    kind, diagnosis = _diagnose(facts)
    sentences, remedy = [diagnosis], _remedy(kind, facts)
    if kind != "another-network":
        # A name that only A has is gone, and so is no longer broken.
        in_a = [change.name for change in facts.changed if is_usable(change.b) and not is_usable(change.a)]
        in_b = [name for name, scale in b.items() if not is_usable(scale) and is_usable(a.get(name, 1))]
        for table, names, where, advice in (
            (a, in_a, "A that B fixes", "Keep B, or fix A"),
            (b, in_b, "B", "Keep A, or fix B" if a and not in_a else "Fix B"),
        ):
            if names:
                values = " or ".join(dict.fromkeys(broken_value(table[name]) for name in names))
                are, count = "is" if len(names) == 1 else "are", counted(len(names), "broken scale")
                sentences.insert(0, f"There {are} {count} in {where}. {some(names, 3)} {are} {values}.")
                remedy = f"{advice} as calib lint advises."
    headline, stop, evidence = " ".join(sentences).partition(". ")
    return Verdict(kind, headline + stop.strip(), evidence, remedy)


def _diagnose(facts: Facts) -> tuple[str, str]:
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
    moved = sum(change.distance > math.log(1.25) for change in facts.changed)
    return not (len(common) >= 0.8 * min(len(a), len(b)) and 2 * moved < len(common))


def _describe_scales(facts: Facts) -> tuple[str, str]:
    if not facts.changed:
        return "names-only", _describe_names(facts)
    uniform, moved = _one_factor(facts), _changed_input(facts)
    if moved and (uniform is None or _is_255(moved)):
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


def _changed_input(facts: Facts) -> Change | None:
    least = math.log(_OTHER_PREPROCESSING)
    large = [change for change in facts.changed if least <= change.distance < math.inf]
    if not large:
        return None
    inputs = _guess_inputs(facts, large) if facts.context.inputs is None else facts.context.inputs
    return next((change for change in large if change.name in inputs), None)


def _guess_inputs(facts: Facts, large: Sequence[Change]) -> set[str]:
    first = {next(iter(facts.a))} & {next(iter(facts.b))}
    by_255 = {change.name: change for change in large if _is_255(change)}
    # PyTorch names tensors all through a graph `input.4`, `x.1` and so on.
    named = {
        name
        for name in facts.common
        if looks_like_input(name) and (name in first or name in by_255 or not name[-1].isdigit())
    }
    # A sigmoid's output has the range 1 too, so that range only counts if no name looks like an input's.
    unit = {name for name, change in by_255.items() if abs(range_of(min(change.a, change.b)) - 1) < 0.1}
    return (first & by_255.keys()) | (named or unit)


def _is_255(change: Change) -> bool:
    return abs(change.distance - math.log(255)) <= _NEAR_255


def _is_divided_twice(moved: Change) -> bool:
    return range_of(max(moved.a, moved.b)) < _LARGEST_NORMALISED


def _preprocessing(change: Change) -> str:
    a, b = decimal(range_of(change.a)), decimal(range_of(change.b))
    ranges = f"'{change.name}' has the range {a} in A and {b} in B"
    if _is_255(change):
        larger, smaller = ("B", "A") if change.ratio > 1 else ("A", "B")
        cause = (
            f"{smaller}'s pixels were probably divided by 255 twice"
            if _is_divided_twice(change)
            else f"{larger} was probably fed pixels as 0-255, and {smaller} as 0-1"
        )
        return f"The input scale is off by 255, so the preprocessing differs. {ranges}: {cause}."
    return (
        f"The input scale changed by {factor(change.ratio)}, so the preprocessing probably differs. {ranges}. "
        "If the input has outliers, another calibration method can also cause this."
    )


def _describe_changes(facts: Facts) -> tuple[str, str]:
    changed, common = facts.changed, len(facts.common)
    applied = [change for change in changed if not change.fused]
    most = changed[0]
    share = f"{len(changed):,} of {counted(common, 'scale')} changed"
    if not applied:
        extent = f"{share}, but only inside fused layers, where TensorRT applies none."
    elif most.distance < _ROUNDING:
        extent = f"{share}, by at most {percent(abs(most.ratio - 1))}, which is rounding."
    else:
        extent = f"{share}. The largest change is in '{most.name}' ({most.in_words})."
    if len(changed) <= max(common // 5, min(3, common // 2), 1):
        return "few-moved", f"{'One scale' if len(changed) == 1 else 'A few scales'} changed. {extent}"
    median = applied[len(applied) // 2] if applied else None
    if median and _ROUNDING <= median.distance < math.inf:
        size = median.in_words.lstrip("+-").replace("÷", "×")
        extent += f" The median change is {size}, which other samples, weights or methods can cause."
    slightly = " slightly" if most.distance < _SLIGHT else ""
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
        count, most = (
            counted(len(moved), "more scale"),
            max(moved, key=lambda change: change.distance).in_words,
        )
        remarks.append(f"If the renames are right, {count} changed, by up to {most}.")
    if unfitting := _input_that_fits_neither(facts):
        name, values = unfitting
        remarks.append(
            f"In the statistics '{name}' reaches {decimal(values.peak)}, which fits neither table, so the SQNRs "
            "and clipped shares describe another preprocessing."
        )
    if facts.header_changed:
        remarks.append("The header changed too.")
    if facts.tolerance:
        remarks.append(f"Scales within the tolerance of {100 * facts.tolerance:g}% count as the same.")
    return remarks


def _input_that_fits_neither(facts: Facts) -> "tuple[str, Histogram] | None":
    histograms = facts.context.statistics.histograms if facts.context.statistics else {}
    for name in facts.common:
        if name in (facts.context.inputs or ()) and (values := histograms.get(name)) and values.peak:
            scales = facts.a[name], facts.b[name]
            if all(is_usable(scale) and not _fits(scale, values) for scale in scales):
                return name, values
    return None


def _fits(scale: float, values: "Histogram") -> bool:
    """A range far below the peak still fits if it only clips outliers."""
    share_of_peak = range_of(scale) / values.peak
    return share_of_peak < _OTHER_PREPROCESSING and (
        share_of_peak * _OTHER_PREPROCESSING > 1 or values.clipped_share(range_of(scale)) < _OUTLIERS
    )


def _remedy(kind: str, facts: Facts) -> str:
    if kind in _REMEDIES:
        return _REMEDIES[kind]
    if kind == "preprocessing" and (moved := _changed_input(facts)):
        return _which_preprocessing(moved, facts)
    renamed = renamed_names(facts.renames)
    that_count = [change for change in facts.changed if not (change.fused or change.name in renamed)]
    if any(change.distance >= math.log1p(_SLIGHT) for change in that_count):
        return "Only the model's outputs tell which table is better. Measure both with calib eval."
    if not facts.same_names or facts.header_changed:
        return _REMEDIES["header-only" if facts.same_names else "names-only"]
    hint = f" A {option('tolerance')} of {_SLIGHT} ignores such small changes."
    return f"Either table will do.{hint if that_count else ''}"


def _which_preprocessing(moved: Change, facts: Facts) -> str:
    a, b = range_of(moved.a), range_of(moved.b)
    larger, smaller = "BA" if b > a else "AB"
    if not _is_255(moved):
        remedy = f"Keep A if the deployed input reaches about {decimal(a)}, and B if it reaches about {decimal(b)}."
    elif _is_divided_twice(moved):
        remedy = f"Keep {larger}, or calibrate {smaller} again with only one division."
    else:
        remedy = f"Keep {smaller} if the deployed model gets pixels as 0-1, and {larger} if it gets 0-255."
    if _input_that_fits_neither(facts):
        return f"{remedy} If it gets the statistics' preprocessing, calibrate again with that."
    if facts.context.statistics and (values := facts.context.statistics.histograms.get(moved.name)):
        return f"{remedy} In the statistics it reaches {decimal(values.peak)}."
    return remedy
