"""`calib run` beside the bare forward pass and other calibrators: whole processes, on the same 500 samples.

    python benchmarks/speed.py IMAGES [--detectors FOLDER] [--sentences SST2_DEV.tsv] [--peers PYTHON]

The classifiers read the JPEG files in IMAGES. The other models read an .npz file of preprocessed inputs, so their
floor is inference alone. FOLDER holds yolov8n_320.onnx, and the other models come from datasets/fetch_models.py and
datasets/fetch_encoders.py. PYTHON is the environment that peers.py describes; without it, no peer runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import peers
import sst2
from harness import CALIB, MODELS, PEERS_SCRIPT, Cost, machine, measure, print_table

import calib
from calib.graph.load import load_model

CLASSIFIERS = ("resnet18", "resnet50", "efficientnet_lite0")
PEERS = {
    # On larger models, ort-entropy needs tens of gigabytes, and ort-entropy-2048 a quarter of an hour.
    "resnet18": ("nncf", "modelopt", "ort-entropy", "ort-entropy-2048"),
    "resnet50": ("nncf", "modelopt"),
    "efficientnet_lite0": ("nncf", "modelopt"),
    "yolov8n_320": ("modelopt",),
    "minilm": ("modelopt",),
    "dinov2": ("modelopt",),
}


def calib_run(model: Path, images: Path, *more: object) -> tuple[object, ...]:
    recipe = json.loads(model.with_suffix(".json").read_text())
    mean, std = (",".join(map(str, recipe[key])) for key in ("mean", "std"))
    return (*CALIB, "run", model, images, "--preset", "imagenet", "--mean", mean, "--std", std, *more)


def write_inputs(model: Path, given: argparse.Namespace, path: Path) -> None:
    if model.stem == "minilm":
        np.savez(path, **sst2.tokenize(given.sentences, model, slice(given.samples)))
        return
    is_yolo = model.stem == "yolov8n_320"
    recipe = calib.Preprocess.preset("yolo", size=320) if is_yolo else model.with_suffix(".preprocessor.json")
    stream = calib.BatchStream(given.images, preprocess=recipe, samples=given.samples)
    np.savez(path, **{load_model(model).inputs[0].name: np.concatenate(list(stream))})


def rows(name: str, given: argparse.Namespace, folder: Path) -> Iterator[tuple[object, ...]]:
    """The floor and calib take turns, and each ratio is of neighbouring runs, because a machine's speed drifts."""
    model = ((given.detectors if name == "yolov8n_320" else MODELS) / f"{name}.onnx").absolute()
    out = folder / "out.onnx"
    if name in CLASSIFIERS:
        data = given.images.absolute()
        ours = calib_run(model, data, "--device", "cpu", "-o", out)
    else:
        data = folder / "inputs.npz"
        write_inputs(model, given, data)
        ours = (*CALIB, "run", model, data, "--device", "cpu", "-o", out)

    def peer_cost(python: object, peer: str) -> Cost:
        return measure(python, PEERS_SCRIPT, peer, model, data, out)

    measure(*ours, "--samples", 2)  # Fills the bytecode cache and the file cache.
    pairs = [(peer_cost(sys.executable, "bare"), measure(*ours)) for _ in range(given.repeats)]
    bare, calib = (
        Cost(median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
        for costs in zip(*pairs, strict=True)
    )
    ratios = sorted(run.seconds / floor.seconds for floor, run in pairs)
    yield _row(name, "bare", bare, "1")
    yield _row(name, "calib", calib, f"**{median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for peer in (each for each in PEERS[name] if given.peers and each not in given.skip):
        try:
            cost = peer_cost(given.peers, peer)
        except subprocess.CalledProcessError as error:
            yield name, peer, f"did not run: {(error.output.strip() or str(error)).splitlines()[-1]}", "", ""
        else:
            yield _row(name, peer, cost, f"{cost.seconds / bare.seconds:.1f}")


def _row(name: str, tool: str, cost: Cost, ratio: str) -> tuple[object, ...]:
    return name, tool, f"{cost.seconds:.1f}", ratio, f"{cost.megabytes:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--detectors", type=Path, metavar="FOLDER")
    parser.add_argument("--sentences", type=Path, metavar="SST2_DEV.tsv")
    parser.add_argument("--models", nargs="+", choices=PEERS, help="By default, all whose files are given.")
    parser.add_argument("--samples", type=int, default=500, help="For the models that read an .npz file.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peers", type=Path, metavar="PYTHON")
    parser.add_argument(
        "--skip", nargs="+", choices=PEERS["resnet18"], default=[], help="Peers to leave out."
    )
    given = parser.parse_args()
    absent = {
        name for name, path in (("yolov8n_320", given.detectors), ("minilm", given.sentences)) if not path
    }
    names = given.models or [name for name in PEERS if name not in absent]
    if absent.intersection(names):
        parser.error("yolov8n_320 needs --detectors, and minilm needs --sentences.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed calib is not compiled on every run.
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        every = (row for name in names for row in rows(name, given, Path(folder)))
        print_table(("Model", "Tool", "Seconds", "× bare", "Peak MB"), every)
    print("\n- calib: entropy for every float tensor, and a table.")
    for peer in ("bare", *PEERS["resnet18"]):
        print(f"- {peer}: {getattr(peers, peer.replace('-', '_')).__doc__}")


if __name__ == "__main__":
    main()
