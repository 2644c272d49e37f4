"""`run` and `tune` on the GPU beside all of the CPU's cores, on 500 images.

    python benchmarks/gpu_tune.py [--models NAME...] [--jobs JOB...]

subjects.py says where the models and the data are. Each time is a median. `run` and `tune` are whole processes.
`started` is `tune` in a process in which both devices have already started.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median

from harness import CALIB, machine, measure, print_table
from subjects import NAMES, Subject, subject

from calib.cli.app import invoke
from calib.runtime.cuda.opening import open_context

DEVICES = ("cuda", "cpu")
JOBS = {"run": ("run", "-o"), "tune": ("tune", "--export"), "started": ("tune", "--export")}


def timer(each: Subject, job: str, folder: Path) -> Callable[..., float]:
    verb, flag = JOBS[job]
    words = verb, each.model, *each.calibration, *each.reading, flag, folder / job, "--device"

    def in_this_process(*more: object) -> float:
        start = time.perf_counter()
        try:
            with redirect_stdout(sys.stderr):
                invoke([*map(str, (*words, *more))])
        except SystemExit as stop:
            if stop.code:
                raise
        return time.perf_counter() - start

    return in_this_process if job == "started" else lambda *more: measure(*CALIB, *words, *more).seconds


def row_of(name: str, job: str, repeats: int, folder: Path) -> tuple[str, ...]:
    seconds = timer(each := subject(name), job, folder)
    seconds("cuda", "--samples", 16, "--max-float", 0)  # Compiles the kernels, and fills the caches.
    rounds = [list(map(seconds, DEVICES)) for _ in range(repeats)]
    gpu, cpu = map(median, zip(*rounds, strict=True))
    return each.title, f"`{job}`", f"{gpu:.1f}", f"{cpu:.1f}", f"{gpu / cpu:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=NAMES, default=["resnet50", "mobilenetv3_small"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(f"{open_context().name}, {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        row = partial(row_of, repeats=given.repeats, folder=Path(folder))
        rows = (row(name, job) for name in given.models for job in given.jobs)
        print_table(["Model", "Job", "GPU, s", "CPU, s", "Ratio"], rows)


if __name__ == "__main__":
    main()
