"""Turns a table or a Q/DQ model into a graph that computes, in float, what an INT8 engine would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from calib.audit.rules.head import check_head
from calib.errors import CalibError, warn
from calib.files import PathLike
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.graph.patterns.layers import find_layers
from calib.graph.queries import dimensions, name_of
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.placement import place
from calib.quantize.plan.read_qdq import precisions, read_qdq
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import prepare, require_fit
from calib.quantize.qdq_model import QdqModel, runnable
from calib.quantize.reference import Reference
from calib.quantize.result import QUANTIZED, Kind, LayerRow
from calib.table.table import Table, as_table, is_onnx_file

Quantized = Table | QdqModel | onnx.ModelProto | PathLike
SIMULATIONS = ("cache", "qdq")


@dataclass(frozen=True)
class Simulation:
    """The model to run in place of the float one."""

    model: Model
    mode: Kind
    layers: Sequence[LayerRow]

    @property
    def precision(self) -> str:
        """The narrowest that any layer has. A model that is all in FP32 has failed to be INT8."""
        used = {layer.precision for layer in self.layers}
        return next((each for each in (*QUANTIZED, "fp16") if each in used), "int8")


def simulation(model: Model, given: Quantized, mode: str, name: str) -> Simulation:
    if isinstance(given, QdqModel | onnx.ModelProto) or (not isinstance(given, Table) and _is_onnx(given)):
        other = runnable(given) if isinstance(given, QdqModel) else load_model(given)
        _check_same_model(model, other, name)
        quantized = model.with_graph(other.ir)
        stripped, plan = read_qdq(quantized)
        reasons = given.float_layers if isinstance(given, QdqModel) else plan.float_layers
        return Simulation(quantized, "qdq", _rows(precisions(stripped, plan), reasons))
    table = as_table(given)
    prepared = prepare(Reference.on_generated_inputs(model, table))
    require_fit(prepared.model, table)
    if mode == "qdq":
        plan = place(prepared.model, prepared.layers, table)
    else:
        plan = place_as_cache(prepared.model, find_layers(prepared.model.ir.graph), table)
        for finding in check_head(table, prepared.model):
            warn(f"{name}: {finding.message} {finding.remedy}")
    layers = _rows(precisions(prepared.model, plan), plan.float_layers)
    return Simulation(simulated(prepared.model, plan), "qdq" if mode == "qdq" else "cache", layers)


def _rows(layers: Mapping[str, str], reasons: Mapping[str, str]) -> list[LayerRow]:
    return [
        LayerRow(name, precision, None if precision in QUANTIZED else reasons.get(name, precision))
        for name, precision in layers.items()
    ]


def _is_onnx(path: PathLike) -> bool:
    return str(path).endswith(".onnx") or is_onnx_file(path)


def _check_same_model(model: Model, other: Model, name: str) -> None:
    same_inputs = {spec.name for spec in model.inputs} == {spec.name for spec in other.inputs}
    if not (same_inputs and all(_has_output(other, model.values[name]) for name in model.outputs)):
        raise CalibError(
            f"The inputs or outputs of {name} differ from those of {model.name}. Give a Q/DQ model made from it."
        )
    if model.has_qdq:
        warn(f"{model.name} has Q/DQ nodes, so it cannot be the float reference. Give the float model first.")


def _has_output(model: Model, wanted: ir.Value) -> bool:
    if wanted.name not in model.outputs:
        return False
    ours, theirs = dimensions(wanted), dimensions(model.values[name_of(wanted)])
    if ours is None or theirs is None:
        return True
    return len(ours) == len(theirs) and all(
        None in pair or pair[0] == pair[1] for pair in zip(ours, theirs, strict=True)
    )
