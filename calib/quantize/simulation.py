"""Turns a table or a Q/DQ model into a graph that computes, in float, what an INT8 engine would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from calib.errors import warn
from calib.files import PathLike, is_onnx_file
from calib.graph.inputs import Feeds
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.graph.patterns.layers import find_layers
from calib.quantize.fit import check_head, require_fit
from calib.quantize.parser_lines import requirements_of
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.placement import place
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.read_qdq import precisions, read_qdq
from calib.quantize.plan.speed import Costs
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import prepare
from calib.quantize.qdq_model import QdqModel, runnable
from calib.quantize.reference import Reference
from calib.quantize.result import QUANTIZED, Kind, LayerRow
from calib.table.table import Table, as_table

Quantized = Table | QdqModel | onnx.ModelProto | PathLike
SIMULATIONS = ("cache", "qdq")


@dataclass(frozen=True)
class Simulation:
    """The model to run in place of the float one."""

    model: Model
    mode: Kind
    layers: Sequence[LayerRow]
    # A sentence on whether it is likely to be faster than FP16.
    speed: str | None
    # And one on the TensorRT that a cache is for.
    tensorrt: str | None

    @property
    def precision(self) -> str:
        """The narrowest that any layer has. A cache, or a model that is all in FP32, was meant to be INT8."""
        used = {layer.precision for layer in self.layers if self.mode != "cache"}
        return next((each for each in (*QUANTIZED, "fp16") if each in used), "int8")


def simulation(
    model: Model, given: Quantized, mode: str, name: str, feeds: Feeds | None = None
) -> Simulation:
    """The multiply-adds and the speed are worked out only with `feeds`, which give the sizes."""
    tensorrt = None
    if quantized := _qdq_model(model, given):
        (plain, plan), mode = read_qdq(quantized), "qdq"
    else:
        table = as_table(given)  # type: ignore[arg-type]
        plain, plan, mode = planned(model, table, mode)
        quantized = simulated(plain, plan)
        tensorrt = requirements_of(table, model) if mode == "cache" else None
        for finding in check_head(table, plain) if mode == "cache" else ():
            warn(f"{name}: {finding.message} {finding.remedy}")
    costs = None if feeds is None else Costs(plain, feeds)
    reasons = given.float_layers if isinstance(given, QdqModel) else plan.float_layers
    speed = costs.forecast(plan) if costs and plan.quantized_layers else None
    return Simulation(
        quantized,
        "qdq" if mode == "qdq" else "cache",
        layer_rows(plain, plan, reasons, costs) if mode == "qdq" else cache_rows(plain, plan, costs),
        speed,
        tensorrt,
    )


def layer_rows(model: Model, plan: Plan, reasons: Mapping[str, str], costs: Costs | None) -> list[LayerRow]:
    total = sum(costs.macs.values()) if costs else 0
    return [
        LayerRow(
            name,
            precision,
            None if precision in QUANTIZED else reasons.get(name, precision),
            costs.macs.get(name, 0) / (total or 1) if costs else None,
        )
        for name, precision in precisions(model, plan).items()
    ]


def cache_rows(model: Model, plan: Plan, costs: Costs | None) -> list[LayerRow]:
    """A cache is built with FP16 enabled, so that is what its float layers run in."""
    rows = layer_rows(model, plan, plan.float_layers, costs)
    return [row if row.precision in QUANTIZED else replace(row, precision="fp16") for row in rows]


def planned(model: Model, given: Quantized, mode: str) -> tuple[Model, Plan, str]:
    """A float model with the plan that `given` means for it, and whether that is a cache's or a Q/DQ model's."""
    if quantized := _qdq_model(model, given):
        return *read_qdq(quantized), "qdq"
    require_fit(model, table := as_table(given))  # type: ignore[arg-type]
    prepared = prepare(Reference.on_generated_inputs(model, table))
    if mode == "qdq":
        return prepared.model, place(prepared.model, prepared.layers, table), mode
    return prepared.model, place_as_cache(prepared.model, find_layers(prepared.model.ir.graph), table), mode


def _qdq_model(model: Model, given: Quantized) -> Model | None:
    """None for a table. The result has the plugin references of `model`."""
    if isinstance(given, Table):
        return None
    if not (
        isinstance(given, QdqModel | onnx.ModelProto) or str(given).endswith(".onnx") or is_onnx_file(given)
    ):
        return None
    other = runnable(given) if isinstance(given, QdqModel) else load_model(given)
    require_fit(model, other)
    if model.has_qdq:
        warn(f"{model.name} has Q/DQ nodes, so it cannot be the float reference. Give the float model first.")
    return model.with_graph(other.ir)
