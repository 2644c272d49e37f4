"""The warnings about a table and its statistics, which the terminal, lint and the run report all show.

There is one warning for each cause, graded by its likely harm. benchmarks/table_warnings.py compares them with
measured loss.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from calib.audit.commands import MOST_NAMES, Commands, Remedy, ending_in, repeated
from calib.audit.formatting import decibels, decimal, percent
from calib.audit.range_effects import (
    POOR_DB,
    RangeEffect,
    best_effects,
    fused_tensors,
    outlier_tensors,
    range_effects,
)
from calib.judge.evaluation import Evaluation
from calib.stats.concerns import Concern, concerns, is_transformer
from calib.stats.head import find_head
from calib.stats.statistics import Statistics
from calib.table.table import Table
from calib.text import counted, some

# "risky" means that the harm may be anything from slight to total, and only a measurement can tell.
Grade = Literal["severe", "risky", "moderate", "note"]
# A poor SQNR is the table's fault if another range gains this much, which is one bit.
_AVOIDABLE_DB = 6
# A cause is severe if the noise of all its tensors adds up to an SQNR under this.
_SEVERE_DB = 10
_WASTED_FACTOR = 4


@dataclass(frozen=True)
class Advice:
    """One warning. `message` names a few tensors, and `tensors` has a sentence for each one that is affected."""

    rule: str
    grade: Grade
    message: str
    remedy: str
    command: str | None
    tensors: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        prefix = "Severe: " if self.grade == "severe" else ""
        return f"{prefix}{self.message} {ending_in(self.remedy, self.command)}"


def advise(
    stats: Statistics, table: Table, commands: Commands, *, measured: Evaluation | None = None
) -> list[Advice]:
    """The warnings, worst first. If the outputs were `measured`, those figures judge the ranges, not the histograms."""
    by_rule: dict[str, list[Concern]] = {}
    for concern in concerns(stats, table):
        by_rule.setdefault(concern.rule, []).append(concern)
    if is_transformer(stats):
        for about_masks in ("mask", "all-zero"):  # With no padding, an attention mask is zero throughout.
            by_rule.pop(about_masks, None)
        message = "This model is a transformer, and a calibration table alone loses much of its accuracy."
        found = [Advice("transformer", "severe", message, "Tune a Q/DQ model instead.", commands.tune())]
    else:
        ignored = fused_tensors(stats) | {concern.tensor for group in by_rule.values() for concern in group}
        effects = [each for each in range_effects(table, stats) if each.name not in ignored]
        outliers = outlier_tensors(stats, [each.name for each in effects])
        if measured:
            found = list(_measured_loss(measured, outliers, commands))
        else:
            found = list(_bad_ranges(stats, effects, commands, has_outliers=bool(outliers)))
            found += [_unmeasured_outliers(outliers, commands)] if outliers else []
    found += (_from_concerns(group, stats, table, commands) for group in by_rule.values())
    return sorted(found, key=lambda advice: get_args(Grade).index(advice.grade))


def _from_concerns(group: Sequence[Concern], stats: Statistics, table: Table, commands: Commands) -> Advice:
    first = group[0]
    if first.tensor is None:
        if command := commands.run_on_all_samples():
            return Advice(first.rule, "moderate", first.message, "Calibrate on all of the data.", command)
        remedy = f"{first.remedy} Until you have them, measure what this table loses."
        return Advice(first.rule, "moderate", first.message, remedy, commands.evaluate())
    tensors = {concern.tensor or "": concern.message for concern in group}
    others = f" The same is true of {some(list(tensors)[1:], 3)}." if group[1:] else ""
    command = commands.exclude(table, (name for concern in group for name in concern.in_float))
    if first.rule == "mixed-ranges" and first.tensor in (head := find_head(stats.tensors)):
        # The box decoding before the Concat costs accuracy too, and a new table leaves all of it in float.
        exclusions = repeated("--exclude", (name for name in head if name in table))
        command = commands.recalibrate("auto") or commands.convert(*exclusions)
    grade: Grade = "moderate" if first.rule == "all-zero" else "severe"
    return Advice(first.rule, grade, first.message + others, first.remedy, command, tensors)


def _bad_ranges(
    stats: Statistics, effects: Sequence[RangeEffect], commands: Commands, *, has_outliers: bool
) -> Iterator[Advice]:
    """In a model that `has_outliers`, clipping them may be the lesser harm, and least squared error the greater."""
    best = best_effects((each.name for each in effects if each.sqnr_db < POOR_DB), stats)
    harmed = [e for e in effects if e.name in best and best[e.name].sqnr_db - e.sqnr_db >= _AVOIDABLE_DB]
    clipped = [each for each in harmed if each.range < best[each.name].range]
    wasted = [each for each in harmed if each.range > best[each.name].range]
    for rule, fault, group in (("heavy-clipping", "narrow", clipped), ("wasted-range", "wide", wasted)):
        if not group:
            continue
        is_trade_off = has_outliers and group is clipped and all(each.clipped < 0.5 for each in group)
        total_db = -10 * math.log10(sum(10 ** (-each.sqnr_db / 10) for each in group))
        is_severe = total_db < _SEVERE_DB and not is_trade_off
        tensors = {
            each.name: f"'{each.name}' has an SQNR of {decibels(each.sqnr_db)} with the range "
            f"{decimal(each.range)}, which clips {percent(each.clipped)} of its values. "
            f"The range {decimal(best[each.name].range)} would give {decibels(best[each.name].sqnr_db)}."
            for each in group
        }
        message = (
            f"The range is much too {fault} for {some(list(tensors), 3)}, which "
            f"{'will probably' if is_severe else 'may'} cost accuracy. "
            f"{tensors[min(group, key=lambda each: each.sqnr_db).name]}"
        )
        remedy = _recalibration(commands, None if is_trade_off else [best[each.name] for each in group])
        yield Advice(rule, "severe" if is_severe else "moderate", message, *remedy, tensors)
    # A tensor that takes its input's scale cannot have a narrower range of its own.
    own = {tensor.name for tensor in stats.tensors if not tensor.scale_from}
    tensors = {
        each.name: f"'{each.name}' has the range {decimal(each.range)} but only reaches {decimal(each.peak)}, "
        f"so {min(math.log2(each.range / each.peak), 8):.1f} of its 8 bits are unused."
        for each in effects
        if each.name in own and 0 < each.peak * _WASTED_FACTOR < each.range
    }
    if tensors and not harmed:
        message = f"The range is over {_WASTED_FACTOR} times the largest value of {some(list(tensors), 3)}."
        yield Advice("wasted-range", "note", message, *_recalibration(commands, []), tensors)


def _recalibration(commands: Commands, best: Sequence[RangeEffect] | None) -> Remedy:
    """The most reliable remedy whose files are available. `best` is None where least squared error is unsafe."""
    if (command := commands.recalibrate("auto")) or best is None:
        return "Calibrate with --method auto, which measures how the ranges affect the outputs.", command
    ranges = repeated("--set-range", (f"{each.name}={each.range:.4g}" for each in best[:MOST_NAMES]))
    if command := commands.recalibrate("mse") or (commands.convert(*ranges) if ranges else None):
        return "Use the ranges with the least squared error.", command
    return "Calibrate again with --method auto or --method mse.", None


def _measured_loss(found: Evaluation, outliers: Mapping[str, float], commands: Commands) -> Iterator[Advice]:
    """The ranges are the best that were found, so another table is no remedy."""
    evidence, is_ruined = found.verdict("").evidence, any(each.is_ruin for each in found.checks)
    evidence = f"{evidence.removesuffix('.')} (simulated on {counted(found.samples, 'sample')})."
    cause, tensors = _no_range_fits(outliers)
    if found.grade == "poor":
        harm = "ruins the model, so do not ship it" if is_ruined else "loses much of the model's accuracy"
        message = f"This table {harm}. {evidence} {cause or 'No other method did better.'}"
        remedy = "Use calib tune, whose Q/DQ model rescales channels and refits weights as no table can."
        severity: Grade = "severe" if is_ruined else "moderate"
        yield Advice("measured-loss", severity, message, remedy, commands.tune(), tensors)
    elif outliers:
        message = f"{cause} The table shows no large loss so far. {evidence}"
        remedy = (
            "Check it on other data with calib eval before you ship it. If it loses too much, use calib tune."
        )
        yield Advice("small-values", "risky", message, remedy, commands.tune(), tensors)


def _unmeasured_outliers(outliers: Mapping[str, float], commands: Commands) -> Advice:
    cause, tensors = _no_range_fits(outliers)
    message = f"{cause} Histograms cannot tell what that costs, and it can ruin the model."
    remedy, command = _recalibration(commands, None)
    remedy = f"Do not ship this table without checking its accuracy with calib eval. {remedy}"
    return Advice("small-values", "risky", message, remedy, command, tensors)


def _no_range_fits(outliers: Mapping[str, float]) -> tuple[str, dict[str, str]]:
    """A sentence about all of the tensors, which is empty if there are none, and one about each."""
    if not outliers:
        return "", {}
    cause = (
        f"No INT8 range fits {some(list(outliers), 3)}: a range that covers the outliers rounds most other values "
        "to zero."
    )
    return cause, {
        name: f"'{name}' has outliers: a range that covers them rounds {percent(share)} of its non-zero values to zero."
        for name, share in outliers.items()
    }
