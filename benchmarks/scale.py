"""How `calib run` grows with the number of nodes, layers and images, and what sharding adds.

python benchmarks/scale.py IMAGES [--parts nodes layers images shards]
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from harness import CALIB, MODELS, Cost, machine, measure, print_table
from speed import calib_run

LOAD_AND_RUN_ONCE = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"t0": numpy.load(sys.argv[2])})
"""


def write_list(images: Path, count: int, folder: Path) -> Path:
    """It names the same files over and over, so they stay in the file cache."""
    files = sorted(file for file in images.absolute().iterdir() if file.suffix.lower() in (".jpg", ".jpeg"))
    path = folder / f"{count}.txt"
    path.write_text("".join(f"{file}\n" for file in islice(cycle(files), count)))
    return path


def by_images(names: list[str], images: Path, folder: Path) -> Iterator[tuple[object, ...]]:
    for name in names:
        first = None
        for count in (500, 5000):
            listed = write_list(images, count, folder)
            cost = measure(*calib_run(MODELS / f"{name}.onnx", listed, "--device", "cpu", "-o", folder / "t"))
            first = first or cost
            yield (
                name,
                f"{count:,}",
                f"{cost.seconds:.1f}",
                f"{cost.seconds / first.seconds:.1f}",
                f"{cost.megabytes:.0f}",
            )


def sharding(images: Path, folder: Path) -> Iterator[tuple[object, ...]]:
    """Every shard lists the whole data set, and one process merges them all."""

    def run_shard(count: int, shard: int, shards: int) -> Cost:
        flags = ("--device", "cpu", "--shard", f"{shard}/{shards}", "--stats", folder / f"{shard}.npz")
        return measure(*calib_run(MODELS / "resnet18.onnx", write_list(images, count, folder), *flags))

    costs = {f"A shard of 10 images, out of {n:,}": run_shard(n, 0, n // 10) for n in (20, 1_000_000)}
    for shard in range(64):
        run_shard(1024, shard, 64)
    parts = (folder / f"{shard}.npz" for shard in range(64))
    costs["Merging 64 shards of 16 images"] = measure(*CALIB, "merge", *parts, "-o", folder / "all.npz")
    yield from ((task, f"{cost.seconds:.1f}", f"{cost.megabytes:,.0f}") for task, cost in costs.items())


def residual_chain(nodes: int) -> onnx.ModelProto:
    """Blocks of Conv, Relu, Conv, Add and Tanh, each with weights of its own."""
    random, make = np.random.default_rng(0), onnx.helper.make_node
    steps, weights = [], []
    for i in range(0, nodes, 5):
        t, w = [f"t{i + j}" for j in range(6)], [f"w{i}", f"w{i + 1}"]
        weights += (
            onnx.numpy_helper.from_array(random.standard_normal((16, 16, 1, 1), np.float32) / 4, n) for n in w
        )
        steps += [
            make("Conv", [t[0], w[0]], [t[1]]),
            make("Relu", [t[1]], [t[2]]),
            make("Conv", [t[2], w[1]], [t[3]]),
        ]
        steps += [make("Add", [t[3], t[0]], [t[4]]), make("Tanh", [t[4]], [t[5]])]
    return _model_of(steps, weights, nodes, channels=16)


def _model_of(
    nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], end: int, channels: int
) -> onnx.ModelProto:
    first, last = (
        onnx.helper.make_tensor_value_info(f"t{i}", onnx.TensorProto.FLOAT, ["N", channels, 8, 8])
        for i in (0, end)
    )
    graph = onnx.helper.make_graph(nodes, "chain", [first], [last], weights)
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


def by_nodes(folder: Path) -> Iterator[tuple[object, ...]]:
    """With one sample and min/max, nearly all of the time is set-up. Five nodes show what is fixed."""
    model, sample = folder / "chain.onnx", folder / "sample.npy"
    np.save(sample, np.random.default_rng(0).standard_normal((1, 16, 8, 8), np.float32))
    fixed = None
    for nodes in (5, 500, 1500, 5000):
        onnx.save(residual_chain(nodes), model)
        run = (*CALIB, "run", model, sample, "--method", "minmax", "--device", "cpu", "-o", folder / "t")
        floor, ours = (
            min(measure(*command).seconds for _ in range(3))
            for command in ((sys.executable, "-c", LOAD_AND_RUN_ONCE, model, sample), run)
        )
        fixed = fixed or ours
        yield (
            f"{nodes:,}",
            f"{floor:.2f}",
            f"{ours:.2f}",
            f"{(ours - fixed) / nodes * 1000:.2f}" if nodes > 5 else "",
        )


def convolution_chain(layers: int) -> onnx.ModelProto:
    """3x3 convolutions of 8 channels, each with a Relu. Every tenth has a Tanh, so that values stay in range."""
    random, make = np.random.default_rng(0), onnx.helper.make_node
    nodes, weights = [], []
    for i in range(layers):
        weights.append(
            onnx.numpy_helper.from_array(random.standard_normal((8, 8, 3, 3), np.float32) / 6, f"w{i}")
        )
        nodes.append(make("Conv", [f"t{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4))
        nodes.append(make("Tanh" if i % 10 == 9 else "Relu", [f"c{i}"], [f"t{i + 1}"]))
    return _model_of(nodes, weights, layers, channels=8)


def by_layers(folder: Path) -> Iterator[tuple[object, ...]]:
    """With the default method and 32 samples, so that histograms and threshold searches count too."""
    model, samples = folder / "chain.onnx", folder / "samples.npy"
    np.save(samples, np.random.default_rng(0).standard_normal((32, 8, 8, 8), np.float32))
    fixed = None
    for layers in (1, 200, 600, 2000):
        onnx.save(convolution_chain(layers), model)
        costs = [
            measure(*CALIB, "run", model, samples, "--device", "cpu", "-o", folder / "t") for _ in range(3)
        ]
        seconds = median(cost.seconds for cost in costs)
        fixed = fixed or seconds
        each = f"{(seconds - fixed) / layers * 1000:.1f}" if layers > 1 else ""
        yield f"{layers:,}", f"{seconds:.1f}", each, f"{max(cost.megabytes for cost in costs):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ("nodes", "layers", "images", "shards")
    parser.add_argument("images", type=Path)
    parser.add_argument("--models", nargs="*", default=["resnet18", "efficientnet_lite0"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed calib is not compiled on every run.
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder, growth = Path(name), "Beyond the fixed cost, ms per"
        tables = {
            "nodes": (("Nodes", "ONNX Runtime alone, s", "calib, s", f"{growth} node"), by_nodes(folder)),
            "layers": (("Convolutions", "Seconds", f"{growth} layer", "Peak MB"), by_layers(folder)),
            "images": (
                ("Model", "Images", "Seconds", "× 500 images", "Peak MB"),
                by_images(given.models, given.images, folder),
            ),
            "shards": (("ResNet-18", "Seconds", "Peak MB"), sharding(given.images, folder)),
        }
        for part in given.parts:
            print_table(*tables[part])


if __name__ == "__main__":
    main()
