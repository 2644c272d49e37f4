"""Compares two tables. Two sets of statistics are handed on to `drift`."""

import math
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from calib.audit.changes import Change, Rename, guess_renames, is_within
from calib.audit.context import Context, ModelLike, StatisticsLike, is_statistics
from calib.audit.summary import header_or_none
from calib.audit.verdict import Facts, Verdict, verdict_on
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.table.scale import is_usable, range_of
from calib.table.table import Table, as_table, origin_of
from calib.text import notebook_html, printable

if TYPE_CHECKING:
    import pandas as pd

    from calib.audit.drift import Drift
    from calib.stats.statistics import Statistics

_EFFECTS = ("clipped_a", "clipped_b", "sqnr_db_a", "sqnr_db_b", "fused")


@dataclass(frozen=True, repr=False)
class Diff:
    """How table `b` differs from table `a`. `changed` has the largest change first, and fused tensors last."""

    a: Table
    b: Table
    parts: Verdict
    changed: tuple[Change, ...]
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    renames: tuple[Rename, ...]
    same: int
    tolerance: float
    context: Context

    @property
    def kind(self) -> str:
        return self.parts.kind

    @property
    def verdict(self) -> str:
        return " ".join(self.parts.lines)

    @property
    def differs(self) -> bool:
        return self.kind != "same"

    @property
    def has_effects(self) -> bool:
        return any(change.has_effects for change in self.changed)

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `calib diff`."""
        return {
            "kind": self.kind,
            "verdict": self.verdict,
            "header_a": header_or_none(self.a),
            "header_b": header_or_none(self.b),
            "changed": [_record(change) for change in self.changed],
            "only_a": list(self.only_a),
            "only_b": list(self.only_b),
            "renames": [asdict(rename) for rename in self.renames],
            "same": self.same,
        }

    def to_frame(self) -> "pd.DataFrame":
        """A DataFrame with a row for each changed, removed or added tensor."""
        import pandas as pd

        columns, rows = self.records()
        numbers = set(columns) - {"name", "status", "fused", "probably"}
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(numbers, float))

    def records(self) -> tuple[list[str], list[dict[str, Any]]]:
        """The columns and rows of the frame and the CSV. `probably` is the guessed name on the other side."""
        in_b = {rename.a: rename.b for rename in self.renames}
        in_a = {rename.b: rename.a for rename in self.renames}
        rows = [
            {**_record(change), "status": "changed", "probably": in_b.get(change.name)}
            for change in self.changed
        ]
        for side, table, names, guesses in (
            ("a", self.a, self.only_a, in_b),
            ("b", self.b, self.only_b, in_a),
        ):
            for name in names:
                scales = {side: table[name], f"range_{side}": range_of(table[name])}
                rows.append({"name": name, "status": f"only_{side}", **scales, "probably": guesses.get(name)})
        effects = _EFFECTS if self.has_effects else ()
        return ["name", "status", "a", "b", "ratio", "range_a", "range_b", *effects, "probably"], rows

    def __repr__(self) -> str:
        return f"<Diff: {printable(self.verdict)}>"

    def _repr_html_(self) -> str:
        return notebook_html(self.verdict, self.to_frame())


def diff(
    a: "Table | Statistics | PathLike",
    b: "Table | Statistics | PathLike",
    *,
    tolerance: float = 0.0,
    ignore_header: bool = False,
    model: "ModelLike | None" = None,
    stats: "StatisticsLike | None" = None,
) -> "Diff | Drift":
    """Compare two calibration tables, and say what the difference means.

    Given two statistics or their paths, tell instead whether the data of `b` has drifted from that of `a`.

    Args:
        a: The old table, or the path of one in any format.
        b: The new table.
        tolerance: The fraction of A's scale by which B's may differ and still count as the same.
        ignore_header: Whether to compare only the scales.
        model: The float model, which tells which tensors are inputs.
        stats: Statistics or their path, to show what each change does to the tensor's values.

    Returns:
        A `Diff`, with `differs`, `kind`, `verdict`, `changed`, `only_a`, `only_b` and `renames`. For statistics,
        a `Drift`, with `differs`, `kind`, `verdict`, `cause` and `moved`.

    Example:
        print(calib.diff("old.cache", "new.cache", tolerance=0.01).verdict)
    """
    sides: list[Any] = [a, b]
    if not any(map(is_statistics, sides)):
        return compare(
            as_table(sides[0]), as_table(sides[1]), Context.of(model, stats), tolerance, ignore_header
        )
    if not all(map(is_statistics, sides)):
        # A side that cannot be read at all has a more helpful error of its own.
        as_table(next(side for side in sides if not is_statistics(side)))
        raise CalibError(
            "A table cannot be compared with statistics. Give two tables, or two statistics files. "
            f"To see what a change of tables does to the values, give the statistics as {option('stats')}."
        )
    given = {"tolerance": tolerance, "ignore_header": ignore_header, "model": model, "stats": stats}
    if unused := [name for name, value in given.items() if value]:
        raise CalibError(f"{option(unused[0])} is only for tables, and these are statistics. Leave it out.")
    from calib.audit.drift import drift

    return drift(*sides)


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
    if context.statistics is not None:
        changed = _with_effects(changed, context.statistics)
    changed.sort(key=lambda change: (change.fused, -change.distance))
    only_a, only_b = tuple(name for name in a if name not in b), tuple(name for name in b if name not in a)
    renames = guess_renames(a, b, only_a, only_b, [change.name for change in changed])
    compare_headers = origin_of(a).has_header and origin_of(b).has_header and not ignore_header
    header_changed = compare_headers and a.header != b.header
    verdict = verdict_on(Facts(a, b, changed, common, renames, header_changed, tolerance, context))
    same = len(common) - len(changed)
    return Diff(a, b, verdict, tuple(changed), only_a, only_b, tuple(renames), same, tolerance, context)


def _with_effects(changed: list[Change], statistics: "Statistics") -> list[Change]:
    from calib.audit.values import range_effect

    fused = statistics.fused

    def with_effects(change: Change) -> Change:
        figures: dict[str, Any] = {"fused": change.name in fused}
        for side, scale in (("a", change.a), ("b", change.b)):
            if change.name in statistics.histograms and is_usable(scale):
                effect = range_effect(statistics.histograms[change.name], range_of(scale))
                figures |= {f"clipped_{side}": effect.clipped, f"sqnr_db_{side}": effect.sqnr_db}
        return replace(change, **figures)

    return list(map(with_effects, changed))


def _record(change: Change) -> dict[str, Any]:
    record = {"name": change.name, "a": change.a, "b": change.b, "ratio": change.ratio}
    record |= {"range_a": range_of(change.a), "range_b": range_of(change.b)}
    if change.has_effects:
        record |= {key: getattr(change, key) for key in _EFFECTS}
    return record
