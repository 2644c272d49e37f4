"""How an image becomes a model's input: its geometry, then `(x / divide - mean) / std`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from calib.data.configs.read import read_config
from calib.data.resize import INTERPOLATIONS, OPENCV_BILINEAR, RESIZES
from calib.errors import CalibError, did_you_mean, option, warn
from calib.files import PathLike

Numbers = float | Sequence[float]

PRESETS: dict[str, dict[str, Any]] = {
    "ssd": {"divide": 127.5, "mean": 1},
    "imagenet": {
        "resize": "crop",
        "crop_fraction": 7 / 8,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    },
    "yolo": {"resize": "letterbox", "fill": 114, "interpolation": OPENCV_BILINEAR},
    "unit": {},
    "raw": {"divide": 1},
}
PRESET_HELP = (
    "ssd (stretch, 2x/255 - 1), imagenet (centre crop, ImageNet's mean and std), "
    "yolo (letterbox, x/255), unit (x/255) or raw (0-255)"
)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """How an image is resized to a model's input, and then normalised as `(x / divide - mean) / std`.

    Args:
        divide: One number, or one per channel in the model's channel order, like `mean` and `std`.
        bgr: Whether the model takes BGR instead of RGB.
        resize: stretch, crop, letterbox, letterbox-corner or fit.
        size: (height, width), needed only if the model's input size is dynamic.
        crop_fraction: The central fraction of the image that stretch and crop keep.
        fill: The grey level of a letterbox's padding.
        interpolation: bilinear-opencv, which does not antialias, or the name of one of Pillow's filters.
        round_down: Truncate a crop's offset and the sides under letterbox and fit, as Hugging Face does.

    Example:
        preprocess = calib.Preprocess(divide=1, bgr=True, resize="letterbox-corner", fill=114)
    """

    divide: Numbers = 255
    mean: Numbers = 0
    std: Numbers = 1
    bgr: bool = False
    resize: str = "stretch"
    size: tuple[int, int] | None = None
    crop_fraction: float = 1
    fill: int = 0
    interpolation: str = "bilinear"
    round_down: bool = False

    def __post_init__(self) -> None:
        for name in ("divide", "mean", "std"):
            object.__setattr__(self, name, _channels(name, getattr(self, name)))
        object.__setattr__(self, "crop_fraction", float(self.crop_fraction))
        if self.size is not None:
            object.__setattr__(self, "size", _size(self.size))
        for name, choices in (("resize", RESIZES), ("interpolation", INTERPOLATIONS)):
            if (choice := getattr(self, name)) not in choices:
                raise CalibError(f"There is no {name} '{choice}'. Choose one of: {', '.join(choices)}.")
        if not (0.05 <= self.crop_fraction <= 1 and 0 <= self.fill <= 255):
            raise CalibError("crop_fraction must lie between 0.05 and 1, and fill between 0 and 255.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Preprocess":
        """Returns the preset `name` (ssd, imagenet, yolo, unit or raw), with `changes` to its fields."""
        if name not in PRESETS:
            raise CalibError(
                f"There is no preset '{name}'. Choose {PRESET_HELP}.{did_you_mean(name, PRESETS)}"
            )
        return cls(**PRESETS[name]).changed(changes)

    @classmethod
    def read(cls, path: PathLike, **changes: Any) -> "Preprocess":
        """Returns the Hugging Face, timm or DeepStream config at `path`, with `changes` to its fields."""
        settings = read_config(path)
        try:
            stated = cls(**settings)
        except CalibError as error:
            raise CalibError(f"{path}: {error}") from None
        return stated.changed(changes)

    def __str__(self) -> str:
        formula = "(x / {} - {}) / {}".format(*(",".join(f"{n:.7g}" for n in each) for each in self.numbers))
        details = [
            f"{field.name} {value}"
            for field in fields(self)
            if field.name in ("size", "crop_fraction", "fill", "interpolation", "round_down")
            and (value := getattr(self, field.name)) != field.default
        ]
        return ", ".join([self.resize, *details, "BGR" if self.bgr else "RGB", formula])

    @property
    def numbers(self) -> tuple[tuple[float, ...], ...]:
        """`divide`, `mean` and `std`, each as a tuple."""
        return tuple(_channels(name, getattr(self, name)) for name in ("divide", "mean", "std"))

    def changed(self, changes: Mapping[str, Any]) -> "Preprocess":
        known = [field.name for field in fields(self)]
        if unknown := next((name for name in changes if name not in known), None):
            raise CalibError(f"A preprocessing has no '{unknown}'.{did_you_mean(str(unknown), known)}")
        if changes.get("bgr", self.bgr) != self.bgr:  # Each colour keeps its own numbers.
            divide, mean, std = (each[::-1] for each in self.numbers)
            changes = {"divide": divide, "mean": mean, "std": std, **changes}
        if changes.get("resize", self.resize) != self.resize:
            changes = {"crop_fraction": 1, "size": None if self.resize == "fit" else self.size, **changes}
        return replace(self, **changes)


# A mapping holds changes to the preprocessing that the model states.
Given = Preprocess | Mapping[str, Any] | Callable[..., Any]
PreprocessLike = Given | PathLike


def as_preprocess(given: PreprocessLike) -> Given:
    """A string is a preset's name, or else the path of a config file."""
    if not isinstance(given, Preprocess | Mapping) and not callable(given):
        is_path = not isinstance(given, str) or (given not in PRESETS and bool(Path(given).suffix))
        given = Preprocess.read(given) if is_path else Preprocess.preset(str(given))
    if isinstance(given, Preprocess):
        _warn_of_mixed_units(given)
    return given


def _warn_of_mixed_units(preprocess: Preprocess) -> None:
    divide, mean, std = (max(map(abs, each)) for each in preprocess.numbers)
    if divide > 100 and max(mean, std) > 10:
        warn(
            f"The preprocessing looks like mixed units: pixels are divided by {divide:g} first, but a mean of "
            f"{mean:g} and deviation of {std:g} suit 0-255. Set {option('divide')} to 1, or give both on the 0-1 scale."
        )
    elif divide == 1 and 0 < mean < 1 and std <= 1:
        warn(
            f"The preprocessing looks like mixed units: pixels stay at 0-255, but a mean of {mean:g} suits 0-1. "
            f"Set {option('divide')} to 255."
        )


def _channels(name: str, given: Any) -> tuple[float, ...]:
    try:
        is_sequence = hasattr(given, "__len__") and not isinstance(given, str)
        numbers = tuple(map(float, given if is_sequence else [given]))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    has_bad_zero = name != "mean" and 0 in numbers
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)) or has_bad_zero:
        zero = "" if name == "mean" else ", and not zero"
        raise CalibError(f"{name} is {given!r}. Give one number, or one for each of three channels{zero}.")
    return numbers[:1] if len(set(numbers)) == 1 else numbers


def _size(given: Any) -> tuple[int, int]:
    try:
        height, width = map(int, (given, given) if isinstance(given, int) else given)
    except (TypeError, ValueError, OverflowError):
        height = width = 0
    if not (0 < height < 2**14 and 0 < width < 2**14):
        raise CalibError(f"size is {given!r}. Give a height and a width, each from 1 to {2**14 - 1}.")
    return height, width
