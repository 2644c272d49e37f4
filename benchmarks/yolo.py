"""The mAP of calib's INT8 detectors beside Model Optimizer's, scored by pycocotools with Ultralytics' settings.

    python benchmarks/yolo.py MODELS COCO128 --peers PYTHON

MODELS holds yolov5n_320.onnx, yolov8n_320.onnx and yolox_nano.onnx, and COCO128 has images/ and labels/. Of every 8
images the first 3 calibrate and the other 5 judge. Results are kept in benchmarks/work; delete them to measure afresh.
"""

import argparse
import contextlib
import io
import json
import random
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime as ort
from harness import CALIB, PEERS_SCRIPT, WORK, machine, measure, plain_session, print_table
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import calib
from calib.graph.load import load_model
from calib.graph.saving import save
from calib.quantize.simulation import simulation

YOLOX = ["--preset", "yolo", "--divide", "1", "--bgr", "--resize", "letterbox-corner"]
DETECTORS = {
    "yolov5n_320": ("YOLOv5n", 320, ["--preset", "yolo"]),
    "yolov8n_320": ("YOLOv8n", 320, ["--preset", "yolo"]),
    "yolox_nano": ("YOLOX-nano", 416, YOLOX),
}
METHODS = ("entropy", "minmax", "percentile", "mse", "minkowski")
ROWS = {
    "float": "Float",
    **{f"cache-{method}": f"`run --method {method}`, as a cache" for method in (*METHODS, "auto")},
    "modelopt": "Model Optimizer",
    "export-mse": "`export`, mse",
    "tune": "`tune`",
    **{f"tune-{seed}": f"`tune`, shuffle {seed}" for seed in (1, 2)},
}


@dataclass(frozen=True)
class Subject:
    model: Path
    coco: Path
    peers_python: str

    @property
    def is_yolox(self) -> bool:
        return "yolox" in self.model.stem

    def images(self, *, judging: bool) -> list[Path]:
        files = sorted((self.coco / "images").glob("*.jpg"))
        return [file for index, file in enumerate(files) if (index % 8 >= 3) == judging]

    def pixels(self, files: list[Path]) -> np.ndarray:
        changes = {"divide": 1, "bgr": True, "resize": "letterbox-corner"} if self.is_yolox else {}
        recipe = calib.Preprocess.preset("yolo", size=DETECTORS[self.model.stem][1], **changes)
        return np.concatenate(list(calib.BatchStream(files, preprocess=recipe)))

    def file(self, row: str, suffix: str) -> Path:
        return WORK / f"{self.model.stem}.{row}.{suffix}"

    def make(self, row: str) -> dict[str, float]:
        """Writes the row's model, and gives what that cost."""
        path, table = self.file(row, "onnx"), self.file(row, "cache")
        files = self.images(judging=False)
        if row.startswith("tune-"):  # In another order, other images are held out.
            random.Random(int(row.removeprefix("tune-"))).shuffle(files)
        inputs = (self.model, *files, *DETECTORS[self.model.stem][2], "--device", "cpu")
        if row == "modelopt":
            name = ort.InferenceSession(self.model).get_inputs()[0].name
            np.savez(
                arrays := self.file("calibration", "npz"), **{name: self.pixels(self.images(judging=False))}
            )
            return vars(measure(self.peers_python, PEERS_SCRIPT, row, self.model, arrays, path))
        if row.startswith("tune"):
            return vars(measure(*CALIB, "tune", *inputs, "--export", path))
        kind, method = row.split("-")
        cost = measure(*CALIB, "run", *inputs, "--method", method, "-o", table)
        save(
            simulation(load_model(self.model), table, "cache" if kind == "cache" else "qdq", row).model.ir,
            path,
        )
        return vars(cost)

    def result(self, row: str) -> dict[str, float]:
        if not (kept := self.file(row, "json")).exists():
            cost = {} if row == "float" else self.make(row)
            kept.write_text(
                json.dumps(
                    {"map": self.score(self.model if row == "float" else self.file(row, "onnx")), **cost}
                )
            )
        return json.loads(kept.read_text())

    @cached_property
    def truth(self) -> COCO:
        images, boxes = [], []
        for number, file in enumerate(self.images(judging=True)):
            width, height = Image.open(file).size
            images.append({"id": number, "width": width, "height": height})
            for line in (self.coco / "labels" / f"{file.stem}.txt").read_text().splitlines():
                label, x, y, w, h = np.array(line.split(), float) * [1, width, height, width, height]
                box = {"bbox": [x - w / 2, y - h / 2, w, h], "area": w * h, "iscrowd": 0}
                boxes.append({"id": len(boxes) + 1, "image_id": number, "category_id": int(label), **box})
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": images,
            "annotations": boxes,
            "categories": [{"id": each} for each in range(80)],
        }
        truth.createIndex()
        return truth

    def score(self, model: Path) -> float:
        session, size, found = plain_session(model), DETECTORS[self.model.stem][1], []
        with contextlib.redirect_stdout(io.StringIO()):
            for image, pixels in zip(
                self.truth.dataset["images"], self.pixels(self.images(judging=True)), strict=True
            ):
                (head,) = session.run(None, {session.get_inputs()[0].name: pixels[None]})[0]
                sides = np.array([image["width"], image["height"]])
                factor = size / sides.max()
                offset = 0 if self.is_yolox else (size - np.rint(sides * factor)) // 2
                for corners, label, score in detections(*self.decoded(head, size)):
                    near, far = ((corners.reshape(2, 2) - offset) / factor).clip(0, sides)
                    found.append(
                        {
                            "image_id": image["id"],
                            "category_id": label,
                            "bbox": [*near, *(far - near)],
                            "score": score,
                        }
                    )
            if not found:
                return 0
            evaluation = COCOeval(self.truth, self.truth.loadRes(found), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return 100 * evaluation.stats[0]

    def decoded(self, head: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Centres and sizes in the input's pixels, and class scores."""
        if len(head) == 84:
            return head[:4].T, head[4:].T
        boxes = head[:, :4]
        if self.is_yolox:
            cells = np.array(
                [
                    (x, y, step)
                    for step in (8, 16, 32)
                    for y in range(size // step)
                    for x in range(size // step)
                ]
            )
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
        return boxes, head[:, 4:5] * head[:, 5:]


def detections(boxes: np.ndarray, scores: np.ndarray) -> list[tuple[np.ndarray, int, float]]:
    """Every class of a box from a confidence of 0.001, after NMS at 0.7, up to 300."""
    anchors, labels = np.nonzero(scores > 0.001)
    order = np.argsort(-scores[anchors, labels], kind="stable")[:30_000]
    anchors, labels = anchors[order], labels[order]
    centres, sizes = boxes[anchors, :2], boxes[anchors, 2:]
    corners, areas = np.hstack([centres - sizes / 2, centres + sizes / 2]), sizes.prod(1)
    alive, kept = np.ones(len(anchors), bool), []
    while alive.any() and len(kept) < 300:
        best = int(alive.argmax())
        kept.append((corners[best], int(labels[best]), float(scores[anchors[best], labels[best]])))
        rivals = np.flatnonzero(alive & (labels == labels[best]))
        spans = np.minimum(corners[rivals, 2:], corners[best, 2:]) - np.maximum(
            corners[rivals, :2], corners[best, :2]
        )
        shared = spans.clip(0).prod(1)
        alive[rivals[shared > 0.7 * (areas[rivals] + areas[best] - shared)]] = alive[best] = False
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="MODELS")
    parser.add_argument("coco", type=Path)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--models", nargs="+", choices=DETECTORS, default=list(DETECTORS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    given = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    subjects = [
        Subject((given.folder / f"{name}.onnx").resolve(), given.coco.resolve(), given.peers)
        for name in given.models
    ]
    titles = [DETECTORS[name][0] for name in given.models]
    print(machine())
    print_table(
        ["mAP50-95", *titles],
        ([ROWS[row], *(f"{each.result(row)['map']:.1f}" for each in subjects)] for row in given.rows),
    )
    timed = [row for row in given.rows if row in ("modelopt", "tune")]
    print_table(
        ["Seconds", *titles],
        ([ROWS[row], *(f"{each.result(row)['seconds']:.0f}" for each in subjects)] for row in timed),
    )


if __name__ == "__main__":
    main()
