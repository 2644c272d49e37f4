"""The accuracy of calib's INT8 models beside other tools', and what `tune` costs beside a bare forward pass.

    python benchmarks/accuracy.py CALIBRATION_IMAGES VALIDATION_IMAGES --peers PYTHON

VALIDATION_IMAGES holds labels.tsv, and PYTHON is that of the environment that peers.py describes. Models and
figures are kept in benchmarks/work, so a run that was stopped goes on. Delete that folder to measure afresh.
"""

import argparse
import json
import random
import statistics
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness import CALIB, MODELS, PEERS_SCRIPT, WORK, machine, measure, print_table

import calib

NAMES = {"resnet18": "ResNet-18", "efficientnet_lite0": "EfficientNet-Lite0", "resnet50": "ResNet-50"}
PEERS = {"modelopt": "Model Optimizer", "nncf": "NNCF", "ort": "ONNX Runtime"}
METHODS = ("entropy", "minmax", "percentile", "mse", "minkowski")
JOBS = {"auto": "`run --method auto`", "tune-0": "`tune`", "tune-5": "`tune --max-float 5`"}
ROWS = {
    **PEERS,
    **{method: f"`export`, {method}" for method in METHODS},
    **{f"cache-{method}": f"`run --method {method}`, as a cache" for method in (*METHODS, "auto")},
    "tune-table": "`tune`, its table alone, as a cache",
    "tune-0": "`tune --max-float 0`",
    "tune-5": "`tune --max-float 5`",
    **{f"tune-5-{seed}": f"`tune --max-float 5`, shuffle {seed}" for seed in (1, 2)},
}


@dataclass(frozen=True)
class Subject:
    name: str
    calibration: Path
    validation: Path
    peers_python: str

    @property
    def model(self) -> Path:
        return MODELS / f"{self.name}.onnx"

    @cached_property
    def preprocessing(self) -> Path:
        """What peers.py does, in a format that calib reads."""
        recipe = json.loads(self.model.with_suffix(".json").read_text())
        sizes = {"size": {"shortest_edge": recipe["resize_shorter"]}, "crop_size": recipe["center_crop"]}
        path = self.file("preprocessor_config", "json")
        path.write_text(json.dumps({**sizes, "image_mean": recipe["mean"], "image_std": recipe["std"]}))
        return path

    @cached_property
    def statistics(self) -> calib.Statistics:
        self.make("cache-auto")
        return calib.Statistics.read(self.file("counts", "npz"))

    def file(self, row: str, suffix: str) -> Path:
        return WORK / f"{self.name}.{row}.{suffix}"

    def make(self, row: str) -> Path:
        is_table = row == "tune-table" or row.startswith("cache-")
        path = self.file(row.replace("tune-table", "tune-0"), "cache" if is_table else "onnx")
        if path.exists():
            return path
        if row in PEERS:
            measure(self.peers_python, PEERS_SCRIPT, row, self.model, self.calibration, path)
        elif row in METHODS:
            calib.export(self.model, self.statistics.table(row), path)
        elif row == "cache-auto":
            outputs = "-o", path, "--stats", self.file("counts", "npz")
            measure(*self._command("run", self.calibration, "--method", "auto", *outputs))
        elif row.startswith("cache-"):
            self.statistics.table(row.removeprefix("cache-")).write(path)
        else:
            measure(*self._tune_command(row.replace("table", "0")))
        return path

    def judge(self, rows: list[str]) -> dict[str, dict[str, Any]]:
        """All rows that are not yet judged share one FP32 pass."""
        if new := {row: self.make(row) for row in rows if not self.file(row, "json").exists()}:
            labels = self.validation / "labels.tsv"
            stream = calib.BatchStream(self.validation, preprocess=self.preprocessing, labels=labels)
            for result in calib.evaluate(self.model, new, stream, device="cpu").to_dict()["results"]:
                self.file(result["name"], "json").write_text(json.dumps(result))
        return {row: json.loads(self.file(row, "json").read_text()) for row in rows}

    def cost(self, job: str, repeats: int) -> str:
        """The median over `repeats`, each of which has a run of the floor before it."""
        auto = self._command("run", self.calibration, "--method", "auto", "-o", self.file("timed", "cache"))
        bare = (sys.executable, PEERS_SCRIPT, "bare", self.model, self.calibration, "-")
        command = auto if job == "auto" else self._tune_command(job)
        pairs = [(measure(*bare).seconds, measure(*command)) for _ in range(repeats)]
        ratio = statistics.median(cost.seconds / floor for floor, cost in pairs)
        floor, peak = statistics.median(floor for floor, _ in pairs), max(cost.megabytes for _, cost in pairs)
        return f"{ratio:.1f}× {floor:.1f} s, {peak:,.0f} MB"

    def _command(self, name: str, data: Path, *flags: object) -> tuple[object, ...]:
        return (*CALIB, name, self.model, data, "--preprocess", self.preprocessing, "--device", "cpu", *flags)

    def _tune_command(self, row: str) -> tuple[object, ...]:
        _, floats, *seed = row.split("-")
        data = self._shuffled(int(*seed)) if seed else self.calibration
        outputs = "-o", self.file(row, "cache"), "--export", self.file(row, "onnx")
        return self._command("tune", data, "--max-float", floats, *outputs)

    def _shuffled(self, seed: int) -> Path:
        """A list of the same images in another order, so that others are held out and probed."""
        files = sorted(
            file for file in self.calibration.iterdir() if file.suffix.lower() in (".jpg", ".jpeg")
        )
        random.Random(seed).shuffle(files)
        (path := WORK / f"shuffle-{seed}.txt").write_text("".join(f"{file}\n" for file in files))
        return path


def print_accuracy(subjects: list[Subject], rows: list[str]) -> None:
    results = [subject.judge(rows) for subject in subjects]
    print("\nLogit SQNR in dB / top-1 % / top-1 agreement %")
    cell = "{sqnr_db:.1f} / {top1_int8:.1%} / {agreement:.1%}"
    print_table(
        ["", *(NAMES[subject.name] for subject in subjects)],
        [
            ["FP32", *(f"{100 * each[rows[0]]['top1_fp32']:.1f}" for each in results)],
            *([ROWS[row], *(cell.format(**each[row]).replace("%", "") for each in results)] for row in rows),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("calibration", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--time", nargs="+", choices=JOBS, help="give only these costs, which need an idle machine"
    )
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    subjects = [
        Subject(name, given.calibration.resolve(), given.validation, given.peers) for name in given.models
    ]
    print(machine())
    if given.time:
        rows = ([JOBS[job], *(each.cost(job, given.repeats) for each in subjects)] for job in given.time)
        print_table(["", *(NAMES[each.name] for each in subjects)], rows)
    else:
        print_accuracy(subjects, given.rows)


if __name__ == "__main__":
    main()
