"""Drift as cells for the terminal, and as CSV, Markdown and a page."""

from dataclasses import astuple, fields

from calib.audit.drift import WAYS, Drift, Move
from calib.audit.formatting import factor, percent
from calib.files import PathLike
from calib.report import markdown
from calib.report.page import for_chart, write_page
from calib.table.formats.rows import as_cell, csv_text
from calib.text import counted, printable

COLUMNS = ("mean", "peak", "beyond A", "tensor")


def sides(drift: Drift) -> list[tuple[str, str, str]]:
    return [
        (side, counted(each.samples, "sample"), each.provenance.data)
        for side, each in (("A", drift.a), ("B", drift.b))
    ]


def cells(move: Move) -> tuple[str, str, str, str]:
    return factor(move.mean_ratio), factor(move.peak_ratio), percent(move.beyond), move.name


def drift_csv(drift: Drift) -> str:
    rows = (
        [
            as_cell(printable(each.name)),
            str(each.moved).lower(),
            *(f"{value:.6g}" for value in astuple(each)[2:]),
        ]
        for each in drift.tensors
    )
    return csv_text([[field.name for field in fields(Move)], *rows])


def drift_markdown(drift: Drift, top: int | None = 25) -> list[str]:
    lines = [f"**{drift.headline}** {markdown.prose(drift.evidence)}", ""]
    if drift.remedy:
        lines += [markdown.prose(drift.remedy), ""]
    lines += markdown.table(
        ("", "Samples", "Data"), [(*row[:2], markdown.code(row[2])) for row in sides(drift)]
    )
    if moved := drift.moved:
        rows = [(*row[:3], markdown.code(row[3])) for row in map(cells, moved[:top])]
        body = markdown.table(COLUMNS, rows, right=range(3))
        if len(moved) > len(rows):
            body += ["", f"... and {len(moved) - len(rows):,} more."]
        lines += ["", *markdown.details(f"Moved: {len(moved):,}", body, opened=False)]
    return lines


def write_drift_report(path: PathLike, drift: Drift) -> None:
    points = [
        (printable(each.name), for_chart(each.ratio), factor(each.ratio), each.way) for each in drift.tensors
    ]
    ways = {each.way for each in drift.tensors}
    write_page(
        path,
        "drift.html",
        drift=drift,
        factor=factor,
        legend={way: words for way, words in WAYS.items() if way in ways},
        data={"points": points},
    )
