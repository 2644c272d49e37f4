"""Makes a model float16, but for the tensors that float16 would harm."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError, notify
from calib.graph.model import Model
from calib.graph.passes.float16 import LARGEST, MASK_SIZE, to_float16
from calib.graph.qdq import check_quantizers, refuse_private_qdq
from calib.graph.queries import name_of, nodes_for, producers, writes
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.read_qdq import read_qdq
from calib.quantize.plan.write_qdq import write_qdq
from calib.quantize.prepare import FLOAT16_OPSET, at_opset
from calib.quantize.reference import FLOAT16_TOLERANCE, Reference
from calib.table.scale import range_of
from calib.text import counted, some

# A few samples do not show the largest values. Below the least peak, a tensor's scale would be subnormal.
_MOST_PEAK, _LEAST_PEAK = LARGEST / 2, 2.0**-11
_ATTEMPTS = 6


def float16_model(model: Model) -> Model:
    """The user's model in float16, checked on generated inputs.

    Its Q/DQ nodes are removed and inserted again, since a layer that mixes types runs in float.
    """
    refuse_private_qdq(model, "Drop --fp16, or export it in float16.")
    if fault := next(check_quantizers(model), None):
        raise CalibError(
            f"{model.name}: TensorRT cannot take '{fault.tensor}'. {fault.message} {fault.remedy}"
        )
    stripped, plan = read_qdq(model) if model.has_qdq else (model, Plan({}))
    reference = Reference.on_generated_inputs(stripped, {})
    result, nodes = narrowed(at_opset(reference, FLOAT16_OPSET), reference, {})
    write_qdq(result.ir.graph, plan, nodes)
    return result


def narrowed(
    model: Model, reference: Reference, scales: Mapping[str, float]
) -> tuple[Model, dict[str, ir.Node]]:
    """A copy of `model` in float16, and its nodes under the names that their outputs had.

    The tensors that are too large or too small, on the examples or by `scales`, stay float32.
    """
    unfit = _unfit(model, reference, scales)
    if unfit:
        notify(
            f"Keeping {counted(len(unfit), 'tensor')} in float32, as float16 cannot hold the values: {some(unfit, 3)}."
        )
    keep = {*unfit, *model.shape_tensors.intersection(model.activations)}
    # Fitted weights no longer compute what the user's did, so the model is its own reference.
    reference = Reference(model, reference.examples)
    for _ in range(_ATTEMPTS):
        edited = model.copy_ir()
        nodes = producers(edited.graph)
        to_float16(edited.graph, keep)
        if (mismatch := reference.mismatch(result := model.with_graph(edited), FLOAT16_TOLERANCE)) is None:
            return result, nodes
        # First the node alone stays float32. If that is not enough, the harm is done before it.
        is_kept = name_of(mismatch.node.outputs[0]) in keep
        culprits = nodes_for(model.ir.graph, mismatch.node.outputs) if is_kept else [mismatch.node]
        keep |= {name_of(value) for node in culprits for value in writes(node)}
    raise CalibError(f"{model.name} cannot be made float16, because then {mismatch}. Leave out --fp16.")


def _unfit(model: Model, reference: Reference, scales: Mapping[str, float]) -> list[str]:
    names = [
        name
        for name in model.activations
        if model.values[name].dtype == ir.DataType.FLOAT and name not in model.shape_tensors
    ]
    peaks = {name: peak if (peak := range_of(scales.get(name, 0))) < MASK_SIZE else 0 for name in names}
    for name, array in reference.observe(model, names):
        peaks[name] = max(
            peaks[name], np.abs(array).max(initial=0, where=np.isfinite(array) & (array > -MASK_SIZE))
        )
    return [name for name, peak in peaks.items() if peak and not _LEAST_PEAK <= peak <= _MOST_PEAK]
