"""Compiles the files in kernels/ for the GPU that is present. PyCUDA caches the results."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from calib.errors import CalibError, require

SOURCES = sorted((Path(__file__).parent / "kernels").glob("*.cu"))


def find_nvcc() -> str:
    """JetPack and NVIDIA's installers leave nvcc off the PATH."""
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    for folder in [None, *(Path(root) / "bin" for root in roots if root)]:
        if found := shutil.which("nvcc", path=folder):
            return found
    raise CalibError(
        "nvcc, which compiles the GPU kernels, was not found. "
        "Install the CUDA toolkit, or set CUDA_HOME to its folder."
    )


def load_modules(architecture: str) -> dict[str, Any]:
    """Each file's module, by the file's stem, loaded into the current context."""
    driver = require("pycuda.driver", extra="cuda", purpose="The GPU")
    compiler = require("pycuda.compiler", extra="cuda", purpose="The GPU")
    nvcc = find_nvcc()

    def load(**cache: bool) -> dict[str, Any]:
        def compiled(source: Path) -> bytes:
            text = source.read_text(encoding="utf-8")
            return compiler.compile(text, nvcc, no_extern_c=True, arch=architecture, **cache)

        with ThreadPoolExecutor() as pool:
            binaries = zip(SOURCES, pool.map(compiled, SOURCES), strict=True)
            return {source.stem: driver.module_from_buffer(binary) for source, binary in binaries}

    try:
        try:
            return load()
        except (OSError, driver.LogicError, driver.RuntimeError):  # The cache is read-only or damaged.
            return load(cache_dir=False)
    except (OSError, driver.Error) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        raise CalibError(
            f"{nvcc} cannot build kernels that run on {architecture} ({cause}). "
            "Set CUDA_HOME and PATH to a CUDA toolkit that supports this GPU and its driver."
        ) from error
