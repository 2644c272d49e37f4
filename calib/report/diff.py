"""A diff as sections of cells, and those as CSV, Markdown and a page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from calib.audit.changes import Change, renamed_names
from calib.audit.diff import Diff
from calib.audit.formatting import decibels, decimal, factor, percent
from calib.audit.names import natural_key
from calib.audit.summary import axis_limits, header_in_words, header_or_none
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.report import markdown
from calib.report.page import for_chart, write_page
from calib.table.formats.rows import as_cell, csv_text
from calib.table.scale import is_usable, range_of
from calib.table.table import Table, origin_of
from calib.text import printable

# A style is a colour, which a tensor's dots and its row share.
_LEGEND = {
    "up": "larger in B",
    "down": "smaller in B",
    "broken": "zero, negative, infinite or NaN",
    "fused": "fused, so never applied",
    "same": "unchanged",
}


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


def in_order(difference: Diff, order: Order) -> Diff:
    if order is Order.change:
        return difference
    context = difference.context
    if order is Order.graph and not context.places:
        raise CalibError(
            f"A table does not record the graph's order. Add {option('model')} or {option('stats')} to sort by it."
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


def diff_csv(difference: Diff) -> str:
    def cell(value: str | float | None) -> str:
        if value is None:
            return ""
        return as_cell(printable(value)) if isinstance(value, str) else f"{value:.9g}"

    columns, rows = difference.records()
    return csv_text([columns, *([cell(row.get(key)) for key in columns] for row in rows)])


def diff_markdown(difference: Diff, top: int | None = 25) -> list[str]:
    verdict = difference.parts
    lines = [f"**{verdict.headline}** {markdown.prose(verdict.evidence)}".rstrip(), ""]
    if verdict.remedy:
        lines += [markdown.prose(verdict.remedy), ""]
    files = [
        (
            side,
            *map(markdown.code, (origin_of(table).source, header_or_none(table) or "none")),
            f"{len(table):,}",
        )
        for side, table in (("A", difference.a), ("B", difference.b))
    ]
    lines += markdown.table(("", "File", "Header", "Tensors"), files, right=(3,))
    for place, section in enumerate(sections(difference, top)):
        figures = section.figures
        rows = ([*row[:figures], *map(markdown.code, row[figures:])] for row in section.rows)
        body = markdown.table(section.columns, rows, right=range(figures))
        if section.total > len(section.rows):
            body += ["", f"... and {section.total - len(section.rows):,} more."]
        lines += ["", *markdown.details(f"{section.title}: {section.total:,}", body, opened=place == 0)]
    return lines


def write_diff_report(path: PathLike, difference: Diff, order: Order = Order.change) -> None:
    """`order` is the one that the changes are in."""
    a, b, context = difference.a, difference.b, difference.context
    common = sorted((name for name in a if name in b), key=context.graph_key)
    renamed = renamed_names(difference.renames)
    longest = max((each.distance for each in difference.changed if each.distance < math.inf), default=0.0)
    rows = {change.name: _page_row(change, longest, renamed) for change in difference.changed}
    unchanged = {"step": 0, "style": "same"}
    marks = {name: rows.get(name, unchanged) for name in common}
    points = [
        (printable(name), *(for_chart(range_of(t[name])) for t in (a, b)), mark["step"], mark["style"])
        for name, mark in marks.items()
    ]
    styles = {mark["style"] for mark in marks.values()}
    write_page(
        path,
        "diff.html",
        diff=difference,
        verdict=difference.parts,
        files=[(side, origin_of(t).source, header_in_words(t), len(t)) for side, t in (("A", a), ("B", b))],
        chart_order="graph order" if context.places else "the order of A's lines",
        sorted_by={Order.change: ("size", "descending"), Order.name: ("tensor", "ascending")}.get(order),
        legend={style: words for style, words in _LEGEND.items() if style in styles},
        places={name: place for place, name in enumerate(common)},
        rows=list(rows.values()),
        unchanged=[(name, range_of(a[name]), range_of(b[name])) for name in common if name not in rows],
        sections=sections(difference, None)[bool(rows) :],
        data={"points": points, "limits": axis_limits(range_of(t[name]) for t in (a, b) for name in common)},
    )


def _page_row(change: Change, longest: float, renamed: set[str]) -> dict[str, Any]:
    size = change.distance
    if size == math.inf:
        is_down = change.b <= 0 or (is_usable(change.b) and change.a == math.inf)
        style, step, bar, start = "broken", -math.inf if is_down else math.inf, 100.0, 0.0
    else:
        step, bar = math.log(change.ratio), max(round(50 * size / longest, 1), 0.8)
        style, start = ("up", 50) if step > 0 else ("down", round(50 - bar, 1))
    return {
        "change": change,
        "note": _note(change, renamed),
        "style": "fused" if change.fused and style != "broken" else style,
        "step": for_chart(step),
        "size": "" if change.fused else for_chart(size),
        "bar": bar,
        "bar_start": start,
        "range_a": range_of(change.a),
        "range_b": range_of(change.b),
    }


def _note(change: Change, renamed: set[str]) -> str:
    return "renumbered" if change.name in renamed else "fused" if change.fused else ""


def _changed(difference: Diff, top: int | None, renamed: set[str]) -> Section:
    has_effects = difference.has_effects
    has_notes = any(_note(change, renamed) for change in difference.changed[:top])
    columns = ["change", "range A", "range B", *["clipped", "SQNR"] * has_effects, *["note"] * has_notes]
    rows = [
        [
            change.in_words,
            decimal(range_of(change.a)),
            decimal(range_of(change.b)),
            *(_effect_cells(change) if has_effects else ()),
            *[_note(change, renamed)] * has_notes,
            change.name,
        ]
        for change in difference.changed[:top]
    ]
    return Section("Changed", [*columns, "tensor"], len(columns), rows, len(difference.changed))


def _effect_cells(change: Change) -> tuple[str, str]:
    def step(a: float | None, b: float | None, show: Callable[[float], str]) -> str:
        return " → ".join("?" if value is None else show(value) for value in (a, b))

    if not change.has_effects:
        return "", ""
    return step(change.clipped_a, change.clipped_b, percent), step(
        change.sqnr_db_a, change.sqnr_db_b, decibels
    )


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
