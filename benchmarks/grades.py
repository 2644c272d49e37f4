"""Do the grades that need no labels match what the labels show?

    python benchmarks/grades.py DATA MODELS

DATA holds imagenet_calib/, imagenet_val/ with labels.tsv, coco_val/ as an Ultralytics dataset, and the detectors in
models/. MODELS holds the classifiers. Each table is simulated once, and the outputs are kept in benchmarks/work/.
A classifier's error is also halved and raised by half, which gives more points near the limits.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from harness import WORK, print_table

import calib
from calib.graph.load import load_model
from calib.judge.evaluation import Evaluation
from calib.judge.judge import GRADES
from calib.judge.panel import Panel
from calib.judge.rules import Rules, labelled
from calib.quantize.simulation import simulation
from calib.runtime.batches import batches_of
from calib.runtime.device import Device

# As many samples as a verdict of `calib run` has.
FEW = 64
preset = calib.Preprocess.preset


@dataclass
class Subject:
    """Each of the `tables` is a method, and whether it is used as a cache or exported."""

    path: Path
    calibration: calib.BatchStream
    validation: calib.BatchStream
    labels: Path
    tables: str
    kept: Path

    def evaluations(self) -> Iterator[tuple[str, Evaluation, list[Evaluation]]]:
        """For each table, on all the samples and on each few of them."""
        model = load_model(self.path)
        dataset, rules = labelled(model, self.validation.data, self.labels, Rules())
        batches, name = [batches_of(dataset, [each], 1)[0] for each in dataset.samples()], model.outputs[0]

        def outputs(table: str) -> np.ndarray:
            if not (file := self.kept / f"{self.path.stem}.{table}.npy").exists():
                method, _, mode = table.partition(".")
                ran = simulation(model, self._statistics.table(method), mode, table).model if mode else model
                run = Device(1).runner(ran, [name])
                np.save(file, np.stack([run(batch.feeds)[name] for batch in batches]))
            return np.load(file, mmap_mode="r")

        fp32 = outputs("float")
        order = np.random.default_rng(0).permutation(len(batches))
        examples = [(batches[index], {name: np.array(fp32[index])}) for index in order[:16]]
        with_labels, without = (Panel.seat(model, each, examples) for each in (rules, Rules()))

        def judged(panel: Panel, indices: Sequence[int], quantized: np.ndarray, gain: float) -> Evaluation:
            scorecard = panel.scorecard()
            for index in indices:
                exact = np.array(fp32[index])
                scorecard.add(
                    batches[index], {name: exact}, {name: exact + gain * (quantized[index] - exact)}
                )
            return scorecard.evaluation()

        for table in self.tables.split():
            for gain in (0.5, 1, 1.5) if without.task == "classify" else (1,):
                quantized, few = outputs(table), order[: len(order) // FEW * FEW].reshape(-1, FEW)
                yield (
                    table if gain == 1 else f"{table} x {gain}",
                    judged(with_labels, order, quantized, gain),
                    [judged(without, each, quantized, gain) for each in few],
                )

    @cached_property
    def _statistics(self) -> calib.Statistics:
        return calib.collect(self.path, self.calibration)


def subjects(data: Path, models: Path, kept: Path) -> Iterator[Subject]:
    def streams(
        folders: Sequence[Path], how: calib.Preprocess, counts: Sequence[int]
    ) -> list[calib.BatchStream]:
        return [
            calib.BatchStream(each, preprocess=how, samples=n)
            for each, n in zip(folders, counts, strict=True)
        ]

    demo = calib.demo()
    both = streams([demo.images, demo.heldout], preset("unit"), (500, 1000))
    yield Subject(demo.model, *both, demo.heldout_labels, "entropy.cache minmax.cache", kept)
    for name, changes, count, tables in (
        ("resnet18", {}, 500, "entropy.cache minmax.cache"),
        ("resnet50", {"crop_fraction": 0.95}, 400, "entropy.cache mse.qdq"),
        ("efficientnet_b0", {}, 500, "entropy.cache mse.qdq"),
        ("efficientnet_lite0", {"mean": 127 / 255, "std": 128 / 255}, 500, "mse.qdq"),
    ):
        how = preset("imagenet", interpolation="bicubic", **changes)
        both = streams([data / "imagenet_calib", data / "imagenet_val"], how, (32, count))
        yield Subject(models / f"{name}.onnx", *both, data / "imagenet_val/labels.tsv", tables, kept)
    for name, how, count, tables in (
        ("yolov5n_320", preset("yolo"), 250, "entropy.cache mse.qdq minmax.qdq"),
        ("yolov8n_320", preset("yolo"), 250, "entropy.cache mse.qdq"),
        (
            "yolox_nano",
            preset("raw", bgr=True, resize="letterbox-corner", fill=114),
            200,
            "mse.qdq minmax.qdq",
        ),
    ):
        both = streams([data / "coco_val/images/train", data / "coco_val/images/val"], how, (32, count))
        yield Subject(data / f"models/{name}.onnx", *both, data / "coco_val/labels/val", tables, kept)


def rows(chosen: Sequence[Subject], tallies: dict[str, Counter[str]]) -> Iterator[list[str]]:
    """The grades are those of the checks that need no labels."""

    def grade(evaluation: Evaluation) -> str:
        return max(evaluation.checks, key=lambda check: check.severity).grade

    for subject in chosen:
        for table, whole, parts in subject.evaluations():
            assert whole.drop is not None and whole.agreement is not None  # noqa: PT018
            grades = Counter(map(grade, parts))
            tallies[
                "up to 1" if whole.drop <= 0.0101 else "1 to 3" if whole.drop <= 0.0301 else "over 3"
            ] += grades
            figures = f"{100 * whole.drop:.1f}", f"{whole.agreement:.1%}", f"{whole.loss:.2f}"
            yield [
                subject.path.stem,
                table,
                *figures,
                grade(whole),
                "/".join(str(grades[each]) for each in GRADES),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", default="", help="Only the models with this in their name.")
    parser.add_argument("--kept", type=Path, default=WORK / "grades", help="Where the outputs are kept.")
    given = parser.parse_args()
    given.kept.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", calib.CalibWarning)
    chosen = [each for each in subjects(given.data, given.models, given.kept) if given.only in each.path.stem]
    tallies: dict[str, Counter[str]] = {band: Counter() for band in ("up to 1", "1 to 3", "over 3")}
    titles = [
        "Model",
        "Table",
        "Points lost",
        "Agreement",
        "Loss",
        "Grade",
        f"Good/fair/poor on {FEW} samples",
    ]
    print_table(titles, rows(chosen, tallies))
    print_table(
        ["Points lost", *GRADES], ([band, *(n[each] for each in GRADES)] for band, n in tallies.items())
    )


if __name__ == "__main__":
    main()
