"""The layout in which a model takes an image, and whether a preprocessing can produce it."""

from dataclasses import dataclass

import numpy as np

from calib.data.preprocess import Preprocess
from calib.errors import CalibError
from calib.graph.inputs import InputSpec, shape_text


@dataclass(frozen=True)
class ImageInput:
    """How a model takes an image. `axes` spells its layout, such as NCHW, NHWC, CHW or NHW."""

    spec: InputSpec
    axes: str

    def size_of(self, axis: str) -> int | None:
        if axis not in self.axes:
            return 1
        return self.spec.shape[self.axes.index(axis)] if self.spec.shape else None


def image_input(specs: list[InputSpec], preprocess: Preprocess) -> ImageInput:
    axes = _image_axes(specs[0].shape) if len(specs) == 1 else None
    if axes is None:
        raise CalibError(
            f"The model takes {', '.join(map(str, specs))}, which is not one grey or colour image. "
            "Give arrays (.npy, or .npz with one key per input), or --preprocess file.py:function."
        )
    image = ImageInput(specs[0], axes)
    _check_preprocess(preprocess, image)
    return image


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


def _check_preprocess(preprocess: Preprocess, image: ImageInput) -> None:
    spec, (divide, mean, std) = image.spec, preprocess.numbers
    if image.size_of("C") == 1 and max(map(len, preprocess.numbers)) > 1:
        raise CalibError(
            f"The input {spec} is grey, but the preprocessing has three channels. Give one number each."
        )
    if spec.dtype.kind in "iu":
        lowest, highest = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
        if (divide, std) != ((1,), (1,)) or not all(
            m.is_integer() and lowest <= -m <= highest - 255 for m in mean
        ):
            shift = " --mean 128" if highest < 255 else ""
            raise CalibError(
                f"The input {spec} takes integers, and the preprocessed pixels would not fit. Use --preset raw{shift}."
            )
    if preprocess.size and preprocess.resize != "fit":
        stated = (image.size_of("H"), image.size_of("W"))
        if any(fixed not in (None, size) for fixed, size in zip(stated, preprocess.size, strict=True)):
            raise CalibError(
                f"The preprocessing makes images of {shape_text(preprocess.size)}, but the input is {spec}. "
                "Give that size with --size HxW, or leave the size out."
            )
