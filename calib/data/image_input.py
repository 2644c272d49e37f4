"""How a model takes an image: its layout, the preprocessing that it states, and the inputs that describe the image."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calib.data.configs.ultralytics import Stated
from calib.data.preprocess import Preprocess
from calib.data.resize import Geometry
from calib.errors import CalibError, option, warn
from calib.graph.inputs import Feeds, InputSpec, shape_text

# RT-DETR, D-FINE and DEIM multiply their boxes, which are fractions of the input, by this width and height.
_TARGET_SIZE = "orig_target_sizes"
# PaddleDetection divides its boxes by these factors, the vertical first.
_SCALE_FACTOR = "scale_factor"


def _pixel_mask(geometry: Geometry, spec: InputSpec) -> ArrayLike:
    """Ones on the image and zeros on its padding. An export may fix the mask at a coarser size than the image."""
    stated = (spec.shape or (None,) * 3)[-2:]
    inside = []
    for size, canvas, start, length in zip(
        stated, geometry.canvas, geometry.offset, geometry.scaled, strict=True
    ):
        places = np.arange(size or canvas) * canvas // (size or canvas)
        inside.append((start <= places) & (places < start + length))
    return np.outer(*inside)


_DESCRIPTIONS: dict[str, Callable[[Geometry, InputSpec], ArrayLike]] = {
    "pixel_mask": _pixel_mask,
    "im_shape": lambda geometry, _: geometry.canvas,
    _SCALE_FACTOR: lambda geometry, _: geometry.factors,
    _TARGET_SIZE: lambda geometry, _: geometry.unscaled().canvas[::-1],
}


@dataclass(frozen=True)
class ImageInput:
    """`axes` spells the layout, such as NCHW, NHWC, CHW or NHW. `beside` are the inputs that describe the image."""

    spec: InputSpec
    axes: str
    beside: tuple[InputSpec, ...] = ()

    @classmethod
    def among(cls, inputs: Sequence[InputSpec]) -> "ImageInput":
        if image := _image_among(inputs):
            return image
        raise CalibError(
            f"The model takes {', '.join(map(str, inputs))}, which is not one grey or colour image. "
            f"Give arrays (.npy, or .npz with one key per input), or a function as {option('preprocess')}."
        )

    def size_of(self, axis: str) -> int | None:
        if axis not in self.axes:
            return 1
        return self.spec.shape[self.axes.index(axis)] if self.spec.shape else None

    def described(self, geometry: Geometry) -> Feeds:
        """The inputs beside the image, as the deployed model gets them."""
        feeds = {}
        for spec in self.beside:
            value = np.array(_DESCRIPTIONS[spec.name](geometry, spec), spec.dtype)
            feeds[spec.name] = value if len(spec.shape or ()) == value.ndim else value[np.newaxis]
        return feeds

    def frame_of_boxes(self, geometry: Geometry) -> Geometry:
        scales_boxes = any(spec.name in (_TARGET_SIZE, _SCALE_FACTOR) for spec in self.beside)
        return geometry.unscaled() if scales_boxes else geometry

    def check(self, preprocess: Preprocess, *, is_of_a_model: bool) -> None:
        """Raise if the preprocessing cannot make this input."""
        spec, (divide, mean, std) = self.spec, preprocess.numbers
        if self.size_of("C") == 1 and max(map(len, preprocess.numbers)) > 1:
            raise CalibError(
                f"The input {spec} is grey, but the preprocessing has three channels. Give one number each."
            )
        if spec.dtype.kind in "iu":
            lowest, highest = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
            if (divide, std) != ((1,), (1,)) or not all(
                m.is_integer() and lowest <= -m <= highest - 255 for m in mean
            ):
                shift = f" with {option('mean')} 128" if highest < 255 else ""
                raise CalibError(
                    f"The input {spec} takes integers, and the preprocessed pixels would not fit. "
                    f"Use {option('preset')} raw{shift}."
                )
        fixed = (self.size_of("H"), self.size_of("W"))
        if preprocess.size is None:
            if (
                is_of_a_model
                and not any(fixed)
                and (preprocess.resize != "stretch" or preprocess.crop_fraction != 1)
            ):
                raise CalibError(
                    f"The input {spec} takes any size, so the preprocessing has no size to {preprocess.resize} to. "
                    f"Give it the {option('size')} at which the model will run."
                )
        elif preprocess.resize != "fit" and not self.spec.accepts(self._shape_at(preprocess.size)):
            raise CalibError(
                f"The preprocessing makes images of {shape_text(preprocess.size)}, but the input is {spec}. "
                f"Give that size as {option('size')}, or leave the size out."
            )

    def _shape_at(self, size: tuple[int, int]) -> list[int]:
        sides = dict(zip("HW", size, strict=True))
        return [sides.get(axis) or self.size_of(axis) or 1 for axis in self.axes]


def settled(given: Preprocess | Mapping[str, Any] | None, inputs: Sequence[InputSpec]) -> Preprocess | None:
    """The user's preprocessing, or else the model's own with the user's changes, at a size that the model takes."""
    if (image := _image_among(inputs)) is None:
        return given if isinstance(given, Preprocess) else None
    stated, fixed = Stated.read(image.spec.metadata), (image.size_of("H"), image.size_of("W"))
    if isinstance(given, Preprocess):
        preprocess = given
    elif stated and stated.preprocessing:
        preprocess = Preprocess(**stated.preprocessing).changed(given or {})
    else:
        return None
    if preprocess.resize == "fit" and all(fixed):
        warn(
            f"The preprocessing gives each image a size of its own, but the input is {image.spec}, so images are "
            f"stretched to that. If your application pads them, set {option('resize')} to letterbox-corner."
        )
        return preprocess.changed({"resize": "stretch"})
    if stated and preprocess.size is None and not any(fixed):
        return replace(preprocess, size=stated.imgsz)
    return preprocess


def frame_stated_in(feeds: Feeds, original: tuple[int, int] | None) -> Geometry | None:
    """The frame of the boxes where the user made the feeds. The image is taken to fill it."""
    sizes = {name: feeds[name].ravel() for name in (_TARGET_SIZE, _SCALE_FACTOR) if name in feeds}
    image = (
        _image_among([InputSpec(name, each.dtype, each.shape) for name, each in feeds.items()])
        if sizes
        else None
    )
    if image is None or not all(
        len(each) == 2 and 0 < each.min() <= each.max() < np.inf for each in sizes.values()
    ):
        return None
    if _TARGET_SIZE in sizes:
        columns, rows = sizes[_TARGET_SIZE].tolist()
    else:
        rows, columns = ([image.size_of("H"), image.size_of("W")] / sizes[_SCALE_FACTOR]).tolist()
    frame = (max(1, round(rows)), max(1, round(columns)))
    return Geometry.of(original or frame, frame, "stretch")


def _image_among(inputs: Sequence[InputSpec]) -> ImageInput | None:
    beside = tuple(spec for spec in inputs if spec.name in _DESCRIPTIONS)
    others = [spec for spec in inputs if spec not in beside]
    axes = _image_axes(others[0].shape) if len(others) == 1 else None
    return ImageInput(others[0], axes, beside) if axes else None


def _image_axes(shape: tuple[int | None, ...] | None) -> str | None:
    if shape is None:
        return "NCHW"
    if len(shape) == 4:
        if shape[1] in (1, 3):
            return "NCHW"
        return "NHWC" if shape[3] in (1, 3) else "NCHW" if shape[1] is None else None
    if len(shape) == 3:
        return "CHW" if shape[0] == 3 else "HWC" if shape[2] == 3 else "NHW"
    return None
