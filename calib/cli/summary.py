"""What `run` and `table` print about the table that they wrote."""

from collections.abc import Mapping
from pathlib import Path

from calib.audit.commands import ending_in
from calib.cli.output import Format, columns, say, say_json
from calib.errors import notify, warn
from calib.report.calibration import Calibration
from calib.stats.settling import UNSETTLED_GAP
from calib.text import counted, some


def summarise(
    run: Calibration, written: Mapping[str, Path | None], format: Format, ignored: Mapping[str, int]
) -> None:
    """`ignored` counts, by suffix, the files in the data's folders that are not samples."""
    for each in run.advice:
        (notify if each.grade == "note" else warn)(str(each))
    provenance, halves = run.statistics.provenance, run.halves
    files = {kind: str(path) for kind, path in written.items() if path}
    if format is Format.json:
        say_json(
            {
                "samples": provenance.samples,
                "tensors": len(run.table),
                "method": "auto" if run.measured else run.method.name,
                "measured": run.measured and run.measured.to_dict(),
                "header": run.table.header,
                "preprocessing": provenance.preprocessing,
                "input_ranges": provenance.input_ranges,
                "halves": halves and {"median_gap": halves.median, "unsettled": halves.unsettled},
                "left_out": [name for names in provenance.left_out.values() for name in names],
                "skipped": provenance.skipped,
                "passed_over": ignored,
                "warnings": [str(each) for each in run.advice if each.grade != "note"],
                "files": files,
            }
        )
        return
    rows = list(run.facts())
    if halves:
        gap = f"Scales from two halves of the samples differ by a median of {halves.median:.1%}."
        count = f"{len(halves.unsettled):,} of {len(halves.gaps):,}"
        which = f": {some(halves.unsettled, 3)}" if halves.unsettled else ""
        rows += ("Enough data?", gap), ("", f"{count} differ by more than {UNSETTLED_GAP:.0%}{which}.")
    if ignored:
        counts = (counted(count, f"{suffix} file".strip()) for suffix, count in ignored.items())
        rows.append(("Ignored", ", ".join(counts)))
    rows += ((f"Wrote {kind}", path) for kind, path in files.items())
    if run.next_step:
        rows.append(("Next", ending_in(*run.next_step)))
    headline = f"Calibrated {counted(len(run.table), 'tensor')} on {counted(provenance.samples, 'sample')}."
    say(headline, *(f"  {line}" for line in columns(rows)))
