"""A diff as an HTML report."""

import math
from collections.abc import Callable
from typing import Any

from calib.audit.changes import Change, distance, in_words
from calib.audit.comparison import gain_db, winner
from calib.audit.diff import Diff, has_effects
from calib.audit.renames import renamed_names
from calib.audit.summary import axis_limits, header_in_words
from calib.files import PathLike
from calib.report.diff_layout import Order, gain_cell, sections
from calib.report.page import for_chart, write_page
from calib.table.scale import is_usable, range_of
from calib.table.table import origin_of
from calib.text import printable

# A style is a colour, which a tensor's dots and its row share.
_LEGEND = {
    "better": "better in B",
    "worse": "worse in B",
    "level": "no better or worse",
    "up": "larger in B",
    "down": "smaller in B",
    "broken": "zero, negative, infinite or NaN",
    "same": "unchanged",
}


def write_diff_report(
    path: PathLike, difference: Diff, graph_key: Callable[[str], Any] | None, order: Order
) -> None:
    """`graph_key` sorts names into the graph's order, where that is known. `order` is that of the changes."""
    a, b = difference.a, difference.b
    common = [name for name in a if name in b]
    if graph_key:
        common.sort(key=graph_key)
    renamed, effects = renamed_names(difference.renames), has_effects(difference)
    longest = max((size for size in map(distance, difference.changed) if size < math.inf), default=0.0)
    rows = {change.name: _row(change, longest, effects) for change in difference.changed}
    steps = {name: row["step"] for name, row in rows.items()}
    styles = {name: rows[name]["style"] if name in rows else "same" for name in common}
    points = [
        (printable(name), *(for_chart(range_of(t[name])) for t in (a, b)), steps.get(name, 0), style)
        for name, style in styles.items()
    ]
    write_page(
        path,
        "diff.html",
        diff=difference,
        verdict=difference.parts,
        files=[(side, origin_of(t).source, header_in_words(t), len(t)) for side, t in (("A", a), ("B", b))],
        chart_order="graph order" if graph_key else "the order of A's lines",
        sorted_by={Order.change: ("size", "descending"), Order.name: ("tensor", "ascending")}.get(order),
        effects=effects,
        legend={style: words for style, words in _LEGEND.items() if style in styles.values()},
        places={name: place for place, name in enumerate(common)},
        rows=list(rows.values()),
        renamed=renamed,
        unchanged=[(name, range_of(a[name]), range_of(b[name])) for name in common if name not in rows],
        sections=sections(difference, None)[bool(rows) :],
        data={"points": points, "limits": axis_limits(range_of(t[name]) for t in (a, b) for name in common)},
    )


def _row(change: Change, longest: float, effects: bool) -> dict[str, Any]:
    size, gain = distance(change), gain_db(change)
    if size == math.inf:
        style, bar = "broken", 100.0
        is_down = change.b <= 0 or (is_usable(change.b) and change.a == math.inf)
        step = -math.inf if is_down else math.inf
    else:
        bar, step = max(round(50 * size / longest, 1), 0.8), math.log(change.ratio)
        direction = "up" if step > 0 else "down"
        style = {"a": "worse", "b": "better", None: "level"}[winner(change)] if effects else direction
    return {
        "change": change,
        "words": in_words(change),
        "style": style,
        "step": for_chart(step),
        "size": for_chart(size),
        "bar": bar,
        "bar_start": 0 if size == math.inf else 50 if step > 0 else round(50 - bar, 1),
        "range_a": range_of(change.a),
        "range_b": range_of(change.b),
        "gain": "" if gain is None else for_chart(gain),
        "gain_words": gain_cell(change),
    }
