"""The lines of a DeepStream nvinfer config that deploy a table, and feed the model as it was calibrated."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from calib.data.configs.deepstream import FILTERS
from calib.data.feeder import Feeder
from calib.data.preprocess import Preprocess, PreprocessLike, as_preprocess
from calib.data.resize import OPENCV_BILINEAR
from calib.errors import CalibError, option
from calib.files import PathLike, read_bytes
from calib.graph.inputs import InputSpec
from calib.outputs import Kind

# Only the second lets a layer that is not in INT8 run in FP16.
_INT8_MODE, _BEST_MODE = 1, 3
_GREY_FORMAT = 2
_STALE_ENGINE = (
    "# nvinfer loads an existing model-engine-file unchecked. Delete that file whenever the table changes."
)
_FLOAT_LAYERS = (
    "# The table leaves some layers in float, and mode 3 runs those in FP16. For DLA, change each :gpu to :dla.",
    "# If your DeepStream refuses mode 3, make the engine with `calib build`, and name it as model-engine-file.",
)
_KEYS = {
    *(
        "[property]",
        "network-mode",
        "int8-calib-file",
        "layer-device-precision",
        "net-scale-factor",
        "offsets",
    ),
    *("model-color-format", "network-input-order", "maintain-aspect-ratio", "symmetric-padding"),
    *("scaling-filter", "infer-dims"),
}


def nvinfer_lines(
    preprocess: PreprocessLike | None,
    table: PathLike,
    inputs: Sequence[InputSpec] = (),
    float_layers: Sequence[str] = (),
) -> list[str]:
    """A `[property]` group. The model's `inputs` give its layout and channels; without them it is colour NCHW.

    `float_layers` are those that the table leaves in float, as TensorRT's parser names them. nvinfer looks for a
    relative `table` beside the config. Raises where it cannot do what `preprocess` does.
    """
    feeder = Feeder(None if preprocess is None else as_preprocess(preprocess), tuple(inputs))
    if not isinstance(settings := feeder.preprocess, Preprocess):
        cause = (
            "needs to know the preprocessing" if settings is None else "cannot run a preprocessing function"
        )
        raise CalibError(f"nvinfer {cause}. Give a preset, the numbers or a config.")
    image = feeder.image
    channels = image.size_of("C") or 3
    divide, mean, std = (np.broadcast_to(each, channels) for each in settings.numbers)
    factors = 1 / (divide * std)
    if obstacles := list(_obstacles(settings, np.allclose(factors, factors[0], rtol=1e-6, atol=0))):
        raise CalibError(
            f"nvinfer cannot reproduce this table's preprocessing: {'; '.join(obstacles)}. "
            "Calibrate with DeepStream's preprocessing, or prepare its input with nvdspreprocess."
        )
    properties = {
        "network-mode": _BEST_MODE if float_layers else _INT8_MODE,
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
    if float_layers:
        pins = (_escaped(name).replace(";", r"\;") + ":fp16:gpu" for name in float_layers)
        properties["layer-device-precision"] = ";".join(pins)
    notes = [_STALE_ENGINE, *(_FLOAT_LAYERS if float_layers else ())]
    return ["[property]", *notes, *(f"{key}={value}" for key, value in properties.items())]


def _holds_only_our_lines(path: Path) -> bool:
    lines = set(read_bytes(path).decode(errors="replace").splitlines()) - {"", _STALE_ENGINE, *_FLOAT_LAYERS}
    return {line.partition("=")[0] for line in lines} <= _KEYS


# The user's own config has other settings, which must not be lost.
NVINFER_LINES = Kind("file of nvinfer lines", _holds_only_our_lines)


def _obstacles(settings: Preprocess, has_one_factor: bool) -> Iterator[str]:
    if settings.resize in ("crop", "fit") or (settings.resize == "stretch" and settings.crop_fraction != 1):
        yield f"it can only stretch or letterbox a whole image ({option('resize')} stretch or letterbox)"
    if settings.resize.startswith("letterbox") and settings.fill:
        others = {"preset": "unit", "resize": settings.resize, "interpolation": OPENCV_BILINEAR}
        flags = " ".join(f"{option(name)} {value}" for name, value in others.items())
        yield f"it pads with black, not with {settings.fill} (in place of the preset yolo: {flags})"
    if not has_one_factor:
        yield f"it scales all channels alike (one number each for {option('divide')} and {option('std')})"
    if settings.interpolation not in FILTERS[:2]:
        remedy = f"{option('interpolation')} {OPENCV_BILINEAR} or nearest"
        yield f"it lacks Pillow's {settings.interpolation} filter ({remedy})"


def _escaped(value: str) -> str:
    """Escape a value for a GLib key file."""
    escaped = value.translate({ord("\\"): r"\\", ord("\n"): r"\n", ord("\r"): r"\r", ord("\t"): r"\t"})
    return rf"\s{escaped[1:]}" if escaped.startswith(" ") else escaped
