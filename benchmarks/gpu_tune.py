"""`evaluate`, `sensitivity` and `tune` on the GPU beside all of the CPU's cores, once both devices have started.

ResNet-50 and DINOv2-small have random weights, so their times are meaningful and their accuracy is not.

Usage: python benchmarks/gpu_tune.py IMAGES      (DINOv2 needs transformers)
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gpu_networks import Dinov2, export, resnet50
from harness import MODELS, machine, print_table

import calib
from calib.runtime.cuda.opening import open_context

DEVICES = ("cuda", "cpu")


def timed(job: Callable[..., Any], device: str) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(device=device)
    return time.perf_counter() - start, result


def rows(name: str, model: Path, images: Path, preprocess: calib.Preprocess) -> Iterator[tuple[str, ...]]:
    stream, few = (calib.BatchStream(images, preprocess=preprocess, samples=count) for count in (None, 32))
    for device in DEVICES:  # Starts each of them.
        table = calib.collect(model, few, device=device).table("mse")
    jobs: dict[str, Callable[..., Any]] = {
        "evaluate": partial(calib.evaluate, model, table, stream),
        "sensitivity": partial(calib.sensitivity, model, table, stream),
        "tune": partial(calib.tune, model, stream),
    }
    for title, job in jobs.items():
        (gpu, cpu), results = zip(*(timed(job, device) for device in DEVICES), strict=True)
        sqnr = ", ".join(f"{each.sqnr_db:.2f}" for each in results if hasattr(each, "sqnr_db"))
        yield name, f"`{title}`", f"{gpu:.1f}", f"{cpu:.1f}", f"{gpu / cpu:.2f}", sqnr


def main(images: Path) -> None:
    print(f"{open_context().name}, {machine()}")
    imagenet = partial(calib.Preprocess.preset, "imagenet")
    with tempfile.TemporaryDirectory() as folder:
        models = {
            "ResNet-50": (export(resnet50(), Path(folder, "resnet50.onnx")), imagenet()),
            "Lite0": (MODELS / "efficientnet_lite0.onnx", imagenet(mean=127 / 255, std=128 / 255)),
            "DINOv2-small": (export(Dinov2(), Path(folder, "dinov2.onnx")), imagenet()),
        }
        print_table(
            ["Model", "Job", "GPU, s", "CPU, s", "Ratio", "SQNR on each, dB"],
            (row for name, (model, recipe) in models.items() for row in rows(name, model, images, recipe)),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
