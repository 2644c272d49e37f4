"""The samples that quantization changed most, as pictures and marked text to embed in a page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest

import numpy as np
from PIL import Image

from calib.audit.formatting import decimal
from calib.data.sample import Content
from calib.judge.judge import Change, Mark

_LONGEST_SIDE = 640
_SHORTEST_SIDE = 8
# Okabe and Ito's colours. The commonest class, which is usually the background, gets the first.
_PALETTE = np.array(
    [
        list(bytes.fromhex(colour))
        for colour in (
            "1a202b",
            "e69f00",
            "56b4e9",
            "009e73",
            "f0e442",
            "0072b2",
            "d55e00",
            "cc79a7",
            "b4bcc8",
        )
    ],
    dtype=np.uint8,
)
# The height of a box's label, as result.css sets it, and about the width of one of its letters.
_LINE, _LETTER = 26, 17
# How many tokens stay at each end of a long run.
_CONTEXT = 12

# A text as runs, each with whether the other model answers otherwise there.
Runs = list[tuple[str, bool]]


@dataclass(frozen=True)
class Box:
    """In a picture's units. The label starts, or if `is_leftward` ends, at the box's side, on the `baseline`."""

    fate: str
    left: int
    top: int
    right: int
    bottom: int
    label: str
    is_leftward: bool
    baseline: int | None


@dataclass(frozen=True)
class Picture:
    """`width` and `height` are the size to draw at, which is the same for small images as for large ones."""

    title: str
    url: str
    width: int
    height: int
    boxes: list[Box] = field(default_factory=list)


@dataclass(frozen=True)
class Exhibit:
    """One sample. `texts` are the float model's and then the quantized one's, if the answers are tokens."""

    name: str
    caption: str
    pictures: Sequence[Picture]
    texts: tuple[Runs, Runs] | None


def exhibit(change: Change) -> Exhibit:
    pictures = []
    if (pixels := _pixels_of(change.sample.load())) is not None:
        picture = _picture("Sample", pixels)
        pictures.append(replace(picture, boxes=_boxes(change.boxes, picture)))
    if change.maps:
        pictures += _maps(*change.maps)
    if change.images:
        pictures += _images(*change.images)
    # The last folder often names the class, and those above it are the same for every sample.
    name = "/".join(change.sample.name.split("/")[-2:])
    return Exhibit(name, change.text, pictures, change.texts and _marked(*change.texts))


def _boxes(marks: Sequence[Mark], picture: Picture) -> list[Box]:
    """A label slides down its box until it covers no other. With no room it is left to the caption."""
    boxes = []
    taken: list[tuple[int, int, int]] = []
    size = (picture.width, picture.height) * 2
    # The boxes that matter are drawn last, so that nothing covers them.
    for mark in sorted(marks, key=lambda mark: mark.fate != "kept"):
        left, top, right, bottom = np.rint(np.nan_to_num(mark.corners).clip(0, 1) * size).astype(int).tolist()
        is_leftward, length = left + right > picture.width, _LETTER * len(mark.label)
        start, end = (right - length, right) if is_leftward else (left, left + length)
        rivals = [line for line, other_start, other_end in taken if other_start < end and start < other_end]
        lines = range(max(top - 5, _LINE), max(bottom, _LINE) + 1, 5) if mark.fate != "kept" else ()
        baseline = next((line for line in lines if all(abs(line - other) >= _LINE for other in rivals)), None)
        if baseline:
            taken.append((baseline, start, end))
        boxes.append(Box(mark.fate, left, top, right, bottom, mark.label, is_leftward, baseline))
    return boxes


def _maps(fp32: np.ndarray, quantized: np.ndarray) -> list[Picture]:
    _, places, counts = np.unique([fp32, quantized], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    colours = _PALETTE[np.where(ranks, 1 + (ranks - 1) % (len(_PALETTE) - 1), 0)]
    before, after = colours[places.reshape(2, *fp32.shape)]
    changed = np.where(fp32 != quantized, 255, 0).astype(np.uint8)
    panels = {"FP32": before, "Quantized": after, "Changed pixels": changed}
    return [_picture(title, pixels, is_flat=True) for title, pixels in panels.items()]


def _images(fp32: np.ndarray, quantized: np.ndarray) -> list[Picture]:
    """Both are drawn on the float model's scale, so that a shift in brightness shows."""
    before, after = (_finite(np.moveaxis(np.array(each, ndmin=3), 0, -1)) for each in (fp32, quantized))
    low, high = before.min(), before.max()
    error = np.abs(after - before).max(axis=-1)
    return [
        _picture("FP32", _stretched(before, low, high)),
        _picture("Quantized", _stretched(after, low, high)),
        _picture(f"Error, white at {decimal(error.max())}", _stretched(error, 0, error.max())),
    ]


def _marked(fp32: Sequence[str], quantized: Sequence[str]) -> tuple[Runs, Runs]:
    space = " " * any(len(token) > 1 for token in (*fp32, *quantized))
    before: Runs = []
    after: Runs = []
    pairs = zip_longest(fp32, quantized, fillvalue="")
    for differs, run in groupby(pairs, key=lambda pair: pair[0] != pair[1]):
        for runs, tokens in zip((before, after), map(list, zip(*run, strict=True)), strict=True):
            if len(tokens) > 3 * _CONTEXT:
                tokens[_CONTEXT:-_CONTEXT] = ["…"]
            runs += [(space.join(tokens), differs), (space, False)]
    return before, after


def _picture(title: str, pixels: np.ndarray, *, is_flat: bool = False) -> Picture:
    """The colours of a flat picture stand for classes, so they are neither blended nor compressed with loss."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    resampling = Image.Resampling.NEAREST if is_flat else Image.Resampling.BICUBIC
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), resampling, reducing_gap=None)
    kind = "png" if is_flat else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=80)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    scale = _LONGEST_SIDE / max(image.size)
    return Picture(title, url, max(1, round(image.width * scale)), max(1, round(image.height * scale)))


def _pixels_of(content: Content) -> np.ndarray | None:
    """None for arrays that are no images. A model's input is stretched, since its normalisation is not known."""
    if not isinstance(content, dict) and content.dtype == np.uint8:
        return content
    array = max(content.values(), key=np.size) if isinstance(content, dict) else content
    array = array[0] if array.ndim == 4 else array
    if array.ndim == 3 and len(array) in (1, 3):
        array = np.moveaxis(array, 0, 2)
    if array.ndim != 3 or array.shape[2] not in (1, 3) or min(array.shape[:2]) < _SHORTEST_SIDE:
        return None
    values = _finite(array)
    return _stretched(values, values.min(), values.max())


def _finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)


def _stretched(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.rint(255 * np.clip((values - low) / (high - low or 1), 0, 1)).astype(np.uint8)
