"""Checks each component that `calib doctor` reports on: packages, the driver, nvcc, TensorRT and JetPack."""

import ctypes
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from calib.errors import CalibError
from calib.runtime.cuda.compiler import find_nvcc
from calib.runtime.tensorrt.bindings import CLASSIC, RTX, import_tensorrt
from calib.runtime.tensorrt.log import new_transcript
from calib.trt.network import new_builder

TIMEOUT_SECONDS = 90
TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_JETPACK_OF_L4T = {32: 4, 34: 5, 35: 5, 36: 6, 38: 7}


@dataclass
class Part:
    """What a probe saw. With neither a version nor a problem, the part is not installed."""

    version: str | None = None
    problem: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def works(self) -> bool:
        return self.version is not None and self.problem is None


def run_quietly(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT_SECONDS
    )


def _installed(name: str) -> bool:
    """A mere folder of that name does not count."""
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def _package(name: str, part: Part) -> None:
    if _installed(name):
        part.version = str(import_module(name).__version__)


def _driver(part: Part) -> None:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return

    def ask(function: str, *arguments: Any) -> int:
        answer = ctypes.c_int()
        check(getattr(cuda, function)(ctypes.byref(answer), *arguments))
        return answer.value

    def check(status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            cuda.cuGetErrorString(status, ctypes.byref(text))
            raise OSError((text.value or b"CUDA error %d" % status).decode())

    newest = ask("cuDriverGetVersion")
    part.details["cuda"] = f"{newest // 1000}.{newest % 1000 // 10}"
    part.version = _driver_release() or "unknown"
    check(cuda.cuInit(0))
    part.details["gpus"] = []
    for index in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        check(cuda.cuDeviceGetName(name, len(name), device))
        # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
        major, minor = (ask("cuDeviceGetAttribute", attribute, device) for attribute in (75, 76))
        part.details["gpus"].append({"name": name.value.decode(), "compute_capability": f"{major}.{minor}"})


def _driver_release() -> str:
    release = ctypes.create_string_buffer(80)
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
        nvml.nvmlInit_v2()
        nvml.nvmlSystemGetDriverVersion(release, len(release))
    return release.value.decode()


def _nvcc(part: Part) -> None:
    try:
        path = part.details["path"] = find_nvcc()
    except CalibError:
        return
    if not (release := re.search(r"release (\d+\.\d+)", run_quietly([path, "--version"]).stdout)):
        raise OSError(f"{path} --version prints no release")
    part.version = release[1]
    # CUDA 10 has no --list-gpu-arch, but every release names its targets in its help.
    targets = run_quietly([path, "--list-gpu-arch"]).stdout or run_quietly([path, "--help"]).stdout
    part.details["archs"] = sorted({int(number) for number in re.findall(r"compute_(\d+)", targets)})


def _pycuda(part: Part) -> None:
    if _installed("pycuda"):
        part.version = import_module("pycuda").VERSION_TEXT
        import_module("pycuda.driver").init()


def _torch(part: Part) -> None:
    _package("torch", part)
    if part.version:
        torch = import_module("torch")
        part.details |= {"cuda": torch.version.cuda, "sees_gpu": torch.cuda.is_available()}


def try_kernels(_: Part) -> None:
    from calib.runtime.cuda.opening import open_context

    open_context()


def _tensorrt(part: Part, *, rtx: bool) -> None:
    if any(map(_installed, RTX if rtx else CLASSIC)):
        trt = import_tensorrt("calib doctor", rtx=rtx)
        part.version = trt.__version__
        transcript = new_transcript(trt)
        try:
            part.details["dla_cores"] = new_builder(trt, transcript).num_DLA_cores
        except CalibError:
            part.problem = f"its builder does not start: {transcript.cause()}"


def _jetpack(part: Part) -> None:
    if not TEGRA_RELEASE.exists():
        return
    if not (l4t := re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", TEGRA_RELEASE.read_text())):
        raise OSError(f"{TEGRA_RELEASE} names no release")
    part.details["l4t"] = f"{l4t[1]}.{l4t[2]}"
    part.version = str(_JETPACK_OF_L4T.get(int(l4t[1]), "unknown"))
    with suppress(OSError):
        package = run_quietly(["dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack"]).stdout
        part.version = re.split(r"[-+]", package)[0] or part.version


PROBES: dict[str, Callable[[Part], None]] = {
    "onnxruntime": partial(_package, "onnxruntime"),
    "numba": partial(_package, "numba"),
    "dask": partial(_package, "distributed"),
    "driver": _driver,
    "nvcc": _nvcc,
    "pycuda": _pycuda,
    "torch": _torch,
    "tensorrt": partial(_tensorrt, rtx=False),
    "tensorrt_rtx": partial(_tensorrt, rtx=True),
    "jetpack": _jetpack,
}
