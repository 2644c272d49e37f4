"""How the pass and the search of `calib run` grow with ten times the samples, and with ten times the layers.

    python benchmarks/scale.py

The search is timed alone, from saved statistics. Times are of whole processes, and the medians of three runs.
"""

import os
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from harness import CALIB, machine, measure, print_table
from subjects import IMAGES, subject

REPEATS = 3


def pass_and_search(folder: Path, *job: object) -> Iterator[str]:
    statistics, run = (
        folder / "statistics.npz",
        (*CALIB, "run", *job, "--device", "cpu", "-o", folder / "table"),
    )
    for flags in (("--method", "minmax", "--stats", statistics), ("--from-stats", statistics)):
        costs = [measure(*run, *flags) for _ in range(REPEATS)]
        yield f"{median(each.seconds for each in costs):.1f} s, {median(each.megabytes for each in costs):,.0f} MB"


def by_samples(folder: Path) -> Iterator[tuple[str, ...]]:
    """The longer list names the same files over and over, so they stay in the file cache."""
    each, files, listed = (
        subject("efficientnet_lite0"),
        sorted(IMAGES.glob("*.[jJ][pP]*[gG]")),
        folder / "list.txt",
    )
    for count in (300, 3000):
        listed.write_text("".join(f"{file}\n" for file in islice(cycle(files), count)))
        yield f"{each.title}, {count:,} images", *pass_and_search(folder, each.model, listed, *each.reading)


def residual_chain(layers: int) -> onnx.ModelProto:
    """Blocks of Conv, Relu, Conv and Add, whose weights are small enough to keep the values in range."""
    random, make = np.random.default_rng(0), onnx.helper.make_node
    nodes, weights = [], []
    for i in range(0, layers, 2):
        for j, gain in ((i, 1 / 12), (i + 1, 1 / 12 / layers**0.5)):
            values = random.standard_normal((16, 16, 3, 3), np.float32) * np.float32(gain)
            weights.append(onnx.numpy_helper.from_array(values, f"w{j}"))
        nodes += [
            make("Conv", [f"t{i}", f"w{i}"], [f"a{i}"], pads=[1] * 4),
            make("Relu", [f"a{i}"], [f"b{i}"]),
            make("Conv", [f"b{i}", f"w{i + 1}"], [f"c{i}"], pads=[1] * 4),
            make("Add", [f"c{i}", f"t{i}"], [f"t{i + 2}"]),
        ]
    first, last = (
        onnx.helper.make_tensor_value_info(f"t{i}", onnx.TensorProto.FLOAT, ["N", 16, 16, 16])
        for i in (0, layers)
    )
    graph = onnx.helper.make_graph(nodes, "chain", [first], [last], weights)
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


def by_layers(folder: Path) -> Iterator[tuple[str, ...]]:
    """A budget of float layers makes the search probe the model even if its first table is good."""
    model, samples = folder / "chain.onnx", folder / "samples.npy"
    np.save(samples, np.random.default_rng(0).standard_normal((256, 16, 16, 16), np.float32))
    for layers in (40, 400):
        onnx.save(residual_chain(layers), model)
        yield f"A chain of {layers} convolutions", *pass_and_search(folder, model, samples, "--max-float", 4)


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed calib is not compiled on every run.
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for part in (by_samples, by_layers) for row in part(Path(folder)))
        print_table(("", "The pass", "The search"), rows)


if __name__ == "__main__":
    main()
