"""Brings a float model into the form that every plan is made for."""

from dataclasses import dataclass
from functools import cached_property

from calib.errors import CalibError, notify
from calib.graph.model import Model
from calib.graph.passes.folds import fold_batch_norm, fold_pad
from calib.graph.passes.opset import raised
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.layers import Layer, find_layers
from calib.graph.queries import name_of
from calib.graph.shapes import infer_shapes
from calib.quantize.plan.placement import with_attention_obstacles, with_kernel_obstacles
from calib.quantize.plan.spec import INT8, NumberFormat
from calib.quantize.reference import Reference

# The first opset whose Q/DQ nodes take float16.
FLOAT16_OPSET = 19
_FOLDS = {"BatchNormalization": fold_batch_norm, "padding": fold_pad}


@dataclass(frozen=True)
class Prepared:
    """`model` computes what the user's does, which `reference` holds, under the same tensor names."""

    model: Model
    reference: Reference
    format: NumberFormat

    @cached_property
    def layers(self) -> list[Layer]:
        """With what keeps each out of a Q/DQ model. Finding that runs a transformer, and a cache has no use for it."""
        layers = with_kernel_obstacles(self.model, find_layers(self.model.ir.graph), self.format)
        shapes = _attention_shapes(self.model, self.reference)
        return with_attention_obstacles(self.model, layers, self.format, shapes)


def prepare(
    reference: Reference, format: NumberFormat = INT8, *, fp16: bool = False, needs_layers: bool = True
) -> Prepared:
    """The model at an opset that has Q/DQ nodes, and with what TensorRT would fold into its layers folded.

    Only a Q/DQ model `needs_layers`. A table also serves a model whose products are all Einsum or LSTM nodes.
    """
    original = reference.model
    if original.has_qdq:
        raise CalibError(
            f"{original.name} already has Q/DQ nodes, which carry their own scales and do not combine with a table. "
            "Give the float model, or use this one as it is."
        )
    fp16 = fp16 or original.has_float16
    model = at_opset(reference, max(format.opset, FLOAT16_OPSET if fp16 else 0))
    for what, fold in _FOLDS.items():
        fold((edited := model.copy_ir()).graph)
        if len(edited.graph) < len(model.ir.graph):
            if mismatch := reference.mismatch(folded := model.with_graph(edited)):
                notify(f"In {original.name}, {what} is not folded into the layers, because then {mismatch}.")
            else:
                model = folded
    infer_shapes(model.ir)
    model = model.with_graph(model.ir)
    if needs_layers:
        _require_layers(model, find_layers(model.ir.graph))
    return Prepared(model, reference, format)


def at_opset(reference: Reference, opset: int) -> Model:
    """A copy of the user's model, at `opset` or later."""
    original = reference.model
    model = original.with_graph(raised(original.copy_ir(), opset, original.name))
    if model.ir.opset_imports != original.ir.opset_imports and (mismatch := reference.mismatch(model)):
        raise CalibError(
            f"The opset of {original.name} cannot be raised to {opset}, which Q/DQ nodes need, because then "
            f"{mismatch}. Export the model again at opset {opset} or later."
        )
    return model


def _attention_shapes(model: Model, reference: Reference) -> dict[str, tuple[int, ...]]:
    """The largest that the examples give. Shape inference seldom gets through an exporter's reshapes."""
    operands = [name_of(value) for block in find_attention(model.ir.graph) for value in block.operands]
    shapes: dict[str, tuple[int, ...]] = {}
    for name, array in reference.observe(model, operands):
        shapes[name] = max(array.shape, shapes.get(name, ()))
    return shapes


def _require_layers(model: Model, layers: list[Layer]) -> None:
    if not layers:
        raise CalibError(
            f"{model.name} has no Conv, ConvTranspose, Gemm or MatMul to quantize. Check that it is the right model."
        )
    if not any(layer.inputs for layer in layers):
        raise CalibError(
            f"{model.name} has no layer that can be quantized. For '{layers[0].name}', {layers[0].obstacle}. "
            "Export the model again with plain Conv, Gemm or MatMul nodes in its main graph."
        )
