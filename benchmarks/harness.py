"""Times whole processes, and prints Markdown tables."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODELS = Path(os.environ.get("CALIB_MODELS", ROOT / "datasets/models"))
WORK = ROOT / "benchmarks/work"
PEERS_SCRIPT = ROOT / "benchmarks/peers.py"
PEERS = {"modelopt": "Model Optimizer", "nncf": "NNCF"}
CALIB = (sys.executable, "-m", "calib")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def measure(*command: object) -> Cost:
    """Wall time and peak resident memory of a command, which must succeed."""
    words = [str(word) for word in command]
    stopwatch = (sys.executable, "-S", ROOT / "benchmarks/stopwatch.py")
    done = subprocess.run([*stopwatch, *words], capture_output=True, text=True, cwd=ROOT, check=False)
    if done.returncode:
        raise subprocess.CalledProcessError(done.returncode, words, done.stderr)
    return Cost(*map(float, done.stdout.split()))


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores of {cpu}, Python {platform.python_version()}, ONNX Runtime {version('onnxruntime')}"
    )


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are printed as they come, so that a long benchmark shows its progress."""
    print(f"\n| {' | '.join(titles)} |\n|{'---|' * len(titles)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
