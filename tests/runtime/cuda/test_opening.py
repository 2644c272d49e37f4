"""Each way in which the GPU can be out of reach has its own message."""

import sys
from types import SimpleNamespace

import pytest
import torch

from calib.errors import CalibError
from calib.runtime.cuda import compiler
from calib.runtime.cuda import opening as device


class DriverError(Exception):
    pass


def no_gpu():
    raise DriverError("cuInit failed: no CUDA-capable device is detected")


@pytest.mark.parametrize(
    ("init", "nvcc", "message"),
    [
        (None, "nvcc", r"needs pycuda\.driver.*\[cuda\]"),
        (no_gpu, "nvcc", "No CUDA GPU was found.*CUDA_VISIBLE_DEVICES"),
        (lambda: None, None, "nvcc.*not found.*CUDA_HOME"),
        (lambda: None, "nvcc", "PyTorch .* cannot use the GPU"),
    ],
)
def test_says_what_is_missing(monkeypatch, init, nvcc, message):
    monkeypatch.setitem(sys.modules, "pycuda.driver", init and SimpleNamespace(init=init, Error=DriverError))
    monkeypatch.setattr(compiler.shutil, "which", lambda *_, **__: nvcc)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(CalibError, match=message):
        device.open_context.__wrapped__()


def test_nvcc_is_found_off_the_path(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert compiler.find_nvcc() == str(tmp_path / "bin/nvcc")
