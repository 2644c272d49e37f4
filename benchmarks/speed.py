"""The time and memory of calib's commands beside the bare forward pass and other tools, on the same 500 samples.

    python benchmarks/speed.py [--models NAME...] [--jobs JOB...] [--peers PYTHON]

Times are of whole processes, so the machine must be idle. The classifiers decode JPEG files. The other models read
an .npz file of inputs, so their floor is inference alone. PYTHON is the environment that peers.py describes.
The other tools' models are left in benchmarks/work, for accuracy.py.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from harness import CALIB, PEERS, PEERS_SCRIPT, WORK, Cost, machine, measure, print_table
from subjects import COCO, IMAGES, Subject, Words, sentences, subject, tokenized

import calib
from calib.graph.load import load_model

SAMPLES = 500
JOBS = {"entropy": ("run", "--method", "entropy", "-o"), "run": ("run", "-o"), "tune": ("tune", "--export")}
DETECTORS = {
    "yolov8n_320": calib.Preprocess.preset("yolo", size=320),
    "yolox_nano": calib.Preprocess.preset("yolo", size=416, divide=1, bgr=True, resize="letterbox-corner"),
    "yolo26n_640": calib.Preprocess.preset("yolo", size=640),
}
USUAL_JOBS = {
    "resnet18": ("entropy", "run", "tune", "nncf"),
    "efficientnet_lite0": ("entropy", "run"),
    "efficientnet_b0": ("run", "modelopt"),
    "yolov8n_320": ("run", "nncf"),
    "minilm": ("entropy", "tune"),
    "yolox_nano": ("run", "modelopt"),
    "yolo26n_640": ("run",),
}


def inputs_of(name: str, each: Subject, folder: Path) -> Words:
    path = folder / "inputs.npz"
    if name == "minilm":
        return (tokenized(each.model, sentences()[:SAMPLES], path),)
    if name not in DETECTORS:
        return IMAGES, *each.reading
    coco = calib.BatchStream(COCO, preprocess=DETECTORS[name], samples=SAMPLES)
    stream = calib.BatchStream.over(coco.data.validation())
    np.savez(path, **{load_model(each.model).inputs[0].name: np.concatenate(list(stream))})
    return (path,)


def row_of(name: str, given: argparse.Namespace, folder: Path) -> list[str]:
    """Each round runs the floor and then every job, and ratios are taken within a round, because speed drifts."""
    each, jobs = subject(name), given.jobs or USUAL_JOBS[name]
    data, *reading = inputs_of(name, each, folder)

    def command(job: str) -> Words:
        if job not in JOBS:
            python = sys.executable if job == "bare" else given.peers
            return python, PEERS_SCRIPT, job, each.model, data, WORK / f"{name}.{job}.onnx"
        verb, *flags = JOBS[job]
        return *CALIB, verb, each.model, data, *reading, "--device", "cpu", *flags, folder / f"{name}.{job}"

    measure(*command("entropy"), "--samples", 2)  # Fills the bytecode cache and the file cache.
    rounds: list[dict[str, Cost]] = [
        {job: measure(*command(job)) for job in ("bare", *jobs) if job not in PEERS or not number}
        for number in range(given.repeats)
    ]

    def cell(job: str) -> str:
        if not (costs := [(found[job], found["bare"]) for found in rounds if job in found]):
            return ""
        megabytes = f"{median(cost.megabytes for cost, _ in costs):,.0f} MB"
        if job == "bare":
            return f"{median(cost.seconds for cost, _ in costs):.1f} s, {megabytes}"
        return f"{median(cost.seconds / floor.seconds for cost, floor in costs):.2f}×, {megabytes}"

    return [each.title, *map(cell, ("bare", *JOBS, *PEERS))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=USUAL_JOBS, default=list(USUAL_JOBS))
    parser.add_argument(
        "--jobs", nargs="+", choices=[*JOBS, *PEERS], help="By default, a few for each model."
    )
    parser.add_argument("--repeats", type=int, default=3, help="A peer runs once.")
    parser.add_argument("--peers", type=Path, default=sys.executable, metavar="PYTHON")
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed calib is not compiled on every run.
    print(machine())
    titles = [PEERS.get(job) or f"`{' '.join(JOBS[job][:-1])}`" for job in (*JOBS, *PEERS)]
    with tempfile.TemporaryDirectory() as folder:
        print_table(["", "Floor", *titles], (row_of(name, given, Path(folder)) for name in given.models))


if __name__ == "__main__":
    main()
