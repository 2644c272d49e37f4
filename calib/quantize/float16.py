"""Makes a model float16, but for the tensors that float16 would harm, and checks the result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError, notify, option
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.passes.float16 import LARGEST, MASK_SIZE, to_float16
from calib.graph.qdq import check_quantizers, refuse_private_qdq
from calib.graph.queries import activation_inputs, computed_from, name_of, operand, producers, writes
from calib.graph.saving import record_source
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.read_qdq import read_qdq
from calib.quantize.plan.write_qdq import write_qdq
from calib.quantize.prepare import FLOAT16_OPSET, at_opset
from calib.quantize.reference import FLOAT16_TOLERANCE, Reference
from calib.table.scale import range_of
from calib.text import counted, some

# A few samples do not show the largest values. Below the least peak, a tensor's scale would be subnormal.
_MOST_PEAK, _LEAST_PEAK = LARGEST / 2, 2.0**-11
_ATTEMPTS = 10


@dataclass(frozen=True)
class Float16:
    """A model in float16, with the same inputs and outputs, and why some of it stays in float32."""

    model: Model
    # The reasons, by tensor and by layer.
    kept: Mapping[str, str]
    float32_layers: Mapping[str, str]
    # The model's nodes, under the names that their outputs had.
    nodes: Mapping[str, ir.Node]


def float16_model(model: Model, examples: Sequence[Feeds] = (), scales: Mapping[str, float] = {}) -> Float16:
    """The user's model in float16, checked on `examples`, or else on generated inputs.

    `scales` are a min/max table's, which know the largest values of more samples. Any Q/DQ nodes are removed and
    inserted again, since a layer that mixes types runs in float.
    """
    refuse_private_qdq(model, f"Drop {option('fp16')}, or export it in float16.")
    if fault := next(check_quantizers(model), None):
        raise CalibError(
            f"{model.name}: TensorRT cannot take '{fault.tensor}'. {fault.message} {fault.remedy}"
        )
    stripped, plan = read_qdq(model) if model.has_qdq else (model, Plan({}))
    reference = Reference(stripped, examples) if examples else Reference.on_generated_inputs(stripped, scales)
    result = in_float16(at_opset(reference, FLOAT16_OPSET if plan.specs else 0), reference.examples, scales)
    write_qdq(result.model.ir.graph, plan, result.nodes)
    record_source(result.model.ir, model)
    return result


def in_float16(model: Model, examples: Sequence[Feeds], scales: Mapping[str, float]) -> Float16:
    """A copy of `model`. What is too large or too small for float16 stays float32, and so does what it distorts."""
    reference = Reference(model, examples)
    shapes = _float_shapes(model)
    kept = _unfit(reference, shapes, scales)
    reach = 1
    for _ in range(_ATTEMPTS):
        edited = model.copy_ir()
        nodes = producers(edited.graph)
        to_float16(edited.graph, shapes.union(kept))
        if (mismatch := reference.mismatch(result := model.with_graph(edited), FLOAT16_TOLERANCE)) is None:
            layers = _float32_layers(model, nodes, kept)
            _tell_of(kept, layers)
            return Float16(result, kept, layers, nodes)
        # First the node alone stays float32. If that is not enough, the harm is done before it.
        reach = 4 * reach if mismatch.node.outputs[0].name in kept else 1
        kept = dict.fromkeys(_leading_to(mismatch.node, reach), f"in float16 {mismatch}") | kept
    raise CalibError(
        f"{model.name} cannot be made float16, because then {mismatch}. Keep it in float32, without {option('fp16')}."
    )


def _float_shapes(model: Model) -> set[str]:
    """Sizes and positions, which float16 cannot count. DETR's first queries depend on no input either, but are data."""
    layers = [node for node in model.ir.graph if has_trait(node, Trait.LAYER)]
    inputs = {value for node in layers for value in activation_inputs(node)}
    data = inputs | computed_from(model.ir.graph, (node.outputs[0] for node in layers))
    return {
        name for name in model.activations if name in model.shape_tensors and model.values[name] not in data
    }


def _unfit(reference: Reference, shapes: Collection[str], scales: Mapping[str, float]) -> dict[str, str]:
    model = reference.model
    names = [
        name
        for name in model.activations
        if model.values[name].dtype == ir.DataType.FLOAT and name not in shapes
    ]
    peaks = {name: peak if (peak := range_of(scales.get(name, 0))) < MASK_SIZE else 0 for name in names}
    for name, array in reference.observe(model, names):
        peaks[name] = max(
            peaks[name], np.abs(array).max(initial=0, where=np.isfinite(array) & (array > -MASK_SIZE))
        )
    return {
        name: f"'{name}' reaches {peak:.3g}, which is too {'large' if peak > 1 else 'small'} for float16"
        for name, peak in peaks.items()
        if peak and not _LEAST_PEAK <= peak <= _MOST_PEAK
    }


def _leading_to(node: ir.Node, reach: int) -> list[str]:
    """The outputs of `node`, and of the nodes fewer than `reach` steps before it."""
    found, ring = {node: None}, [node]
    for _ in range(reach - 1):
        sources = (value.producer() for each in ring for value in activation_inputs(each))
        ring = list(dict.fromkeys(each for each in sources if each and each not in found))
        found |= dict.fromkeys(ring)
    return [name_of(value) for each in found for value in writes(each)]


def _float32_layers(model: Model, nodes: Mapping[str, ir.Node], kept: Mapping[str, str]) -> dict[str, str]:
    reasons = {}
    for layer in (node for node in model.ir.graph if has_trait(node, Trait.LAYER)):
        output = name_of(layer.outputs[0])
        if operand(nodes[output], 0).dtype == ir.DataType.FLOAT:
            names = [output, *map(name_of, activation_inputs(layer))]
            reasons[layer.name or output] = next(
                (kept[name] for name in names if name in kept), "float16 cannot hold its weights or its input"
            )
    return reasons


def _tell_of(kept: Mapping[str, str], layers: Mapping[str, str]) -> None:
    if layers:
        first = next(iter(layers))
        notify(
            f"Keeping {counted(len(layers), 'layer')} in float32: {some(list(layers), 3)}. "
            f"For '{first}', {layers[first]}."
        )
    elif kept:
        notify(f"Keeping {counted(len(kept), 'tensor')} in float32, as {next(iter(kept.values()))}.")
