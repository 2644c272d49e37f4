"""Helpers that tests in several folders share."""

import os
from importlib import import_module

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

ORT_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))


def missing(reason):
    """Skip for want of something that CI installs; in CI, fail."""
    __tracebackhide__ = True
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(module, package=None):
    """Import an optional module, which pip installs as `package`, or treat it as `missing`."""
    __tracebackhide__ = True
    try:
        return import_module(module)
    except ImportError:
        missing(f"{module} is absent; run: pip install {package or module.partition('.')[0]}")


def save_model(path, text, *, opset=17, domains=(), **weights):
    """Write a model given in ONNX's text syntax, with `weights` as its initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(
        ir.to_proto(ir.tensor(np.asarray(array), name=name)) for name, array in weights.items()
    )
    onnx.save(model, path)
    return path


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
