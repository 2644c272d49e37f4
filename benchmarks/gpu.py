"""ResNet-50 on the GPU: calibration beside the bare forward pass, on the GPU and then from files.

Usage: python benchmarks/gpu.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from gpu_kernels import milliseconds
from gpu_networks import export, resnet50
from harness import CALIB, machine, measure, print_table
from PIL import Image
from torch import Tensor, nn

import calib
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.runtime.choice import choose_device
from calib.runtime.cuda.context import CudaContext
from calib.runtime.cuda.histogram import GpuHistogram
from calib.runtime.cuda.opening import open_context
from calib.runtime.cuda.program import Observed, Program
from calib.stats.counting.counter import counter_on
from calib.stats.counting.derivation import derivations_for
from calib.stats.counting.job import CountingJob

BATCH = 64
FILES, FEW, MANY = 1024, 2 * BATCH, 30 * 1024


def counting(cuda: CudaContext, model: Model, images: Tensor, *, derive: bool) -> Callable[[], None]:
    names = derivations_for(model, derive=derive).measured
    program = Program(model, names, cuda.device, counted=True)
    histograms = {name: GpuHistogram(cuda.kernels, cuda.device) for name in names}

    def count(seen: Observed) -> Tensor:
        return (
            histograms[seen.name].add(seen.values, epilogue=seen.epilogue)
            if seen.name in histograms
            else seen.values
        )

    return lambda: program.run({"input": images[:, None]}, count)


def with_histc(network: nn.Module, images: Tensor) -> float:
    """The usual recipe: a hook on each layer. Its range is given, so the host never waits for it either."""

    def count(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        torch.histc(output, 2048, -32, 32)

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.ReLU | nn.MaxPool2d)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    taken = milliseconds(lambda: network(images), calls=2, rounds=3)
    for hook in hooks:
        hook.remove()
    return taken


def on_the_gpu(cuda: CudaContext, network: nn.Module, path: Path) -> float:
    """Returns the floor, in milliseconds."""
    model, images = load_model(path), torch.randn(BATCH, 3, 224, 224, device=cuda.device)
    ways = {
        "plain PyTorch, counting nothing": lambda: network(images),
        "calib, every tensor counted": counting(cuda, model, images, derive=False),
        "calib as it runs, with Relus derived": counting(cuda, model, images, derive=True),
    }
    with cuda.active():
        times = {name: milliseconds(way, calls=5, rounds=5) for name, way in ways.items()}
        times["plain PyTorch with torch.histc hooks"] = with_histc(network, images)
    floor = next(iter(times.values()))
    rows = [(name, f"{ms:.1f}", f"{ms / floor:.2f}") for name, ms in times.items()]
    print_table([f"Batch {BATCH}, FP32, TF32 off", "ms", "x floor"], rows)
    return floor


def write_images(folder: Path) -> None:
    """`FILES` images, and lists that name them over and over."""
    random = np.random.default_rng(0)
    for index in range(FILES):
        Image.fromarray(random.integers(0, 256, (375, 500, 3), np.uint8)).save(folder / f"{index}.ppm")
    for count in (FEW, MANY):
        (folder / f"{count}.txt").write_text("".join(f"{index % FILES}.ppm\n" for index in range(count)))


def pace_once_started(path: Path, listing: Path) -> float:
    """Images a second, from the end of the first batch until the histograms are down."""
    model = load_model(path)
    stream = calib.BatchStream(listing, preprocess="imagenet").for_inputs(model.inputs)
    counter = counter_on(
        choose_device("cuda"), CountingJob(model, derivations_for(model).measured, stream.data.feeder)
    )
    moments: list[tuple[float, int]] = []
    tally = counter.count(stream.data.samples(), lambda done: moments.append((time.perf_counter(), done)))
    started, first_batch = moments[0]
    return (tally.samples - first_batch) / (time.perf_counter() - started)


def from_files(folder: Path, path: Path, floor: float) -> None:
    write_images(folder)
    options = ["--preset", "imagenet", "--method", "entropy", "--device", "cuda", "-o", folder / "table"]
    *short, many = (
        measure(*CALIB, "run", path, folder / f"{count}.txt", *options).seconds
        for count in (*[FEW] * 5, MANY)
    )
    few = median(short)
    rows = [
        ("floor, images a second", f"{1000 * BATCH / floor:,.0f}"),
        ("once started, images a second", f"{pace_once_started(path, folder / f'{MANY}.txt'):,.0f}"),
        ("the same, counting the listing of the files", f"{(MANY - FEW) / (many - few):,.0f}"),
        (f"start-up: all of `calib run` on {FEW} images, median of five, s", f"{few:.1f}"),
        (f"all of `calib run` on {MANY:,} images, s", f"{many:.1f}"),
    ]
    print_table(["From 500x375 PPM files", ""], rows)


def main() -> None:
    cuda, network = open_context(), resnet50()
    print(f"{cuda.name}, PyTorch {torch.__version__}, {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        path = export(network, Path(folder, "resnet50.onnx"))
        from_files(Path(folder), path, on_the_gpu(cuda, network.to(cuda.device), path))


if __name__ == "__main__":
    main()
