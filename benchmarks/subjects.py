"""The models that the benchmarks share, each with its samples to calibrate on and to be judged on.

CALIB_TEST_DATA holds imagenet_calib, imagenet_val, coco_val, sst2 and, in models, the detectors, RLFN and DeepLabV3.
CALIB_MODELS holds the rest: the classifiers with their preprocessing as NAME.json, what datasets/fetch_encoders.py
writes, distilgpt2's folder with its model.onnx, and PP-OCR's recogniser from the rapidocr package as ppocr_rec.onnx.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from harness import MODELS, ROOT, WORK
from PIL import Image, ImageDraw, ImageFont

import calib

DATA = Path(os.environ.get("CALIB_TEST_DATA", ROOT / "../shared/data")).resolve()
IMAGES, OTHER_IMAGES, COCO = DATA / "imagenet_calib", DATA / "imagenet_val", DATA / "coco_val/data.yaml"
YOLOX = "--preset", "yolo", "--divide", 1, "--bgr", "--resize", "letterbox-corner"
_TOKENS = 64

Words = tuple[object, ...]


@dataclass(frozen=True)
class Subject:
    """The data and the flags are as on the command line. Nothing in them tunes calib."""

    title: str
    model: Path
    calibration: Words
    validation: Words
    reading: Words = ()


def classifier(title: str, name: str) -> Subject:
    recipe = json.loads((MODELS / f"{name}.json").read_text())
    mean, std = (",".join(map(str, recipe[key])) for key in ("mean", "std"))
    reading = "--preset", "imagenet", "--mean", mean, "--std", std
    return Subject(title, MODELS / f"{name}.onnx", (IMAGES,), (OTHER_IMAGES / "labels.tsv",), reading)


def detector(title: str, reading: Words, name: str) -> Subject:
    return Subject(title, DATA / f"models/{name}.onnx", (COCO,), (COCO,), reading)


def on_photographs(title: str, folder: Path, reading: Words, name: str) -> Subject:
    return Subject(
        title, folder / f"{name}.onnx", (IMAGES, "--samples", 128), (OTHER_IMAGES, "--samples", 128), reading
    )


def demo(_: str) -> Subject:
    files = calib.demo()
    validation = files.heldout, "--labels", files.heldout_labels
    return Subject("The demo", files.model, (files.images,), validation, ("--preset", files.preprocess))


def sentences() -> list[str]:
    return [line.split("\t")[1] for line in (DATA / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]]


def tokenized(model: Path, texts: list[str], path: Path) -> Path:
    """Padded, so that every tool gets the same arrays."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model.with_suffix(".tokenizer.json")))
    tokenizer.enable_padding(length=_TOKENS)
    tokenizer.enable_truncation(_TOKENS)
    encoded = tokenizer.encode_batch(texts)
    np.savez(
        path,
        input_ids=[each.ids for each in encoded],
        attention_mask=[each.attention_mask for each in encoded],
    )
    return path


def minilm(name: str) -> Subject:
    model, texts = MODELS / f"{name}.onnx", sentences()
    first = tokenized(model, texts[:128], WORK / "tokens-1.npz")
    return Subject("MiniLM", model, (first,), (tokenized(model, texts[128:384], WORK / "tokens-2.npz"),))


def distilgpt2(name: str) -> Subject:
    paths, texts = (WORK / "sentences-1.txt", WORK / "sentences-2.txt"), sentences()
    for path, rows in zip(paths, (texts[:128], texts[128:256]), strict=True):
        path.write_text("\n".join(rows), "utf-8")
    return Subject(name, MODELS / name / "model.onnx", paths[:1], paths[1:], ("--tokenizer", MODELS / name))


def ocr(name: str) -> Subject:
    """The sentences' first words, drawn as lines of print."""
    lines = []
    for number, text in enumerate(sentences()[:256]):
        paper, ink = 255 - number % 60, number % 50
        image = Image.new("RGB", (320, 48), (paper,) * 3)
        font = ImageFont.load_default(24 + number % 9)
        ImageDraw.Draw(image).text((4, 24), text[:19], (ink,) * 3, font, "lm")
        lines.append(np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    paths = WORK / "lines-1.npy", WORK / "lines-2.npy"
    for path, half in zip(paths, np.split(np.array(lines), 2), strict=True):
        np.save(path, half)
    return Subject("PP-OCR recognition", MODELS / f"{name}.onnx", paths[:1], paths[1:])


_SUBJECTS: dict[str, Callable[[str], Subject]] = {
    "demo": demo,
    "resnet18": partial(classifier, "ResNet-18"),
    "resnet50": partial(classifier, "ResNet-50"),
    "efficientnet_lite0": partial(classifier, "EfficientNet-Lite0"),
    "mobilenetv3_small": partial(classifier, "MobileNetV3-Small"),
    "efficientnet_b0": partial(classifier, "EfficientNet-B0"),
    "convnext_tiny": partial(classifier, "ConvNeXt-T"),
    "yolov5n_320": partial(detector, "YOLOv5n", ("--preset", "yolo")),
    "yolov8n_320": partial(detector, "YOLOv8n", ("--preset", "yolo")),
    "yolox_nano": partial(detector, "YOLOX-nano", YOLOX),
    "yolo26n_640": partial(detector, "YOLO26n", ("--preset", "yolo")),
    "deimv2_atto": partial(detector, "DEIMv2-Atto", ("--preset", "unit")),
    "rlfn_s_x2": partial(
        on_photographs, "RLFN", DATA / "models", ("--preset", "raw", "--resize", "crop", "--size", 128)
    ),
    "deeplabv3_mnv2_257": partial(on_photographs, "DeepLabV3", DATA / "models", ("--preset", "ssd")),
    "ppocr_rec": ocr,
    "minilm": minilm,
    "dinov2": partial(
        on_photographs, "DINOv2-small", MODELS, ("--preprocess", MODELS / "dinov2.preprocessor.json")
    ),
    "distilgpt2": distilgpt2,
}
NAMES = list(_SUBJECTS)


def subject(name: str) -> Subject:
    WORK.mkdir(exist_ok=True)
    return _SUBJECTS[name](name)
