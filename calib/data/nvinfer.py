"""The lines of a DeepStream nvinfer config that deploy a table, and feed the model as it was calibrated."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from calib.data.configs.deepstream import FILTERS
from calib.data.feeder import Feeder
from calib.data.preprocess import Preprocess, PreprocessLike, as_preprocess
from calib.data.resize import OPENCV_BILINEAR
from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.inputs import InputSpec

_INT8_MODE = 1
_GREY_FORMAT = 2


def nvinfer_lines(preprocess: PreprocessLike, table: PathLike, inputs: Sequence[InputSpec] = ()) -> list[str]:
    """A `[property]` group. The model's `inputs` give its layout and channels; without them it is colour NCHW.

    nvinfer looks for a relative `table` beside the config. Raises where it cannot do what `preprocess` does.
    """
    settings = as_preprocess(preprocess)
    if not isinstance(settings, Preprocess):
        raise CalibError(
            "nvinfer cannot run a preprocessing function. Give a preset, the numbers or a config."
        )
    image = Feeder(settings, tuple(inputs)).image
    channels = image.size_of("C") or 3
    divide, mean, std = (np.broadcast_to(each, channels) for each in settings.numbers)
    factors = 1 / (divide * std)
    if obstacles := list(_obstacles(settings, np.allclose(factors, factors[0], rtol=1e-6, atol=0))):
        raise CalibError(
            f"nvinfer cannot reproduce this table's preprocessing: {'; '.join(obstacles)}. "
            "Calibrate with DeepStream's preprocessing, or prepare its input with nvdspreprocess."
        )
    properties = {
        "network-mode": _INT8_MODE,
        "int8-calib-file": _escaped(Path(table).as_posix()),
        "net-scale-factor": f"{factors[0]:.15g}",
        "offsets": ";".join(f"{offset:.15g}" for offset in mean * divide),
        "model-color-format": _GREY_FORMAT if channels == 1 else int(settings.bgr),
        "network-input-order": int(image.axes.endswith("C")),
        "maintain-aspect-ratio": int(settings.resize != "stretch"),
        "symmetric-padding": int(settings.resize == "letterbox"),
        "scaling-filter": FILTERS.index(settings.interpolation),
    }
    if settings.size:
        properties["infer-dims"] = "{};{};{}".format(channels, *settings.size)
    return ["[property]", *(f"{key}={value}" for key, value in properties.items())]


def _obstacles(settings: Preprocess, has_one_factor: bool) -> Iterator[str]:
    if settings.resize in ("crop", "fit") or (settings.resize == "stretch" and settings.crop_fraction != 1):
        yield "it can only stretch or letterbox a whole image (--resize stretch or letterbox)"
    if settings.resize.startswith("letterbox") and settings.fill:
        flags = f"--preset unit --resize {settings.resize} --interpolation {OPENCV_BILINEAR}"
        yield f"it pads with black, not with {settings.fill} (in place of --preset yolo: {flags})"
    if not has_one_factor:
        yield "it scales all channels alike (one number each for --divide and --std)"
    if settings.interpolation not in FILTERS[:2]:
        yield f"it lacks Pillow's {settings.interpolation} filter (--interpolation {OPENCV_BILINEAR} or nearest)"


def _escaped(value: str) -> str:
    """Escape a value for a GLib key file."""
    escaped = value.translate({ord("\\"): r"\\", ord("\n"): r"\n", ord("\r"): r"\r", ord("\t"): r"\t"})
    return rf"\s{escaped[1:]}" if escaped.startswith(" ") else escaped
