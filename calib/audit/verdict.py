"""A diff's verdict: the answer, the evidence for it, and what to do."""

import math
from dataclasses import dataclass

from calib.audit.changes import Change, broken_value, distance, is_255
from calib.audit.commands import Commands, Remedy, command, ending_in, file_of, new_file
from calib.audit.comparison import comparison, gain_db
from calib.audit.context import Context
from calib.audit.diagnosis import (
    OTHER_PREPROCESSING,
    SLIGHT,
    Facts,
    changed_input,
    diagnose,
    is_divided_twice,
)
from calib.audit.formatting import decimal
from calib.audit.renames import renamed_names
from calib.table.scale import is_usable, range_of
from calib.text import counted, some

# The largest share of an input's values that calibration clips as outliers.
_OUTLIERS = 0.05
_ADVICE = {
    "same": "",
    "another-network": "Check the paths. A table only fits the model that it was made from.",
    "header-only": "Keep the table whose header names the TensorRT version that builds the engine.",
    "names-only": "Keep the table that was made from the model that you build. A tensor with no scale stays in float.",
    "one-factor": "Calibration does not do that, so check how the tables were converted, and keep the original.",
}


@dataclass(frozen=True)
class Verdict:
    """`headline` is one short sentence that quotes no name. `better` is "a", "b" or None."""

    kind: str
    headline: str
    evidence: str
    remedy: str
    command: str | None
    better: str | None

    @property
    def lines(self) -> list[str]:
        return [line for line in (self.headline, self.evidence, ending_in(self.remedy, self.command)) if line]


def verdict_on(facts: Facts, context: Context) -> Verdict:
    """What matters most comes first: broken scales, then the preprocessing, then which table is better."""
    a, b, changed = facts.a, facts.b, facts.changed
    kind, diagnosis = diagnose(facts)
    sentences, remedy, better = [diagnosis], _without_statistics(kind, facts), None
    if kind != "another-network":
        if any(gain_db(change) is not None for change in changed):
            better, answer = comparison(changed, context.fused())
            sentences.insert(1 if kind == "preprocessing" else 0, answer)
            advice = (
                f"Keep {better.upper() if better else 'either'}, but confirm that on the model's outputs."
            )
            remedy = advice, Commands.of(a, context).evaluate(b)
        if kind == "preprocessing" and (change := changed_input(facts)):
            remedy = _for_preprocessing(change, facts, context)
        # A name that only A has is gone, and so is no longer broken.
        in_a = [change.name for change in changed if is_usable(change.b) and not is_usable(change.a)]
        in_b = [name for name, scale in b.items() if not is_usable(scale) and is_usable(a.get(name, 1))]
        for table, names, where, advice in (
            (a, in_a, "A that B fixes", "Keep B, or fix A"),
            (b, in_b, "B", "Keep A, or fix B" if a and not in_a else "Fix B"),
        ):
            if names:
                values = " or ".join(dict.fromkeys(broken_value(table[name]) for name in names))
                are, file = "is" if len(names) == 1 else "are", file_of(table)
                count = counted(len(names), "broken scale")
                sentences.insert(0, f"There {are} {count} in {where}. {some(names, 3)} {are} {values}.")
                remedy = f"{advice} as lint advises.", file and command("lint", file)
    headline, stop, evidence = " ".join(sentences).partition(". ")
    return Verdict(kind, headline + stop.strip(), evidence, *remedy, better)


def _for_preprocessing(change: Change, facts: Facts, context: Context) -> Remedy:
    a, b = range_of(change.a), range_of(change.b)
    larger, smaller = "BA" if b > a else "AB"
    if context.statistics and (values := context.statistics.histograms.get(change.name)) and values.peak:
        nearer = "A" if abs(math.log(a / values.peak)) < abs(math.log(b / values.peak)) else "B"
        table, range_ = (facts.a, a) if nearer == "A" else (facts.b, b)
        # A range below the peak still fits if it only clips outliers.
        fits = range_ < OTHER_PREPROCESSING * values.peak and (
            range_ * OTHER_PREPROCESSING > values.peak or values.clipped_share(range_) < _OUTLIERS
        )
        reach = f"In the statistics the input reaches {decimal(values.peak)}"
        condition = "they were collected with the deployed preprocessing"
        advice = (
            f"{reach}, so keep {nearer} if {condition}. You can also make a new table with that preprocessing."
            if fits
            else f"{reach}, which fits neither table. If {condition}, make a new table."
        )
        commands = Commands.of(table, context)
        return advice, commands.recalibrate("auto") or commands.recalibrate("mse")
    if not is_255(change):
        advice = (
            f"Keep A if the deployed input reaches about {decimal(a)}, and B if it reaches about {decimal(b)}. "
            "Otherwise, calibrate again with the deployed --divide, --mean and --std."
        )
    elif is_divided_twice(change):
        advice = f"Keep {larger}, or calibrate {smaller} again with only one division."
    else:
        advice = (
            f"Keep {smaller} if the deployed model gets pixels as 0-1, and {larger} if it gets 0-255. "
            "To calibrate again, pass --divide 255 for 0-1, or --divide 1 for 0-255."
        )
    # Calibrating takes the model and the data, which two tables do not name.
    if not ((first := file_of(facts.a)) and (second := file_of(facts.b))):
        return advice, None
    plot = command("plot", first, second, "--kind", "compare", "-o", new_file(second, "compare", ".png"))
    return f"{advice} A plot shows which other tensors are affected.", plot


def _without_statistics(kind: str, facts: Facts) -> Remedy:
    if kind in _ADVICE:
        return _ADVICE[kind], None
    renamed = renamed_names(facts.renames)
    if any(distance(change) >= math.log1p(SLIGHT) and change.name not in renamed for change in facts.changed):
        return (
            "The tables alone cannot tell which is better. Add --stats, with statistics of this model.",
            None,
        )
    if not facts.same_names or facts.header_changed:
        return _ADVICE["header-only" if facts.same_names else "names-only"], None
    a, b = file_of(facts.a), file_of(facts.b)
    tolerant = a and b and command("diff", a, b, "--tolerance", str(SLIGHT))
    return f"Either table will do. A tolerance of {SLIGHT:.0%} ignores such small changes.", tolerant
