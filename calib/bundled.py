"""Finds the demo and the stock plugins, in a wheel or in a checkout."""

from dataclasses import dataclass
from pathlib import Path


def bundled(folder: str) -> Path:
    """The installed location of `folder`, which is given relative to the checkout's root."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "_bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


@dataclass(frozen=True)
class Demo:
    """A small Fashion-MNIST classifier, with calibration images and labelled held-out images."""

    model: Path
    images: Path
    heldout: Path
    heldout_labels: Path
    preprocess: str = "unit"


def demo() -> Demo:
    """Returns the paths of the built-in demo: `model`, `images`, `heldout` and `heldout_labels`.

    Example:
        statistics = calib.collect(calib.demo().model, calib.BatchStream(calib.demo().images, preprocess="unit"))
    """
    folder = bundled("datasets/demo")
    files = ("fashion.onnx", "calibration.pgm", "heldout.pgm", "heldout-labels.txt")
    model, images, heldout, labels = (folder / name for name in files)
    return Demo(model, images, heldout, labels)
