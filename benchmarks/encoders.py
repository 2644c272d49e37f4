"""The accuracy and the cost of `tune` on transformers, beside Model Optimizer and NNCF.

    python benchmarks/encoders.py SST2_DEV.tsv CALIBRATION_IMAGES VALIDATION_IMAGES --peers PYTHON

Every tool calibrates on the same 128 samples. Plain ONNX Runtime then judges on 256 others. Sentences are padded to 64
tokens. Models come from datasets/fetch_encoders.py. Results are kept in benchmarks/work; delete them to measure afresh.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sst2
from harness import CALIB, MODELS, PEERS_SCRIPT, WORK, machine, measure, plain_session, print_table

import calib

NAMES = {"minilm": "MiniLM", "distilbert": "DistilBERT", "dinov2": "DINOv2-small", "vit_base": "ViT-base"}
PEERS = {"modelopt": "Model Optimizer", "nncf-transformer": "NNCF"}
TUNES = {
    "tune": [],
    "tune-fp16": ["--fp16"],
    "tune-5": ["--max-float", "5"],
    "tune-fp8": ["--precision", "fp8"],
}
ROWS = PEERS | {row: f"`{' '.join(['tune', *flags])}`" for row, flags in TUNES.items()}
CALIBRATING, JUDGING = 128, 256


@dataclass(frozen=True)
class Subject:
    name: str
    given: argparse.Namespace

    @property
    def model(self) -> Path:
        return MODELS / f"{self.name}.onnx"

    def file(self, row: str, suffix: str) -> Path:
        return WORK / f"{self.name}.{row}.{suffix}"

    def inputs(self, part: str) -> Path:
        if not (path := self.file(part, "npz")).exists():
            is_text = self.model.with_suffix(".tokenizer.json").exists()
            np.savez(path, **(self._tokens(part) if is_text else self._pixels(part)))
        return path

    def outputs(self, model: Path) -> np.ndarray:
        session, arrays = plain_session(model), dict(np.load(self.inputs("validation")))
        rows = ({name: array[row : row + 1] for name, array in arrays.items()} for row in range(JUDGING))
        return np.concatenate([session.run(None, feeds)[0] for feeds in rows]).astype(np.float64)

    def result(self, row: str) -> dict[str, float]:
        if not (kept := self.file(row, "json")).exists():
            if not (reference := self.file("float", "npy")).exists():
                np.save(reference, self.outputs(self.model))
            cost, exact = self._make(row), np.load(reference)
            noise = np.square(self.outputs(self.file(row, "onnx")) - exact).sum()
            kept.write_text(json.dumps({"sqnr_db": 10 * np.log10(np.square(exact).sum() / noise), **cost}))
        return json.loads(kept.read_text())

    def _make(self, row: str) -> dict[str, float]:
        data, path = self.inputs("calibration"), self.file(row, "onnx")
        if row in PEERS:
            return vars(measure(self.given.peers, PEERS_SCRIPT, row, self.model, data, path))
        if not (floor := self.file("floor", "json")).exists():
            floor.write_text(
                str(measure(sys.executable, PEERS_SCRIPT, "bare", self.model, data, "-").seconds)
            )
        cost = measure(*CALIB, "tune", self.model, data, "--device", "cpu", *TUNES[row], "--export", path)
        return {"floor": (seconds := float(floor.read_text())), "ratio": cost.seconds / seconds, **vars(cost)}

    def _tokens(self, part: str) -> dict[str, np.ndarray]:
        rows = slice(CALIBRATING) if part == "calibration" else slice(CALIBRATING, CALIBRATING + JUDGING)
        return sst2.tokenize(self.given.sentences, self.model, rows)

    def _pixels(self, part: str) -> dict[str, np.ndarray]:
        count, recipe = (
            CALIBRATING if part == "calibration" else JUDGING,
            self.model.with_suffix(".preprocessor.json"),
        )
        stream = calib.BatchStream(getattr(self.given, part), preprocess=recipe, samples=count)
        return {"pixel_values": np.concatenate(list(stream))}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("sentences", "calibration", "validation"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    given = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    subjects = [Subject(name, given) for name in given.models]
    print(machine())
    tables = {
        "Output SQNR, dB": (given.rows, "{sqnr_db:.1f}"),
        "Cost": (
            [row for row in given.rows if row in TUNES],
            "{ratio:.1f}× {floor:.1f} s, {megabytes:,.0f} MB",
        ),
    }
    for title, (rows, cell) in tables.items():
        cells = ([ROWS[row], *(cell.format(**each.result(row)) for each in subjects)] for row in rows)
        print_table([title, *(NAMES[name] for name in given.models)], cells)


if __name__ == "__main__":
    main()
