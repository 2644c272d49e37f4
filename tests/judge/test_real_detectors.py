"""Real detectors, decoded here as their makers do it and scored by pycocotools."""

import numpy as np
import onnxruntime as ort
import pytest
from PIL import Image

import calib
from calib.graph.load import load_model
from tests.judge import coco
from tests.support import require

YOLOX = calib.Preprocess(divide=1, bgr=True, resize="letterbox-corner", fill=114)
YOLOX_FLAGS = ("--divide", 1, "--bgr", "--resize", "letterbox-corner")
PREPROCESSING = {"yolov5n_320": "yolo", "yolov8n_320": "yolo", "yolox_nano": YOLOX}


def by_hand(name, output):
    """Centres and sizes in the input's pixels, and class scores."""
    if name == "yolov8n_320":
        return output.T[:, :4], output.T[:, 4:]
    boxes = output[:, :4]
    if name == "yolox_nano":
        cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)])
        boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
    return boxes, output[:, 4:5] * output[:, 5:]


def corners_of(centres):
    return np.hstack([centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2])


def detections(name, image, output, side, size):
    cv2 = require("cv2", "opencv-python-headless")
    boxes, scores = by_hand(name, output)
    rows, classes = np.nonzero(scores > 0.001)
    corners, scores = corners_of(boxes[rows]).astype(float), scores[rows, classes]
    rectangles = np.hstack([corners[:, :2], boxes[rows, 2:]])
    kept = cv2.dnn.NMSBoxesBatched(rectangles, scores, classes.astype("i"), 0, 0.7)[:300]
    scaled = np.tile(np.multiply(size, side / max(size)).round(), 2)
    padding = 0 if name == "yolox_nano" else (side - scaled) // 2
    corners = ((corners[kept] - padding) / scaled).clip(0, 1) * (size * 2)
    return coco.entries(image, corners, classes[kept], score=scores[kept])


@pytest.mark.slow
@pytest.mark.parametrize("name", PREPROCESSING)
def test_float_map_is_within_half_a_point_of_pycocotools(data, name):
    path, images = data / f"models/{name}.onnx", sorted(data.glob("coco128/images/*"))[3::4]
    stream, session = calib.BatchStream(images, preprocess=PREPROCESSING[name]), ort.InferenceSession(path)
    sizes, wanted, found = {each.name: Image.open(each).size for each in images}, [], []
    for number, (image, x) in enumerate(zip(images, stream.for_inputs(load_model(path).inputs), strict=True)):
        (output,) = session.run(None, {session.get_inputs()[0].name: x})
        found += detections(name, number, output[0], x.shape[-1], sizes[image.name])
        if (labels := data / f"coco128/labels/{image.stem}.txt").exists():
            rows = np.array(labels.read_text().split(), float).reshape(-1, 5)
            wanted += coco.entries(number, corners_of(rows[:, 1:]) * (sizes[image.name] * 2), rows[:, 0])
    theirs = coco.judged(coco.document(sizes, wanted, range(80)), found).stats
    ours = calib.evaluate(path, path, stream, labels=data / "coco128/labels").to_dict()
    assert theirs[0] > 0.25
    assert [ours["map_fp32"], ours["map50_fp32"]] == pytest.approx(theirs[:2], abs=0.005)
    assert [each["fp32"] for each in ours["per_size"]] == pytest.approx(theirs[3:6], abs=0.005)
    assert (ours["task"], ours["drop"], ours["drop_interval"]) == ("detect", 0, (0, 0))


@pytest.mark.slow
def test_a_ruined_yolox_does_not_pass_the_gate(cli, data, tmp_path):
    path, images = data / "models/yolox_nano.onnx", data / "coco128/images"
    stream = calib.BatchStream(images, preprocess=YOLOX, samples=4)
    calib.collect(path, stream).table("minmax").write(tmp_path / "t")
    gate = ("--labels", data / "coco128/labels", "--task", "yolo", "--max-drop", 0.01, "--samples", 8)
    result = cli("eval", path, tmp_path / "t", images, *YOLOX_FLAGS, *gate)
    assert (result.code, "read as YOLOX" in result.out, "loses too much" in result.out) == (1, True, True)
    # With the preprocessing of other YOLOs it is the float model that is blind.
    result = cli("eval", path, tmp_path / "t", images, "--preset", "yolo", *gate)
    assert (result.code, "The float model finds nothing" in result.err) == (2, True)


@pytest.mark.slow
def test_auto_recognises_ultraface_as_the_task_ssd_reads_it(data):
    path, preprocess = data / "models/ultraface_RFB-320.onnx", calib.Preprocess(divide=1, mean=127, std=128)
    stream = calib.BatchStream(data / "coco128/images", preprocess=preprocess, samples=16)
    table = calib.collect(path, stream).table("minmax")
    auto, ssd = (calib.evaluate(path, table, stream, task=task).to_dict() for task in ("auto", "ssd"))
    assert (auto["task"], auto["layout"], ssd["task"]) == ("detect", "SSD", "ssd")
    assert auto["detections_fp32"] == ssd["detections_fp32"] > 0
