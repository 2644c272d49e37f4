"""What is installed here, and which of calib's features that allows."""

import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from calib.errors import CalibError
from calib.runtime.tensorrt import bindings
from calib.runtime.tensorrt.network import new_builder
from calib.table.targets import Release
from calib.trt.gpus import Arch, parse_arch

TIMEOUT_SECONDS = 90
TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_JETPACK_OF_L4T = {"32": "4", "34": "5", "35": "5", "36": "6", "38": "7", "39": "7.2"}
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from calib.trt.doctor import answer; answer(sys.argv[1])"
_MARK = "calib-probe:"


@dataclass
class Part:
    """What a probe saw. With neither a version nor a problem, the part is not installed."""

    version: str | None = None
    problem: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def works(self) -> bool:
        return self.version is not None and self.problem is None


@dataclass(frozen=True)
class Component:
    title: str
    look: Callable[[Part], None]
    fix: str = ""


@dataclass(frozen=True)
class Obstacle:
    cause: str
    fix: str


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT_SECONDS
    )


def _is_installed(name: str) -> bool:
    """A mere folder of that name does not count."""
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def _package(name: str, part: Part, attribute: str = "__version__") -> None:
    if _is_installed(name):
        part.version = str(getattr(import_module(name), attribute))


def _python(part: Part) -> None:
    part.version, part.details["path"] = platform.python_version(), sys.executable


def _driver(part: Part) -> None:
    if shutil.which("nvidia-smi"):
        done = _run("nvidia-smi", "--query-gpu=driver_version,compute_cap,name", "--format=csv,noheader")
        if not (gpus := re.findall(r"^(.+?), (\d+\.\d), (.+)$", done.stdout, re.MULTILINE)):
            raise OSError(done.stdout or done.stderr or "nvidia-smi lists no GPU")
        part.version = gpus[0][0]
        part.details["gpus"] = [{"name": name, "compute_capability": number} for _, number, name in gpus]


def _nvcc(part: Part) -> None:
    from calib.runtime.cuda.compiler import find_nvcc

    try:
        path = part.details["path"] = find_nvcc()
    except CalibError:
        return
    if not (release := re.search(r"release (\d+\.\d+)", _run(path, "--version").stdout)):
        raise OSError(f"{path} --version prints no release")
    part.version = release[1]
    targets = re.findall(r"compute_(\d+)", _run(path, "--list-gpu-arch").stdout)
    part.details["archs"] = sorted(set(map(int, targets)))


def _tensorrt(part: Part, *, rtx: bool) -> None:
    if any(map(_is_installed, bindings.RTX if rtx else bindings.CLASSIC)):
        trt = bindings.import_tensorrt("calib doctor", rtx=rtx)
        part.version = trt.__version__
        transcript = bindings.new_transcript(trt)
        try:
            part.details["dla_cores"] = new_builder(trt, transcript).num_DLA_cores
        except CalibError:
            part.problem = f"its builder does not start: {transcript.cause()}"


def _jetpack(part: Part) -> None:
    if TEGRA_RELEASE.exists():
        if not (l4t := re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", TEGRA_RELEASE.read_text())):
            raise OSError(f"{TEGRA_RELEASE} names no release")
        part.version, part.details["l4t"] = _JETPACK_OF_L4T.get(l4t[1], "unknown"), f"{l4t[1]}.{l4t[2]}"


def _run_kernels(_: Part) -> None:
    """Parts that each work can still disagree with one another, which only this shows."""
    from calib.runtime.cuda.opening import open_context

    open_context()


COMPONENTS = {
    "python": Component("Python", _python),
    "onnxruntime": Component("ONNX Runtime", partial(_package, "onnxruntime"), "pip install onnxruntime"),
    "llvmlite": Component("llvmlite", partial(_package, "llvmlite"), "pip install llvmlite"),
    "dask": Component("Dask", partial(_package, "distributed"), "pip install 'dask[distributed]'"),
    "driver": Component("NVIDIA driver", _driver, "sudo ubuntu-drivers install  # in Docker: --gpus all"),
    "nvcc": Component("nvcc", _nvcc, "sudo apt install cuda-toolkit  # a release that targets the GPU"),
    "pycuda": Component(
        "PyCUDA", partial(_package, "pycuda", attribute="VERSION_TEXT"), "pip install pycuda"
    ),
    "torch": Component("PyTorch", partial(_package, "torch"), "pip install torch"),
    "tensorrt": Component("TensorRT", partial(_tensorrt, rtx=False), bindings.INSTALL_WITH_CALIBRATORS),
    "tensorrt_rtx": Component("TensorRT-RTX", partial(_tensorrt, rtx=True), bindings.INSTALL_RTX),
    "jetpack": Component("JetPack", _jetpack),
}
_FROM_JETPACK = ("driver", "nvcc", "tensorrt")
# Each feature's title, and what it needs: components, or the checks that `obstacles` adds.
FEATURES = {
    "calibrate_cpu": ("Calibrate on the CPU", "onnxruntime llvmlite"),
    "calibrate_gpu": ("Calibrate on the GPU", "onnxruntime llvmlite driver nvcc pycuda torch kernels"),
    "calibrate_dask": ("Calibrate on a Dask cluster", "dask"),
    "serve_table": ("Give a calibration cache to TensorRT", "driver tensorrt calibrators"),
    "serve_batches": ("Feed calibration batches to TensorRT", "driver tensorrt calibrators pycuda"),
    "build": ("Build engines with TensorRT", "driver tensorrt"),
    "build_rtx": ("Build engines with TensorRT-RTX", "tensorrt_rtx"),
    "compile_plugins": ("Compile plugins", "nvcc target"),
}


def probe_all() -> dict[str, Part]:
    with ThreadPoolExecutor(max_workers=4) as pool:
        parts = dict(zip(COMPONENTS, pool.map(probe, COMPONENTS), strict=True))
    if all(parts[name].works for name in ("driver", "nvcc", "pycuda", "torch")):
        parts["driver"].details["kernels_problem"] = probe("kernels").problem
    return parts


def probe(name: str) -> Part:
    """In a child process, so that a broken component cannot crash or hang calib."""
    try:
        child = _run(sys.executable, "-c", _CHILD, name, *map(str, sys.path))
    except subprocess.TimeoutExpired:
        return Part(problem=f"it gave no answer in {TIMEOUT_SECONDS} seconds")
    if found := re.search(f"^{_MARK}(.*)$", child.stdout, re.MULTILINE):
        return Part(**json.loads(found[1]))
    ending = f"signal {-child.returncode}" if child.returncode < 0 else f"exit code {child.returncode}"
    return Part(problem=f"it crashes Python ({ending})")


def answer(name: str) -> None:
    """The child's side of `probe`."""
    part = Part()
    try:
        (_run_kernels if name == "kernels" else COMPONENTS[name].look)(part)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, CalibError) and error.__cause__ else error
        part.problem = " ".join(str(cause).split())[:300] or type(cause).__name__
    print(f"\n{_MARK}{json.dumps(vars(part))}", flush=True)


def obstacles(parts: Mapping[str, Part], arch: Arch | None) -> dict[str, list[Obstacle]]:
    """What stands in the way of each feature. Plugins are compiled for `arch`."""
    on_jetson, nvcc, trt = parts["jetpack"].works, parts["nvcc"], parts["tensorrt"]
    found = {
        name: Obstacle(
            f"{component.title} is {'broken' if parts[name].problem else 'not installed'}",
            bindings.INSTALL_ON_JETSON if on_jetson and name in _FROM_JETPACK else component.fix,
        )
        for name, component in COMPONENTS.items()
        if not parts[name].works
    }
    if problem := parts["driver"].details.get("kernels_problem"):
        fix = "calib run --device cuda  # says what to change"
        found["kernels"] = Obstacle(f"the kernels do not run ({problem})", fix)
    if trt.version and not (release := Release(trt.version)).takes_tables:
        fix = f"{bindings.INSTALL_WITH_CALIBRATORS}  # or use `calib build`"
        found["calibrators"] = Obstacle(f"{release} has no calibrators", fix)
    if arch and nvcc.works and not nvcc_targets(parts, arch):
        found["target"] = Obstacle(f"nvcc {nvcc.version} cannot target {arch}", COMPONENTS["nvcc"].fix)
    return {
        feature: [found[need] for need in needs.split() if need in found]
        for feature, (_, needs) in FEATURES.items()
    }


def first_arch(parts: Mapping[str, Part]) -> Arch | None:
    gpus = parts["driver"].details.get("gpus")
    return parse_arch(gpus[0]["compute_capability"]) if gpus else None


def nvcc_targets(parts: Mapping[str, Part], arch: Arch) -> bool:
    return arch.number in parts["nvcc"].details.get("archs", ())
