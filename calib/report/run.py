"""A calibration as an HTML report."""

from collections.abc import Sequence
from pathlib import PurePath
from statistics import median
from typing import Any

from calib.audit.range_effects import GOOD_DB, POOR_DB, fused_tensors, most_clipped, range_effects
from calib.audit.summary import axis_limits
from calib.files import PathLike
from calib.report.calibration import Calibration
from calib.report.page import write_page
from calib.report.run_dialog import dialog_data
from calib.stats.settling import UNSETTLED_GAP
from calib.text import counted

_LISTED = 8


def write_run_report(path: PathLike, run: Calibration, sensitivity: Sequence[dict[str, Any]] = ()) -> None:
    """`sensitivity` has a row for each layer."""
    stats, provenance, fused = run.statistics, run.statistics.provenance, fused_tensors(run.statistics)
    effects = {each.name: each for each in range_effects(run.table, stats)}
    sqnrs = {name: each.sqnr_db for name, each in effects.items()}
    gaps = run.halves.gaps if run.halves else {}
    tensors = {tensor.name: tensor for tensor in stats.tensors}
    by_risk = sorted(effects.values(), key=lambda each: each.sqnr_db)
    # A tensor that only passes on its input's values would fill the short lists with repeats.
    repeats = {name for name in sqnrs if sqnrs.get(tensors[name].scale_from or "") == sqnrs[name]}
    own = [each for each in by_risk if each.name not in fused and each.name not in repeats]
    details = {
        "Model SHA-256": provenance.model_sha256,
        "Data": f"{provenance.data} ({counted(stats.samples, 'sample')})",
        "Computed on": "; ".join(provenance.platforms),
    }
    write_page(
        path,
        "run.html",
        run=run,
        model=PurePath(provenance.model).name,
        tensors=tensors,
        places={name: place for place, name in enumerate(tensors)},
        by_risk=by_risk,
        in_float=[name for name in tensors if name not in effects],
        at_risk=own[:_LISTED],
        clipped=most_clipped(own)[:_LISTED],
        median_sqnr=median(sqnrs.values()) if sqnrs else None,
        gaps=gaps,
        unsettled=run.halves.unsettled if run.halves else [],
        unsettled_gap=UNSETTLED_GAP,
        fused=fused,
        good_db=GOOD_DB,
        poor_db=POOR_DB,
        provenance=[*run.facts(), *(row for row in details.items() if row[1])],
        sensitivity=sensitivity,
        data={
            "limits": axis_limits(end for each in by_risk for end in (each.range, each.peak)),
            **dialog_data(run, effects, gaps),
        },
    )
