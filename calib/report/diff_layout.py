"""A diff as sections of cells, which the text, Markdown and HTML reports all show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from calib.audit.changes import Change, in_words
from calib.audit.comparison import gain_db
from calib.audit.context import Context
from calib.audit.diff import Diff, has_effects
from calib.audit.formatting import decibels, decimal, factor, percent
from calib.audit.names import natural_key
from calib.audit.renames import renamed_names
from calib.errors import CalibError
from calib.table.scale import range_of
from calib.table.table import Table


class Order(str, Enum):
    change = "change"
    graph = "graph"
    name = "name"


@dataclass(frozen=True)
class Section:
    """Each row starts with `figures` cells of numbers, and ends with tensor names."""

    title: str
    columns: Sequence[str]
    figures: int
    rows: Sequence[Sequence[str]]
    total: int


def in_order(difference: Diff, order: Order, context: Context) -> Diff:
    if order is Order.change:
        return difference
    if order is Order.graph and not context.places:
        raise CalibError(
            "A table does not record the graph's order. Add --model or --stats to use --sort graph."
        )
    key: Callable[[str], tuple[object, ...]] = context.graph_key if order is Order.graph else natural_key
    return replace(
        difference,
        changed=tuple(sorted(difference.changed, key=lambda change: key(change.name))),
        only_a=tuple(sorted(difference.only_a, key=key)),
        only_b=tuple(sorted(difference.only_b, key=key)),
        renames=tuple(sorted(difference.renames, key=lambda rename: key(rename.a))),
    )


def sections(difference: Diff, top: int | None) -> list[Section]:
    """The sections that have rows, each cut to its first `top`. A renamed tensor is listed once."""
    renamed = renamed_names(difference.renames)
    found = [
        _changed(difference, top, renamed),
        _only_in("A", difference.a, difference.only_a, renamed, top),
        _only_in("B", difference.b, difference.only_b, renamed, top),
        _renamed(difference, top),
    ]
    return [section for section in found if section.total]


def gain_cell(change: Change) -> str:
    gain = gain_db(change)
    return "" if gain is None else f"{round(gain, 1) + 0.0:+.1f} dB"


def _effect_cells(change: Change) -> tuple[str, ...]:
    def step(a: float | None, b: float | None, show: Callable[[float], str]) -> str:
        return " → ".join("?" if value is None else show(value) for value in (a, b))

    if gain_db(change) is None:
        return "", "", ""
    clipped = step(change.clipped_a, change.clipped_b, percent)
    return clipped, step(change.sqnr_db_a, change.sqnr_db_b, decibels), gain_cell(change)


def _changed(difference: Diff, top: int | None, renamed: set[str]) -> Section:
    effects = has_effects(difference)
    has_guesses = any(change.name in renamed for change in difference.changed)
    columns = ["change", "range A", "range B", *["clipped", "SQNR", "gain"] * effects]
    columns += [*["guess"] * has_guesses, "tensor"]
    rows = [
        [
            in_words(change),
            decimal(range_of(change.a)),
            decimal(range_of(change.b)),
            *(_effect_cells(change) if effects else ()),
            *["renumbered" if change.name in renamed else ""] * has_guesses,
            change.name,
        ]
        for change in difference.changed[:top]
    ]
    return Section("Changed", columns, len(columns) - 1, rows, len(difference.changed))


def _only_in(side: str, table: Table, only: Sequence[str], renamed: set[str], top: int | None) -> Section:
    names = [name for name in only if name not in renamed]
    title = f"Only in {side}" if len(names) == len(only) else f"Only in {side} (not renamed)"
    rows = [(decimal(range_of(table[name])), name) for name in names[:top]]
    return Section(title, ("range", "tensor"), 1, rows, len(names))


def _renamed(difference: Diff, top: int | None) -> Section:
    rows = []
    for rename in difference.renames[:top]:
        a, b = difference.a[rename.a], difference.b[rename.b]
        evidence = rename.evidence if a == b else f"{rename.evidence}, {factor(b / a)}"
        rows.append((decimal(range_of(a)), evidence, rename.a, rename.b))
    columns = ("range A", "evidence", "name in A", "name in B")
    return Section("Probably renamed", columns, 2, rows, len(difference.renames))
