"""The samples that quantization changed most, as pictures and marked text to embed in a page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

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
# How many unchanged tokens stay on each side of a change.
_CONTEXT = 12

# A text as runs, each with whether the other model's text lacks it.
Runs = list[tuple[str, bool]]


@dataclass(frozen=True)
class Picture:
    """`width` and `height` are the size to draw at, which is the same for small images as for large ones."""

    title: str
    url: str
    width: int
    height: int
    boxes: list[Mark] = field(default_factory=list)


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
        # The boxes that matter are drawn last, so that nothing covers them.
        boxes = sorted(change.boxes, key=lambda box: box.fate != "kept")
        pictures.append(replace(_picture("Sample", pixels), boxes=boxes))
    if change.maps:
        pictures += _maps(*change.maps)
    if change.images:
        pictures += _images(*change.images)
    return Exhibit(change.sample.name, change.text, pictures, change.texts and _marked(*change.texts))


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
    for tag, a, a_end, b, b_end in SequenceMatcher(None, fp32, quantized, autojunk=False).get_opcodes():
        for runs, tokens in ((before, list(fp32[a:a_end])), (after, list(quantized[b:b_end]))):
            if len(tokens) > 3 * _CONTEXT:
                tokens[_CONTEXT:-_CONTEXT] = ["…"]
            if tokens:
                runs += [(space.join(tokens), tag != "equal"), (space, False)]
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
