"""Runs each of the doctor's checks in a child process, so that a broken component cannot crash calib."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from calib.errors import CalibError
from calib.trt.components import PROBES, TIMEOUT_SECONDS, Part, run_quietly, try_kernels

_KERNELS = "kernels"
_MARK = "calib-probe:"
_CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from calib.trt.probes import report; report(sys.argv[2])"
)


def probe_all() -> dict[str, Part]:
    with ThreadPoolExecutor(max_workers=4) as pool:
        parts = dict(zip(PROBES, pool.map(probe, PROBES), strict=True))
    # Parts that each work can still disagree with one another, which only running the kernels shows.
    if parts["torch"].details.get("sees_gpu") and parts["pycuda"].works and parts["nvcc"].works:
        parts["driver"].details["kernels_problem"] = probe(_KERNELS).problem
    return parts


def probe(name: str) -> Part:
    command = [sys.executable, "-c", _CHILD, json.dumps(list(map(str, sys.path))), name]
    try:
        child = run_quietly(command)
    except subprocess.TimeoutExpired:
        return Part(problem=f"it gave no answer in {TIMEOUT_SECONDS} seconds")
    except OSError as error:
        return Part(problem=f"Python could not be started to check it ({error})")
    if answer := re.search(f"^{_MARK}(.*)$", child.stdout, re.MULTILINE):
        return Part(**json.loads(answer[1]))
    ending = f"signal {-child.returncode}" if child.returncode < 0 else f"exit code {child.returncode}"
    return Part(problem=f"it crashes Python ({ending})")


def report(name: str) -> None:
    """The child's side of `probe`."""
    part = Part()
    try:
        (try_kernels if name == _KERNELS else PROBES[name])(part)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, CalibError) and error.__cause__ else error
        part.problem = " ".join(str(cause).split())[:300] or type(cause).__name__
    print(f"\n{_MARK}{json.dumps(vars(part))}", flush=True)
