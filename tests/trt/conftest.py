import ctypes
import sys
from importlib import import_module, metadata

import pytest

import calib
from calib.runtime.tensorrt.bindings import CLASSIC, RTX
from tests.support import gaussian, missing, save_model
from tests.trt.native import SONAMES, Builder, compile_library
from tests.trt.rtx import require_rtx


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """NVIDIA's real 10.x bindings, and the library of ours that they are linked to in place of TensorRT."""
    wheels = metadata.packages_distributions().get("tensorrt_bindings", [])
    if not any(metadata.version(wheel).startswith("10.") for wheel in wheels):
        missing("TensorRT's 10.x bindings are absent; run: pip install 'tensorrt-cu13-bindings==10.*'")
    folder = tmp_path_factory.mktemp("stand_ins")
    libraries = [ctypes.CDLL(compile_library("stand_ins.cpp", folder / name)) for name in SONAMES]
    return import_module("tensorrt_bindings"), libraries[0]


@pytest.fixture
def install(monkeypatch):
    """Makes the given bindings the only ones that can be imported."""

    def only(*modules):
        for name in CLASSIC + RTX:
            monkeypatch.setitem(sys.modules, name, None)
        for module in modules:
            monkeypatch.setitem(sys.modules, module.__name__, module)

    return only


@pytest.fixture
def trt10(stand_ins, install):
    install(stand_ins[0])
    return stand_ins[0]


@pytest.fixture
def drive(trt10, stand_ins):
    """Hands a calibrator to C++."""
    return lambda calibrator: Builder(stand_ins[1], calibrator)


@pytest.fixture
def rtx(install):
    trt = require_rtx()
    install(trt)
    return trt


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two convolutions in m.onnx and their table in m.cache, in the current folder."""
    monkeypatch.chdir(tmp_path)
    save_model(
        "m.onnx",
        "g (float[N, 16, 8, 8] x) => (float[N, 16, 4, 4] y) "
        "{ [first] a = Conv(x, v)\n r = Relu(a)\n [second] y = Conv(r, w) }",
        v=gaussian(16, 16, 3, 3),
        w=gaussian(16, 16, 3, 3, seed=1),
    )
    calib.Table({"x": 0.03, "a": 0.3, "r": 0.3, "y": 3}).write("m.cache")
    return tmp_path


@pytest.fixture
def build(cli, files):
    return lambda *words: cli("build", "m.onnx", *words, "-o", "m.engine")


@pytest.fixture(scope="session")
def plugin_library(tmp_path_factory):
    return compile_library("plugin_library.cpp", tmp_path_factory.mktemp("plugin") / "libhead.so")
