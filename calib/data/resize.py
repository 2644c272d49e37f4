"""An image's geometry: its channels, and how it is brought to the model's size."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from calib.data.images import Pixels

RESIZES = ("stretch", "crop", "letterbox", "letterbox-corner", "fit")
OPENCV_BILINEAR = "bilinear-opencv"
_PILLOW_FILTERS = {each.name.lower(): each for each in Image.Resampling}
INTERPOLATIONS = (OPENCV_BILINEAR, *_PILLOW_FILTERS)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Few enough that a strip in float32 stays in the processor's cache.
_STRIP_ROWS = 32
_MAX_OVERSCAN = 16

Box = tuple[float, float, float, float]


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return np.repeat(pixels, 3, axis=2)
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., np.newaxis]
    return (pixels * _LUMA).sum(axis=2, keepdims=True)


@dataclass(frozen=True)
class Geometry:
    """Where an image lies in a model's input, in pixels and with the vertical first.

    The `original` image is resized to `scaled` and placed at `offset` on the `canvas`. A crop has a negative offset.
    """

    original: tuple[int, int]
    scaled: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]

    @classmethod
    def of(
        cls,
        original: tuple[int, int],
        size: tuple[int, int],
        mode: str,
        crop_fraction: float = 1,
        round_down: bool = False,
    ) -> "Geometry":
        """`size` is the input's. Under `fit`, it bounds the shorter and the longer side instead."""
        (height, width), (rows, columns) = original, size
        whole = _floor if round_down else round
        if mode in ("stretch", "crop"):
            down, across = _floor(rows / crop_fraction), _floor(columns / crop_fraction)
            if mode == "crop":
                factor = max(down / height, across / width)
                down, across = _floor(height * factor), _floor(width * factor)
            offset = (-whole((down - rows) / 2), -whole((across - columns) / 2))
            return cls(original, (down, across), offset, size)
        if mode == "fit":
            scaled = _fitted(original, min(size), max(size), round_down)
            return cls(original, scaled, (0, 0), scaled)
        factor = min(rows / height, columns / width)
        down, across = max(1, whole(height * factor)), max(1, whole(width * factor))
        offset = ((rows - down) // 2, (columns - across) // 2) if mode == "letterbox" else (0, 0)
        return cls(original, (down, across), offset, size)

    @property
    def factors(self) -> tuple[float, float]:
        return self.scaled[0] / self.original[0], self.scaled[1] / self.original[1]

    def unscaled(self) -> "Geometry":
        """The same placement, measured in the original's pixels."""
        down, across = self.factors
        offset, canvas = ((round(y / down), round(x / across)) for y, x in (self.offset, self.canvas))
        return Geometry(self.original, self.original, offset, canvas)


def _floor(length: float) -> int:
    """Round down, without losing a pixel to floating-point error."""
    return int(length + 1e-6)


def _fitted(original: tuple[int, int], shortest: int, longest: int, round_down: bool) -> tuple[int, int]:
    short, long = sorted(original)
    exact = min(shortest, longest * short / long)
    new_short, new_long = max(1, round(exact)), max(1, round(exact * long / short))
    if round_down:  # Hugging Face truncates only the longer side, rounding error and all.
        new_long = long if new_short == short else max(1, int(exact * long / short))
    return (new_short, new_long) if original[0] <= original[1] else (new_long, new_short)


def resized(pixels: Pixels, geometry: Geometry, *, fill: int, interpolation: str) -> Pixels:
    (height, width), (down, across) = geometry.original, geometry.scaled
    (top, left), (rows, columns) = geometry.offset, geometry.canvas
    if down >= rows and across >= columns:
        if "bilinear" not in interpolation and down * across <= _MAX_OVERSCAN * rows * columns:
            # Sharper filters clip between Pillow's two passes, whose order depends on the sizes.
            whole = _resampled(pixels, geometry.scaled, interpolation, (0, 0, width, height))
            return whole[-top : rows - top, -left : columns - left]
        # Resampling only the part that is kept is quicker, and takes no more memory for a very long image.
        box = (
            -left * width / across,
            -top * height / down,
            (columns - left) * width / across,
            (rows - top) * height / down,
        )
        return _resampled(pixels, geometry.canvas, interpolation, box)
    canvas = np.full((rows, columns, pixels.shape[2]), fill, pixels.dtype)
    canvas[top : top + down, left : left + across] = _resampled(
        pixels, geometry.scaled, interpolation, (0, 0, width, height)
    )
    return canvas


def _resampled(pixels: Pixels, size: tuple[int, int], interpolation: str, box: Box) -> Pixels:
    left, top, right, bottom = box
    if (bottom - top, right - left) == size and left == int(left) and top == int(top):
        return pixels[int(top) : int(bottom), int(left) : int(right)]
    if interpolation == OPENCV_BILINEAR:
        return _opencv_bilinear(pixels, size, box)

    def resample(plane: Pixels) -> Pixels:
        return np.asarray(Image.fromarray(plane).resize(size[::-1], _PILLOW_FILTERS[interpolation], box))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resample(pixels)
    # Pillow has no float colour mode. Its sharper filters overshoot in float, hence the clip.
    planes = [resample(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, 2, 0)]
    return np.stack(planes, axis=2).clip(0, 255)


def _opencv_bilinear(pixels: Pixels, size: tuple[int, int], box: Box) -> Pixels:
    """OpenCV's INTER_LINEAR: four neighbours however far the image shrinks, where Pillow averages all it covers."""
    (height, width, channels), (left, top, right, bottom) = pixels.shape, box
    above, below, down = _neighbours(top, bottom, size[0], height)
    before, after, across = _neighbours(left, right, size[1], width)
    # Whole rows, with their channels interleaved, keep NumPy's inner loops long.
    before, after = (
        (each[:, np.newaxis] * channels + np.arange(channels)).ravel() for each in (before, after)
    )
    across, rows = across.repeat(channels), pixels.reshape(height, -1)
    result = np.empty((size[0], size[1] * channels), pixels.dtype)
    for start in range(0, size[0], _STRIP_ROWS):
        strip = slice(start, start + _STRIP_ROWS)
        blend = _blended(rows[above[strip]], rows[below[strip]], down[strip, np.newaxis])
        blend = _blended(blend.take(before, axis=1), blend.take(after, axis=1), across)
        result[strip] = blend + 0.5 if pixels.dtype == np.uint8 else blend
    return result.reshape(*size, channels)


def _neighbours(start: float, stop: float, count: int, length: int) -> tuple[Pixels, Pixels, Pixels]:
    """The source pixels on either side of each new pixel's centre, and the weight of the second."""
    centres = (start + (np.arange(count) + 0.5) * (stop - start) / count - 0.5).clip(0, length - 1)
    first = centres.astype(np.intp)
    return first, np.minimum(first + 1, length - 1), (centres - first).astype(np.float32)


def _blended(first: Pixels, second: Pixels, weight: Pixels) -> Pixels:
    return np.subtract(second, first, dtype=np.float32) * weight + first
