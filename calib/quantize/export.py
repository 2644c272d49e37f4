"""`export`: a float model and a table become a Q/DQ model."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from calib.errors import notify, warn
from calib.files import PathLike
from calib.graph.load import ModelLike, load_model
from calib.graph.patterns.layers import is_transformer
from calib.outputs import QUANTIZED_MODEL, check_outputs
from calib.quantize.fit import check_head, require_fit
from calib.quantize.plan.exclusions import EXCLUDED, find_exclusions
from calib.quantize.plan.placement import place
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8, number_format
from calib.quantize.prepare import prepare
from calib.quantize.qdq_model import QdqModel, assemble
from calib.quantize.reference import Reference
from calib.table.table import Table, as_table, origin_of
from calib.table.targets import requirements
from calib.text import counted, some

# A table's ranges clip, which in a floating-point format buys no precision. FP8 spans 15 octaves, and can spare four.
_HEADROOM = 16


def export(
    model: ModelLike,
    table: Table | PathLike,
    path: PathLike | None = None,
    *,
    exclude: str | Iterable[str] = (),
    fp16: bool = False,
    precision: str = "int8",
) -> QdqModel:
    """The Q/DQ model that carries the ranges of a table.

    Args:
        model: The float ONNX model.
        table: Its calibration table, or the path of one in any format.
        path: Where to write the model, if anywhere.
        exclude: Layers to keep in float, by name, wildcard or operator.
        fp16: Whether to make float16 whatever is not quantized and fits in it.
        precision: `int8` or `fp8`.

    Returns:
        A `QdqModel`, whose `to_frame()` lists the layers that are quantized and those that stay in float.

    Example:
        calib.export("model.onnx", "model.cache", "model.int8.onnx", fp16=True)
    """
    original, table, format = load_model(model), as_table(table), number_format(precision)
    check_outputs(
        [(path, QUANTIZED_MODEL)], inputs=[original.path, *original.weight_files, origin_of(table).source]
    )
    require_fit(original, table)
    reference = Reference.on_generated_inputs(original, table)
    prepared = prepare(reference, format, fp16=fp16)
    scales = table if format.is_uniform else {name: scale * _HEADROOM for name, scale in table.items()}
    plan = place(
        prepared.model, prepared.layers, scales, find_exclusions(original, prepared.model, exclude), format
    )
    result = assemble(prepared.model, plan, format, reference, table, fp16=fp16)
    if source := origin_of(table).source:
        result = replace(result, _sources=(*result._sources, Path(source)))
    if path is not None:
        result.write(path)

    _tell_of_float_layers(original.name, plan)
    for finding in check_head(table, prepared.model):
        notify(f"The head stays in float: {finding.message}")
    if not reference.examples:
        warn(
            f"{original.name} runs on no input that calib could generate, so it is unchecked whether the written "
            "model computes the same results. Check it with calib eval."
        )
    if is_transformer(plan.layers):
        notify(
            f"{original.name} is a transformer, and a table's ranges alone are seldom accurate for one. "
            "For an accurate model, use `calib tune`."
        )
    if needs := requirements(fp8=format is FP8, fp16=fp16):
        notify(needs, expected=True)
    return result


def _tell_of_float_layers(source: str, plan: Plan) -> None:
    """Attention in float is no fault, since TensorRT fuses it in FP16."""
    floats = [layer for layer in plan.layers if plan.float_layers.get(layer.name, EXCLUDED) != EXCLUDED]
    if unfused := [layer for layer in floats if layer.block and layer.obstacle]:
        blocks = counted(len({layer.block for layer in unfused}), "attention block")
        notify(f"Leaving {blocks} in float. For '{unfused[0].name}', {unfused[0].obstacle}.")
    if names := [layer.name for layer in floats if layer not in unfused]:
        first = f"For '{names[0]}', {plan.float_layers[names[0]]}."
        warn(f"{source}: calib left {counted(len(names), 'layer')} in float: {some(names, 3)}. {first}")
