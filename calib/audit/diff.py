"""Compares two tables."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from calib.audit.changes import Change, distance, is_within
from calib.audit.comparison import gain_db
from calib.audit.context import Context, ModelLike, StatisticsLike
from calib.audit.diagnosis import Facts
from calib.audit.renames import Rename, guess_renames
from calib.audit.verdict import Verdict, verdict_on
from calib.errors import CalibError
from calib.files import PathLike
from calib.table.scale import range_of
from calib.table.table import Table, as_table, origin_of
from calib.text import notebook_html, printable

if TYPE_CHECKING:
    import pandas as pd

_EFFECTS = ("clipped_a", "clipped_b", "sqnr_db_a", "sqnr_db_b")


@dataclass(frozen=True, repr=False)
class Diff:
    """How table `b` differs from table `a`. `changed` has the largest change first."""

    a: Table
    b: Table
    parts: Verdict
    changed: tuple[Change, ...]
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    renames: tuple[Rename, ...]
    same: int
    tolerance: float

    @property
    def kind(self) -> str:
        return self.parts.kind

    @property
    def verdict(self) -> str:
        return " ".join(self.parts.lines)

    @property
    def better(self) -> str | None:
        """Either "a" or "b", by the tensors' SQNR. None for a tie, and without statistics."""
        return self.parts.better

    @property
    def differs(self) -> bool:
        return self.kind != "same"

    def to_frame(self) -> "pd.DataFrame":
        """A DataFrame with a row for each changed, removed or added tensor."""
        import pandas as pd

        columns = record_columns(self)
        frame = pd.DataFrame(records(self), columns=columns)
        return frame.astype(dict.fromkeys(columns[2:-1], float))

    def __repr__(self) -> str:
        return f"<Diff: {printable(self.verdict)}>"

    def _repr_html_(self) -> str:
        return notebook_html(self.verdict, self.to_frame())


def diff(
    a: Table | PathLike,
    b: Table | PathLike,
    *,
    tolerance: float = 0.0,
    model: "ModelLike | None" = None,
    stats: "StatisticsLike | None" = None,
) -> Diff:
    """Compare two calibration tables, and say what the difference means.

    Args:
        a: The old table, or the path of one in any format.
        b: The new table.
        tolerance: The fraction of A's scale by which B's may differ and still count as the same.
        model: The float model, which tells which tensors are inputs.
        stats: Statistics or their path, to measure each change's effect and say which table is better.

    Returns:
        A `Diff`, with `differs`, `kind`, `verdict`, `better`, `changed`, `only_a`, `only_b` and `renames`.

    Example:
        print(calib.diff("old.cache", "new.cache", tolerance=0.01).verdict)
    """
    return compare(as_table(a), as_table(b), Context.of(model, stats), tolerance)


def compare(
    a: Table, b: Table, context: Context, tolerance: float = 0.0, ignore_header: bool = False
) -> Diff:
    if not 0 <= tolerance < math.inf:
        raise CalibError(
            f"The tolerance cannot be {tolerance}. Give a fraction of 0 or more, such as 0.01 for 1%."
        )
    context.check_covers(a, b)
    common = [name for name in a if name in b]
    changed = [
        Change(name, a[name], b[name]) for name in common if not is_within(a[name], b[name], tolerance)
    ]
    changed.sort(key=distance, reverse=True)
    only_a, only_b = tuple(name for name in a if name not in b), tuple(name for name in b if name not in a)
    renames = guess_renames(a, b, only_a, only_b, [change.name for change in changed])
    compare_headers = origin_of(a).has_header and origin_of(b).has_header and not ignore_header
    header_changed = compare_headers and a.header != b.header
    if context.statistics is not None:
        changed = [_with_effects(change, context) for change in changed]
    facts = Facts(a, b, changed, common, renames, header_changed, tolerance, context.inputs)
    verdict = verdict_on(facts, context)
    same = len(common) - len(changed)
    return Diff(a, b, verdict, tuple(changed), only_a, only_b, tuple(renames), same, tolerance)


def has_effects(difference: Diff) -> bool:
    return any(gain_db(change) is not None for change in difference.changed)


def record_columns(difference: Diff) -> list[str]:
    effects = _EFFECTS if has_effects(difference) else ()
    return ["name", "status", "a", "b", "ratio", "range_a", "range_b", *effects, "probably"]


def records(difference: Diff) -> list[dict[str, Any]]:
    """The rows of the frame and of the CSV. `probably` is the tensor's guessed name on the other side."""
    in_b = {rename.a: rename.b for rename in difference.renames}
    in_a = {rename.b: rename.a for rename in difference.renames}
    rows = [
        {**change_record(change), "status": "changed", "probably": in_b.get(change.name)}
        for change in difference.changed
    ]
    sides = (("a", difference.a, difference.only_a, in_b), ("b", difference.b, difference.only_b, in_a))
    for side, table, names, guesses in sides:
        for name in names:
            scales = {side: table[name], f"range_{side}": range_of(table[name])}
            rows.append({"name": name, "status": f"only_{side}", **scales, "probably": guesses.get(name)})
    return rows


def change_record(change: Change) -> dict[str, Any]:
    record = {"name": change.name, "a": change.a, "b": change.b, "ratio": change.ratio}
    record |= {"range_a": range_of(change.a), "range_b": range_of(change.b)}
    if gain_db(change) is not None:
        record |= {key: getattr(change, key) for key in _EFFECTS}
    return record


def _with_effects(change: Change, context: Context) -> Change:
    clipped_a, sqnr_db_a = context.effect(change.name, change.a)
    clipped_b, sqnr_db_b = context.effect(change.name, change.b)
    return replace(change, clipped_a=clipped_a, clipped_b=clipped_b, sqnr_db_a=sqnr_db_a, sqnr_db_b=sqnr_db_b)
