"""A diff for other programs: JSON and CSV."""

from dataclasses import asdict
from typing import Any

from calib.audit.diff import Diff, change_record, record_columns, records
from calib.audit.summary import header_or_none
from calib.table.formats.calib_csv import as_cell, csv_text
from calib.text import printable


def diff_json(difference: Diff) -> dict[str, Any]:
    return {
        "kind": difference.kind,
        "verdict": difference.verdict,
        "better": difference.better,
        "header_a": header_or_none(difference.a),
        "header_b": header_or_none(difference.b),
        "changed": [change_record(change) for change in difference.changed],
        "only_a": difference.only_a,
        "only_b": difference.only_b,
        "renames": [asdict(rename) for rename in difference.renames],
        "same": difference.same,
    }


def diff_csv(difference: Diff) -> str:
    columns = record_columns(difference)
    return csv_text([columns, *([_cell(row.get(key)) for key in columns] for row in records(difference))])


def _cell(value: str | float | None) -> str:
    if value is None:
        return ""
    return as_cell(printable(value)) if isinstance(value, str) else f"{value:.9g}"
