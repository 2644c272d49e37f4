"""Works out which features are available on this machine, and how to enable the others."""

from collections.abc import Mapping
from dataclasses import dataclass

from calib.runtime.tensorrt import bindings
from calib.table.targets import Release
from calib.trt.components import Part
from calib.trt.gpus import Arch, parse_arch

TITLES = {
    "python": "Python",
    "onnxruntime": "ONNX Runtime",
    "numba": "Numba",
    "dask": "Dask",
    "driver": "NVIDIA driver",
    "nvcc": "nvcc",
    "pycuda": "PyCUDA",
    "torch": "PyTorch",
    "tensorrt": "TensorRT",
    "tensorrt_rtx": "TensorRT-RTX",
    "jetpack": "JetPack",
}
# CUDA 13 dropped the GPUs before Turing, and was the first to name Thor sm_110.
_TURING, _THOR = 75, 110
_INSTALL_JETPACK = "sudo apt install nvidia-jetpack"


@dataclass(frozen=True)
class Obstacle:
    cause: str
    fix: str


@dataclass(frozen=True)
class Feature:
    name: str
    title: str
    obstacles: tuple[Obstacle, ...]


def features(parts: Mapping[str, Part], named: Arch | None = None) -> list[Feature]:
    """Every feature with what stands in its way. Plugins are compiled for `named`, or for this GPU."""
    here = first_arch(parts)
    gpu, calibrators = _gpu(parts), _calibrators(parts)
    pycuda = _gpu_package(parts, "pycuda", "pip install pycuda")
    cpu = [_package(parts, name, f"pip install {name}") for name in ("onnxruntime", "numba")]
    cuda = [_nvcc(parts, here), pycuda, _torch(parts)]
    needs = {
        ("calibrate_cpu", "Calibrate on the CPU"): cpu,
        ("calibrate_gpu", "Calibrate on the GPU"): [*cpu, gpu, *cuda, None if any(cuda) else _kernels(parts)],
        ("calibrate_dask", "Calibrate on a Dask cluster"): [
            _package(parts, "dask", "pip install 'dask[distributed]'")
        ],
        ("serve_table", "Give a calibration cache to TensorRT"): [gpu, calibrators],
        ("serve_batches", "Feed calibration batches to TensorRT"): [gpu, calibrators, pycuda],
        ("build", "Build engines with TensorRT"): [gpu, _tensorrt(parts, bindings.INSTALL_CLASSIC)],
        ("build_rtx", "Build engines with TensorRT-RTX"): [
            _package(parts, "tensorrt_rtx", bindings.INSTALL_RTX)
        ],
        ("compile_plugins", "Compile plugins"): [_nvcc(parts, named or here)],
    }
    return [Feature(name, title, tuple(filter(None, found))) for (name, title), found in needs.items()]


def first_arch(parts: Mapping[str, Part]) -> Arch | None:
    gpus = parts["driver"].details.get("gpus")
    return parse_arch(gpus[0]["compute_capability"]) if gpus else None


def nvcc_targets(parts: Mapping[str, Part], arch: Arch) -> bool:
    return arch.number in parts["nvcc"].details.get("archs", ())


def _package(parts: Mapping[str, Part], name: str, install: str) -> Obstacle | None:
    part = parts[name]
    if part.works:
        return None
    if part.problem is None:
        return Obstacle(f"{TITLES[name]} is not installed", install)
    again = install.replace("pip install", "pip install --force-reinstall --no-cache-dir")
    return Obstacle(f"{TITLES[name]} is broken", again.replace("apt install", "apt reinstall"))


def _on_jetson(parts: Mapping[str, Part]) -> bool:
    return parts["jetpack"].version is not None


def _gpu(parts: Mapping[str, Part]) -> Obstacle | None:
    if first_arch(parts):
        return None
    if _on_jetson(parts):
        return Obstacle("CUDA sees no GPU", 'sudo usermod -aG video,render "$USER"  # then log in again')
    if parts["driver"].version is None:
        return Obstacle("there is no NVIDIA driver", "sudo ubuntu-drivers install  # in Docker: --gpus all")
    return Obstacle("CUDA sees no GPU", "unset CUDA_VISIBLE_DEVICES; nvidia-smi  # if that fails, reboot")


def _nvcc(parts: Mapping[str, Part], arch: Arch | None) -> Obstacle | None:
    nvcc = parts["nvcc"]
    install = (
        _INSTALL_JETPACK if _on_jetson(parts) else f"sudo apt install cuda-toolkit-{_toolkit(parts, arch)}"
    )
    if not nvcc.works:
        return _package(parts, "nvcc", install)
    if arch is not None and not nvcc_targets(parts, arch):
        return Obstacle(f"nvcc {nvcc.version} cannot target {arch}", install)
    return None


def _toolkit(parts: Mapping[str, Part], arch: Arch | None) -> str:
    """A CUDA release that targets `arch`: for this machine's own GPU, the newest that its driver runs."""
    number = arch.number if arch else _TURING
    newest = parts["driver"].details.get("cuda", "")
    if arch and arch == first_arch(parts) and (number >= _TURING or int(newest.split(".")[0]) < 13):
        return newest.replace(".", "-")
    return "13-0" if number == _THOR else "12-9"


def _gpu_package(parts: Mapping[str, Part], name: str, install: str) -> Obstacle | None:
    # Without a GPU, PyCUDA and TensorRT fail however well they are installed.
    if parts[name].version and _gpu(parts):
        return None
    return _package(parts, name, install)


def _torch(parts: Mapping[str, Part]) -> Obstacle | None:
    torch, driver = parts["torch"], parts["driver"]
    install = "pip install torch"
    if _on_jetson(parts):
        install += "  # NVIDIA's wheel for this JetPack, not PyPI's"
    if not torch.works:
        return _package(parts, "torch", install)
    again = install.replace("install", "install --force-reinstall", 1)
    if torch.details["cuda"] is None:
        return Obstacle("PyTorch was built without CUDA", again)
    if not torch.details["sees_gpu"] and not _gpu(parts):
        cause = (
            f"PyTorch for CUDA {torch.details['cuda']} sees no GPU on a driver for {driver.details['cuda']}"
        )
        return Obstacle(cause, again if _on_jetson(parts) else "sudo ubuntu-drivers install")
    return None


def _kernels(parts: Mapping[str, Part]) -> Obstacle | None:
    if problem := parts["driver"].details.get("kernels_problem"):
        return Obstacle(
            f"the kernels do not run ({problem})", "calib run --device cuda  # says what to change"
        )
    return None


def _tensorrt(parts: Mapping[str, Part], install: str) -> Obstacle | None:
    return _gpu_package(parts, "tensorrt", bindings.INSTALL_ON_JETSON if _on_jetson(parts) else install)


def _calibrators(parts: Mapping[str, Part]) -> Obstacle | None:
    version = parts["tensorrt"].version
    if version and not Release(version).takes_tables:
        return Obstacle(
            f"{Release(version)} has no calibrators",
            f"{bindings.INSTALL_WITH_CALIBRATORS}  # or use `calib build`",
        )
    return _tensorrt(parts, bindings.INSTALL_WITH_CALIBRATORS)
