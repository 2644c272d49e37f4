"""INT8 calibration for TensorRT. `__all__` is the public API; every submodule but `plot` is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calib.version import __version__ as __version__

if TYPE_CHECKING:
    from calib import plot
    from calib.audit.diff import diff
    from calib.audit.lint import lint
    from calib.bundled import demo
    from calib.data.batch_stream import BatchStream
    from calib.data.model_and_data import to_onnx
    from calib.data.preprocess import Preprocess
    from calib.errors import CalibError, CalibWarning
    from calib.graph.plugins import plugin
    from calib.quantize.calibrator import Int8EntropyCalibrator
    from calib.quantize.evaluate import evaluate
    from calib.quantize.export import export
    from calib.quantize.sensitivity import sensitivity
    from calib.quantize.tune import tune
    from calib.stats.counting.collect import collect
    from calib.stats.merge import merge
    from calib.stats.statistics import Statistics
    from calib.table.table import Table
    from calib.trt.creators import plugin_creator
    from calib.trt.fields import plugin_fields

__all__ = [
    "BatchStream",
    "CalibError",
    "CalibWarning",
    "Int8EntropyCalibrator",
    "Preprocess",
    "Statistics",
    "Table",
    "collect",
    "demo",
    "diff",
    "evaluate",
    "export",
    "lint",
    "merge",
    "plot",
    "plugin",
    "plugin_creator",
    "plugin_fields",
    "sensitivity",
    "to_onnx",
    "tune",
]

# Names are imported on first use, so that reading a table never waits for NumPy or ONNX Runtime.
_HOMES = {
    "BatchStream": "data.batch_stream",
    "CalibError": "errors",
    "CalibWarning": "errors",
    "Int8EntropyCalibrator": "quantize.calibrator",
    "Preprocess": "data.preprocess",
    "Statistics": "stats.statistics",
    "Table": "table.table",
    "collect": "stats.counting.collect",
    "demo": "bundled",
    "diff": "audit.diff",
    "evaluate": "quantize.evaluate",
    "export": "quantize.export",
    "lint": "audit.lint",
    "merge": "stats.merge",
    "plugin": "graph.plugins",
    "plugin_creator": "trt.creators",
    "plugin_fields": "trt.fields",
    "sensitivity": "quantize.sensitivity",
    "to_onnx": "data.model_and_data",
    "tune": "quantize.tune",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("calib.plot")
    if name in _HOMES:
        return getattr(import_module(f"calib.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'calib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
