# The public API, which lazy_loader reads too. "as" makes a name public to type checkers.
# ruff: noqa: I001 (the order is for the reader)

# From samples to a table that you can compare and draw.
from .data.batch_stream import BatchStream as BatchStream
from .quantize.calibrator import Int8EntropyCalibrator as Int8EntropyCalibrator
from .quantize.calibrate import calibrate as calibrate
from .quantize.result import Result as Result
from .table.table import Table as Table
from .audit.diff import diff as diff
from . import plot as plot

# Quantize a model, and measure the result.
from .quantize.tune import tune as tune
from .quantize.export import export as export
from .quantize.evaluate import evaluate as evaluate
from .quantize.sensitivity import sensitivity as sensitivity
from .audit.lint import lint as lint
from .report.api import write_report as write_report
from .report.api import to_markdown as to_markdown

# Histograms, from which a table follows by any method.
from .stats.counting.collect import collect as collect
from .stats.merge import merge as merge
from .stats.statistics import Statistics as Statistics

# Models and their inputs.
from .data.preprocess import Preprocess as Preprocess
from .data.model_and_data import to_onnx as to_onnx
from .bundled import demo as demo

# TensorRT and its plugins.
from .graph.plugins import plugin as plugin
from .trt.builder import build as build
from .trt.explain import explain_engine as explain_engine
from .trt.plugins import plugin_creator as plugin_creator
from .trt.plugins import plugin_fields as plugin_fields
from .trt.trtexec import build_commands as build_commands

from .errors import CalibError as CalibError
from .errors import CalibWarning as CalibWarning

__version__: str
