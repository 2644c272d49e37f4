"""How images become a model's input."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from calib.cli.options.groups import flags_of
from calib.errors import CalibError

if TYPE_CHECKING:
    from calib.data.preprocess import PreprocessLike

_flag = flags_of("Preprocessing")


@dataclass(frozen=True)
class PreprocessingOptions:
    preset: str | None = _flag(
        "ssd, imagenet, yolo, unit (0-1) or raw (0-255). Default: what an Ultralytics model states."
    )
    divide: str | None = _flag("Pixels become (x / divide - mean) / std. Default: 255.", metavar="N")
    mean: str | None = _flag("The mean to subtract: one number, or one per channel.", metavar="N[,N,N]")
    std: str | None = _flag("The standard deviation: one number, or one per channel.", metavar="N[,N,N]")
    bgr: bool = _flag("Feed the channels in BGR order instead of RGB.", False)
    resize: str | None = _flag("How to fit an image: stretch, crop, letterbox, letterbox-corner or fit.")
    size: str | None = _flag("The input size, if the model's is dynamic.", metavar="HxW")
    interpolation: str | None = _flag("The resize filter: bilinear-opencv, or Pillow's, such as bicubic.")
    preprocess: str | None = _flag("A Hugging Face, timm or DeepStream config, or a file.py:function to run.")

    def preprocessing(self) -> "PreprocessLike | None":
        from calib.data.preprocess import Preprocess
        from calib.usercode import load_function

        numbers = {
            name: _numbers(name, text) for name in ("divide", "mean", "std") if (text := getattr(self, name))
        }
        size = self.size and _size(self.size)
        geometry = {"bgr": self.bgr, "resize": self.resize, "size": size, "interpolation": self.interpolation}
        changes: dict[str, Any] = numbers | {name: value for name, value in geometry.items() if value}
        if self.preprocess and self.preset:
            raise CalibError("--preprocess and --preset cannot be used together. Leave one out.")
        if self.preprocess and re.search(r"\.py(:|$)", self.preprocess):
            if changes:
                flag = next(iter(changes))
                raise CalibError(f"--{flag} has no effect on a --preprocess function. Leave it out.")
            return load_function(self.preprocess)
        if self.preprocess:
            return Preprocess.read(self.preprocess, **changes)
        if self.preset:
            return Preprocess.preset(self.preset.lower(), **changes)
        # A size or a channel order does not imply a normalisation, so the model must state one.
        return Preprocess(**changes) if numbers else changes or None


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(each) for each in re.split(r"\s*[,;]\s*|\s+", text.strip("[]() "))]
    except ValueError:
        raise CalibError(f"--{flag} is '{text}'. Give one number, or three separated by commas.") from None


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)(?:[xX×,](\d+))?", text)):
        raise CalibError(f"--size is '{text}'. Give the height and then the width, as in 480x640.")
    return int(found[1]), int(found[2] or found[1])
