"""`QdqModel`: a float model and its plan, written as one graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from calib.errors import CalibError, notify, option
from calib.files import PathLike
from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.passes.nan_guard import move_guard
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.layers import Edge, find_layers
from calib.graph.queries import producers
from calib.graph.saving import record_source, save, to_proto
from calib.graph.shapes import infer_shapes
from calib.quantize.float16 import Float16, in_float16
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8, INT8, SCALE_FLOOR, NumberFormat
from calib.quantize.plan.write_qdq import write_qdq
from calib.quantize.reference import Reference
from calib.text import counted, notebook_html, some

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class QdqModel:
    """A Q/DQ model: its quantized layers, and the others with the reason why each stays in float."""

    _model: Model = field(repr=False)
    _plan: Plan = field(repr=False)
    _precision: str
    _sources: tuple[Path, ...] = field(repr=False)
    # Where the rest was made float16: the layers that stay in float32, with the reasons.
    _float32_layers: Mapping[str, str] | None = field(default=None, repr=False)

    @classmethod
    def of_float16(cls, narrowed: Float16, source: Model) -> "QdqModel":
        """A model with no Q/DQ nodes. Its `float_layers` are those that stay in float32."""
        plan = Plan({}, tuple(find_layers(source.ir.graph)), narrowed.float32_layers)
        return cls(narrowed.model, plan, "fp16", _files_of(source), narrowed.float32_layers)

    @property
    def int8_layers(self) -> tuple[str, ...]:
        return self._quantized if self._precision == INT8.name else ()

    @property
    def fp8_layers(self) -> tuple[str, ...]:
        return self._quantized if self._precision == FP8.name else ()

    @property
    def float_layers(self) -> Mapping[str, str]:
        return dict(self._plan.float_layers)

    def write(self, path: PathLike) -> None:
        """Replace `path` atomically. Weights of over 2 GB go to `path` + ".data"."""
        save(self._model.ir, path, keep=self._sources)

    def to_proto(self) -> onnx.ModelProto:
        """Returns a copy of the model, as `onnx` holds one."""
        return to_proto(self._model.ir)

    def to_frame(self) -> "pd.DataFrame":
        """Returns one row per layer, with the columns layer, precision and reason."""
        import pandas as pd

        rows = [(name, "float", reason) for name, reason in self.float_layers.items()]
        rows += [(name, self._precision, "") for name in self._quantized]
        return pd.DataFrame(rows, columns=["layer", "precision", "reason"])

    def __repr__(self) -> str:
        return f"<QdqModel with {self._summary()}>"

    def _repr_html_(self) -> str:
        return notebook_html(f"Q/DQ model with {self._summary()}", self.to_frame())

    @property
    def _quantized(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._plan.quantized_layers)

    def _summary(self) -> str:
        layers = counted(len(self._quantized), "layer")
        return f"{layers} in {self._precision.upper()} and {len(self.float_layers):,} in float"


def assemble(
    model: Model,
    plan: Plan,
    format: NumberFormat,
    reference: Reference,
    scales: Mapping[str, float],
    *,
    fp16: bool,
) -> QdqModel:
    """`scales` say how large the tensors get, which `fp16` needs to know."""
    _check_weights(plan)
    model, written = _with_guards_moved(model, plan, reference)
    if fp16:
        narrowed = in_float16(model, reference.examples, scales)
        model, nodes, float32 = narrowed.model, narrowed.nodes, narrowed.float32_layers
    else:
        model = model.with_graph(model.copy_ir())
        nodes, float32 = producers(model.ir.graph), None
    write_qdq(model.ir.graph, written, nodes)
    record_source(model.ir, reference.model)
    return QdqModel(model.with_graph(model.ir), plan, format.name, _files_of(reference.model), float32)


def _files_of(model: Model) -> tuple[Path, ...]:
    return (*model.weight_files, *filter(None, [model.path]))


def runnable(quantized: QdqModel) -> Model:
    return quantized._model


def float32_layers(quantized: QdqModel) -> Mapping[str, str] | None:
    """None unless the model was made float16."""
    return quantized._float32_layers


def _with_guards_moved(model: Model, plan: Plan, reference: Reference) -> tuple[Model, Plan]:
    """A guard that now follows its block gets a Q/DQ pair before it too, for the block to end in."""
    edited, mixes = model.copy_ir(), {layer.output: layer for layer in plan.quantized_layers if layer.block}
    blocks = [
        each for each in find_attention(edited.graph) if each.guard and each.mix.outputs[0].name in mixes
    ]
    if not blocks:
        return model, plan
    editor = Editor(edited.graph)
    for block in blocks:
        layer = mixes[block.mix.outputs[0].name or ""]
        if (guard := move_guard(editor, block)) is not None:
            # Where the block wrote an output of the model, its result has been renamed.
            specs = {Edge.into(block.mix, edge.index): plan.specs[edge] for edge in layer.inputs}
            others = plan.only(plan.specs.keys() - set(layer.inputs))
            plan = others.with_specs(specs | {Edge.into(guard, 1): plan.specs[layer.companions[0]]})
    infer_shapes(edited)
    if mismatch := Reference(model, reference.examples).mismatch(moved := model.with_graph(edited)):
        raise CalibError(
            f"The attention of {model.name} cannot be quantized, because without its NaN guard {mismatch}. "
            f"Keep its MatMul nodes in float with {option('exclude')}."
        )
    return moved, plan


def _check_weights(plan: Plan) -> None:
    scales = {
        layer.name: plan.specs[layer.weights].scales for layer in plan.quantized_layers if layer.weights
    }
    for name, each in scales.items():
        if not np.isfinite(each).all():
            raise CalibError(f"The weights of '{name}' hold NaN or infinity. Export the model again.")
    if floored := {
        name: count for name, each in scales.items() if (count := int((each <= SCALE_FLOOR).sum()))
    }:
        notify(
            f"The weight scale of {counted(sum(floored.values()), 'filter')} with all weights at or near zero "
            f"was raised to {SCALE_FLOOR:.2g}, in {some(list(floored), 3)}.",
            expected=True,
        )
