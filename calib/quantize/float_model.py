"""A Q/DQ model becomes a float model and a cache, the only form of INT8 that DLA takes up to TensorRT 10.7."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from calib.errors import CalibError, notify, option
from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.patterns.layers import reshaped_from, selected_from
from calib.graph.qdq import check_quantizers, refuse_private_qdq, stored_types
from calib.graph.queries import constant, name_of
from calib.graph.saving import record_source, weights_digest
from calib.quantize.fit import STRIPPED_WEIGHTS
from calib.quantize.plan.plan import Plan, node_of, value_at
from calib.quantize.plan.read_qdq import read_qdq
from calib.table.scale import scale_of
from calib.table.table import Table
from calib.table.targets import Feature
from calib.text import counted, some


@dataclass(frozen=True)
class Stripped:
    """A model without its Q/DQ nodes, their scales, and the inputs of the layers that they left in float."""

    model: Model
    scales: Mapping[str, float]
    float_inputs: frozenset[str]
    mark: Mapping[str, float]

    def table(self, calibrated: Table) -> Table:
        """A table of `model`, in which the Q/DQ scales replace the calibrated ones."""
        names = [name for name in calibrated if name not in self.float_inputs]
        kept = sum(name in self.scales for name in names)
        notify(f"{counted(kept, 'scale')} of {len(names):,} come from the Q/DQ nodes.", expected=True)
        scales = {name: self.scales.get(name, calibrated[name]) for name in names}
        return Table({**scales, **self.mark}, calibrated.header)


def strip_qdq(quantized: Model) -> Stripped:
    refuse_private_qdq(quantized, "Quantize the float model with `calib tune`.")
    if not quantized.has_qdq:
        raise CalibError(
            f"{quantized.name} has no Q/DQ nodes, so it is a float model already. Drop {option('float_model')}."
        )
    if ir.DataType.FLOAT8E4M3FN in stored_types(quantized):
        raise CalibError(f"{quantized.name} is in FP8, and a cache is for INT8. {Feature.FP8.remedy}")
    # A bias in int32 simply becomes a float one, but a cache has no way to hold the rest.
    faults = (
        each
        for each in check_quantizers(quantized)
        if each.rule != "wide-type" or each.tensor not in quantized.constants
    )
    if fault := next(faults, None):
        raise CalibError(
            f"{quantized.name}: a cache cannot hold '{fault.tensor}'. {fault.message} {fault.remedy}"
        )
    model, plan = read_qdq(quantized)
    if model.has_qdq or any(spec.axis is not None for spec in plan.activations.values()):
        raise CalibError(
            f"{quantized.name} has Q/DQ nodes that a cache cannot hold: it has one INT8 scale for each activation. "
            "Quantize the float model with `calib tune`."
        )
    # As with `exclude`, a layer stays in float when its input has no line.
    floats = [each for each in plan.layers if each.name in plan.float_layers and not each.obstacle]
    if floats:
        notify(
            f"The inputs of {some([each.name for each in floats], 3)} get no scale, so that these layers stay in float."
        )
    inputs = (
        value for layer in floats for edge in layer.inputs for value in reshaped_from(value_at(model, edge))
    )
    float_inputs, scales = frozenset(map(name_of, inputs)), _scales(model, plan)
    model = _with_rounded_weights(model, plan)
    record_source(model.ir, quantized)
    mark = _mark(model, plan)
    return Stripped(model.with_graph(model.ir), scales, float_inputs, mark)


def _mark(model: Model, plan: Plan) -> dict[str, float]:
    """Names one layer's weights after all of them, and gives their line, which ties the table to this model.

    The original model has the same tensor names but may have other ranges, and a cache has no room for a comment.
    """
    edges = [layer.weights for layer in plan.quantized_layers if layer.weights]
    if not edges:
        return {}
    weights = value_at(model, edges[0])
    weights.name = f"{STRIPPED_WEIGHTS}{weights_digest(model)[:12]}"
    return {weights.name: scale_of(float(abs(constant(weights)).max()) or 1)}


def _scales(model: Model, plan: Plan) -> dict[str, float]:
    """A scale also goes to the tensors whose values reach its own unchanged, so that none is rounded twice."""
    own: dict[str, float] = {}
    inherited: dict[str, float] = {}
    for edge, spec in plan.activations.items():
        for value in selected_from(value_at(model, edge)):
            scales = own if value is value_at(model, edge) else inherited
            scales[name_of(value)] = max(float(spec.scales.max()), scales.get(name_of(value), 0))
    return inherited | own


def _with_rounded_weights(model: Model, plan: Plan) -> Model:
    """TensorRT takes each channel's scale from its largest weight, so weights on that grid stay as they are."""
    editor = Editor(model.ir.graph)
    for layer in plan.quantized_layers:
        if edge := layer.weights:
            weights = constant(value_at(model, edge))
            rounded = plan.specs[edge].fake_quantize(weights.astype("f")).astype(weights.dtype)
            editor.set_constant(node_of(model, edge.reader), edge.index, rounded)
    return model.with_graph(model.ir)
