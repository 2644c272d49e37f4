"""A sample as a small image to embed in a page."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from calib.data.sample import Content

_LONGEST_SIDE = 400
_SHORTEST_SIDE = 8


@dataclass(frozen=True)
class Thumbnail:
    url: str
    width: int
    height: int


def thumbnail(content: Content) -> Thumbnail | None:
    """None for arrays that are not images."""
    pixels = _pixels_of(max(content.values(), key=np.size)) if isinstance(content, dict) else content
    if pixels is None:
        return None
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    scale = _LONGEST_SIDE / max(image.size)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return Thumbnail(url, round(image.width * scale), round(image.height * scale))


def _pixels_of(array: np.ndarray) -> np.ndarray | None:
    """A model's input, stretched over 0 to 255 since its normalisation is not known."""
    array = array[0] if array.ndim == 4 else array
    if array.ndim == 3 and len(array) in (1, 3):
        array = np.moveaxis(array, 0, 2)
    if array.ndim != 3 or array.shape[2] not in (1, 3) or min(array.shape[:2]) < _SHORTEST_SIDE:
        return None
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    return (values - values.min()) * (255 / (np.ptp(values) or 1))
