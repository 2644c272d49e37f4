"""The warnings that each method's table draws, beside what the table loses as a calibration cache.

    python benchmarks/table_warnings.py TEST_DATA [MODEL ...]

Statistics, tables and losses are kept in benchmarks/work, so the rules can be changed and checked again with no
inference. Delete that folder to measure afresh.
"""

import argparse
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import sst2
from harness import MODELS, WORK, print_table

import calib
from calib.audit.advice import advise
from calib.audit.commands import Commands
from calib.stats.methods.method import METHODS

ONE_THREAD: dict[str, Any] = {"device": "cpu", "threads": 1}
# A table is bad if it loses more points than this, or is more dB behind the best method.
BAD_POINTS, BAD_DB = 5, 6
# A loss of under twice the limit can be chance on a few samples, so it is measured again on this many.
MANY = 500
YOLO = calib.Preprocess.preset("yolo")
YOLOX = calib.Preprocess(divide=1, bgr=True, resize="letterbox-corner", fill=114)
DETECTORS = {
    "yolov5n_320": ("YOLOv5n", YOLO, "yolo"),
    "yolov8n_320": ("YOLOv8n", YOLO, "yolo"),
    "yolox_nano": ("YOLOX-nano", YOLOX, "yolo"),
    "ultraface_RFB-320": ("UltraFace", calib.Preprocess(divide=1, mean=127, std=128), "ssd"),
    "yunet_n_dynamic": ("YuNet", calib.Preprocess(divide=1, bgr=True, size=(320, 320)), "none"),
}


@dataclass(frozen=True)
class Subject:
    """`validation(samples=N)` gives N of the samples to measure on. `has_many` if there are MANY with labels."""

    name: str
    title: str
    model: Path
    calibration: calib.BatchStream
    validation: Callable[..., calib.BatchStream]
    samples: int
    task: str = "auto"
    boxes: Path | None = None
    has_many: bool = False

    def statistics(self) -> calib.Statistics:
        if not (path := WORK / f"{self.name}.warnings.npz").exists():
            calib.collect(self.model, self.calibration, **ONE_THREAD).write(path)
        return calib.Statistics.read(path)

    def table(self, statistics: calib.Statistics, method: str) -> calib.Table:
        if not (path := WORK / f"{self.name}.{method}.warnings.cache").exists():
            statistics.table(method).write(path)
        return calib.Table.read(path)

    def losses(self, tables: dict[str, calib.Table], samples: int) -> dict[str, dict[str, Any]]:
        path = WORK / f"{self.name}.{samples}.warnings.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        if new := {method: table for method, table in tables.items() if method not in known}:
            data = self.validation(samples=samples)
            found = calib.evaluate(self.model, new, data, labels=self.boxes, task=self.task, **ONE_THREAD)
            known |= {each["name"]: each for each in found.to_dict()["results"]}
            path.write_text(json.dumps(known))
        return {method: known[method] for method in tables}


def subjects(data: Path) -> Iterator[Subject]:
    def on_imagenet(
        name: str, title: str, model: Path, preprocess: calib.Preprocess, samples: int
    ) -> Subject:
        labels = None if name == "dinov2" else data / "imagenet_val/labels.tsv"
        calibration = calib.BatchStream(data / "imagenet_calib", preprocess=preprocess, samples=100)
        validation = partial(calib.BatchStream, data / "imagenet_val", preprocess=preprocess, labels=labels)
        task = "classify" if labels else "none"
        return Subject(name, title, model, calibration, validation, samples, task, has_many=bool(labels))

    demo, unit = calib.demo(), partial(calib.BatchStream, preprocess="unit")
    heldout = partial(unit, demo.heldout, labels=demo.heldout_labels)
    yield Subject("demo", "The demo", demo.model, unit(demo.images), heldout, 1000)
    for name, title, samples in (
        ("resnet18", "ResNet-18", 48),
        ("resnet50", "ResNet-50", 128),
        ("efficientnet_lite0", "EfficientNet-Lite0", 48),
    ):
        recipe = json.loads((MODELS / f"{name}.json").read_text())
        preprocess = calib.Preprocess.preset("imagenet", mean=recipe["mean"], std=recipe["std"])
        yield on_imagenet(name, title, MODELS / f"{name}.onnx", preprocess, samples)
    preprocess = calib.Preprocess.read(MODELS / "dinov2.preprocessor.json")
    yield on_imagenet("dinov2", "DINOv2-small", MODELS / "dinov2.onnx", preprocess, 32)
    tokens = partial(sst2.tokenize, data / "sst2/dev.tsv", minilm := MODELS / "minilm.onnx")
    sentences = calib.BatchStream(tokens(slice(100)))
    others = partial(calib.BatchStream, tokens(slice(128, None)))
    yield Subject("minilm", "MiniLM", minilm, sentences, others, 48, "none")
    images = sorted((data / "coco128/images").rglob("*.jpg"))
    first, rest = ([each for i, each in enumerate(images) if (i % 8 < 3) == side] for side in (True, False))
    for name, (title, preprocess, task) in DETECTORS.items():
        stream, model = partial(calib.BatchStream, preprocess=preprocess), data / f"models/{name}.onnx"
        boxes = data / "coco128/labels" if task == "yolo" else None
        yield Subject(name, title, model, stream(first), partial(stream, rest), len(rest), task, boxes)

    # The rules were not chosen on the models below. Keep it so, or add others.
    if not (mobilenet := WORK / "mobilenet_v3.onnx").exists():
        from mobilenet_v3 import export

        export(mobilenet)
    yield on_imagenet(
        "mobilenet_v3", "MobileNetV3-Small", mobilenet, calib.Preprocess.preset("imagenet"), 200
    )
    lenet = data / "tensorrt_truth/lenet_mnist"
    with np.load(lenet / "heldout.npz") as digits:
        heldout = partial(
            calib.BatchStream, digits["images"][:, None] / np.float32(255), labels=digits["labels"]
        )
    yield Subject("lenet", "LeNet", lenet / "model.onnx", unit(lenet / "images"), heldout, 1000)


def points_lost(result: dict[str, Any]) -> float:
    """The loss of top-1 or mAP, or 0 where there are no labels."""
    return 100 * (result.get("drop") or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("calib").setLevel(logging.ERROR)
    WORK.mkdir(exist_ok=True)
    rows, missed, verdicts = [], [], []
    for subject in subjects(given.data):
        if given.models and subject.name not in given.models:
            continue
        statistics = subject.statistics()
        tables = {method: subject.table(statistics, method) for method in METHODS}
        results = subject.losses(tables, subject.samples)
        best_db = max(result["sqnr_db"] for result in results.values())
        rows.append([subject.title])
        for method, table in tables.items():
            result = results[method]
            if subject.has_many and BAD_POINTS < points_lost(result) < 2 * BAD_POINTS:
                result = subject.losses({method: table}, MANY)[method]
            advice = advise(statistics, table, Commands())
            grades = [each.grade for each in advice if each.rule != "few-samples" and each.grade != "note"]
            is_bad = best_db - results[method]["sqnr_db"] > BAD_DB or points_lost(result) > BAD_POINTS
            cell = f"{result['sqnr_db']:.1f}"
            cell += "" if result.get("drop") is None else f" / {round(points_lost(result), 1) + 0.0:.1f}"
            rows[-1].append(f"{f'**{cell}**' if is_bad else cell} {', '.join(grades)}".rstrip())
            missed += [f"{subject.title} by {method}"] * (is_bad and not grades)
        for a, b in combinations(METHODS, 2):
            if abs(gain := results[b]["sqnr_db"] - results[a]["sqnr_db"]) > 1:
                better = calib.diff(tables[a], tables[b], stats=statistics).better
                verdicts.append(better == ("b" if gain > 0 else "a"))
    print_table(["Output SQNR in dB / points lost", *METHODS], rows)
    print(f"\nBad tables that draw no warning: {', '.join(missed) or 'none'}.")
    print(f"diff names the better table in {sum(verdicts)} of the {len(verdicts)} pairs over 1 dB apart.")


if __name__ == "__main__":
    main()
