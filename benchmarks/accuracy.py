"""What calib's commands give with default options, judged on samples that they never saw.

    python benchmarks/accuracy.py [--models NAME...] [--rows ROW...]

subjects.py says where the models and the data are. Results are kept in benchmarks/work, so a run that was stopped
goes on. Delete that folder to measure afresh. The rows of other tools judge the models that speed.py has left there.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from harness import CALIB, PEERS, WORK, machine, print_table
from subjects import NAMES, Subject, subject

from calib.graph.load import load_model
from calib.graph.patterns.layers import find_layers
from calib.graph.queries import downstream
from calib.stats.methods.method import METHODS

ROWS = {
    **{method: ("run", "--method", method) for method in METHODS},
    "run": ("run",),
    "tune": ("tune",),
    "tune-0": ("tune", "--max-float", 0),
    "tune-fp8": ("tune", "--precision", "fp8"),
}
# Min/max with a detector's last convolutions in float.
ULTRALYTICS = "ultralytics"
# The figure that each field quotes, under its key in the JSON.
_LABELLED = {"top1": "top-1", "map": "mAP", "perplexity": "perplexity"}


def calib(*words: object) -> dict[str, Any]:
    """Exit code 1 is a result too: the command refused to write a poor file."""
    command = [*CALIB, *map(str, words), "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def last_layers(path: Path) -> list[str]:
    layers = find_layers(graph := (model := load_model(path)).ir.graph)
    outputs = {layer.name: model.values[layer.output] for layer in layers}
    return [
        name
        for name, value in outputs.items()
        if not (set(downstream(graph, [value])) - {value}) & set(outputs.values())
    ]


def made(name: str, each: Subject, row: str, file: Path) -> dict[str, Any]:
    file.unlink(missing_ok=True)
    if row == ULTRALYTICS:
        made(name, each, "minmax", table := WORK / f"{name}.minmax.cache")
        excluded = (word for layer in last_layers(each.model) for word in ("--exclude", layer))
        return calib("export", each.model, table, *excluded, "-o", file)
    (command, *flags), statistics = ROWS[row], WORK / f"{name}.npz"
    if command == "run":
        flags += ["--from-stats" if statistics.exists() else "--stats", statistics]
    output = "--export" if command == "tune" else "-o", file
    return calib(command, each.model, *each.calibration, *each.reading, *flags, *output)


def results(name: str, each: Subject, rows: list[str]) -> dict[str, dict[str, Any]]:
    """For each row: what its command said as `own`, and as `judged` what `calib eval` says of the file."""
    kept = WORK / f"{name}.json"
    found = json.loads(kept.read_text()) if kept.exists() else {}
    files = {row: WORK / f"{name}.{row}.{'cache' if row in (*METHODS, 'run') else 'onnx'}" for row in rows}
    for row in (row for row in rows if row not in found):
        found[row] = {} if row in PEERS else {"own": made(name, each, row, files[row])}
        kept.write_text(json.dumps(found))
    if new := [row for row in rows if files[row].exists() and "judged" not in found[row]]:
        others = (word for row in new[1:] for word in ("--compare", files[row]))
        evaluated = calib("eval", each.model, files[new[0]], *each.validation, *each.reading, *others)
        for row, figures in zip(new, evaluated["results"], strict=True):
            found[row]["judged"] = figures
        kept.write_text(json.dumps(found))
    return found


def headline(figures: dict[str, Any], side: str) -> str | None:
    for key, title in _LABELLED.items():
        if (value := figures.get(f"{key}_{side}")) is not None:
            return f"{value * (1 if key == 'perplexity' else 100):.1f}" + f" {title}" * (side == "fp32")
    return None


def cell(result: dict[str, Any]) -> str:
    if (figures := result.get("judged")) is None:
        return "refused" if "own" in result else "not run"
    parts = [headline(figures, "int8") or f"{figures['sqnr_db']:.1f} dB", figures["verdict"]["grade"]]
    parts.append(f"{1 - figures['float_macs_share']:.0%}")
    if count := figures.get("detections_fp32"):
        parts.append(f"{figures['agreement']:.0%} kept, {figures['detections_int8'] / count - 1:+.0%}")
    return ", ".join(parts)


def row_of(name: str, rows: list[str]) -> list[str]:
    found = results(name, each := subject(name), rows)
    judged = next((found[row]["judged"] for row in rows if "judged" in found[row]), {})
    return [each.title, headline(judged, "fp32") or "", *(cell(found[row]) for row in rows)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, ULTRALYTICS, *PEERS], default=["entropy", "run", "tune"]
    )
    given = parser.parse_args()
    print(machine())
    print(
        "Each cell has the figure, the grade, the quantized share of the multiply-adds, and a detector's detections."
    )
    titles = ["", "Float", *(PEERS.get(row, row) for row in given.rows)]
    print_table(titles, (row_of(name, given.rows) for name in given.models))


if __name__ == "__main__":
    main()
