"""`evaluate`, `sensitivity` and `tune` on the GPU beside all of the CPU's cores, once both devices have started.

ResNet-50 and DINOv2-small have random weights, so their times are meaningful and their accuracy is not.

Usage: python benchmarks/gpu_tune.py IMAGES [--models NAME ...] [--samples N]      (DINOv2 needs transformers)
"""

import argparse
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
NAMES = ("resnet50", "efficientnet_lite0", "dinov2")
RANDOM_NETWORKS = {"resnet50": resnet50, "dinov2": Dinov2}


def timed(job: Callable[..., Any], device: str) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(device=device)
    return time.perf_counter() - start, result


def rows(name: str, folder: Path, images: Path, samples: int) -> Iterator[tuple[str, ...]]:
    if name in RANDOM_NETWORKS:
        model, scaling = export(RANDOM_NETWORKS[name](), folder / f"{name}.onnx"), {}
    else:
        model, scaling = MODELS / f"{name}.onnx", {"mean": 127 / 255, "std": 128 / 255}
    preprocess = calib.Preprocess.preset("imagenet", **scaling)
    stream, few = (calib.BatchStream(images, preprocess=preprocess, samples=count) for count in (samples, 32))
    for device in DEVICES:  # Starts each of them.
        table = calib.collect(model, few, device=device).table("mse")
    jobs: dict[str, Callable[..., Any]] = {
        "evaluate": partial(calib.evaluate, model, table, stream),
        "sensitivity": partial(calib.sensitivity, model, table, stream),
        "calibrate": partial(calib.calibrate, model, stream),
        "tune": partial(calib.tune, model, stream),
    }
    for title, job in jobs.items():
        (gpu, cpu), results = zip(*(timed(job, device) for device in DEVICES), strict=True)
        sqnr = ", ".join(f"{each.sqnr_db:.2f}" for each in results if hasattr(each, "sqnr_db"))
        yield name, f"`{title}`", f"{gpu:.1f}", f"{cpu:.1f}", f"{gpu / cpu:.2f}", sqnr


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--samples", type=int, default=500)
    given = parser.parse_args()
    print(f"{open_context().name}, {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["Model", "Job", "GPU, s", "CPU, s", "Ratio", "SQNR on each, dB"],
            (row for name in given.models for row in rows(name, Path(folder), given.images, given.samples)),
        )


if __name__ == "__main__":
    main()
