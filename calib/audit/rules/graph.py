"""Rules that compare a table's tensor names with a model's."""

from collections.abc import Collection, Iterator

from calib.findings import NO_ACTION, Finding
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.patterns.head import head_of
from calib.graph.queries import dimensions, name_of, operand
from calib.graph.queries import layer_name as layer_name
from calib.quantize.fit import check_head, unknown_names
from calib.quantize.parser_lines import wrapped_layers as wrapped_layers
from calib.table.header import ENTROPY, parse_header
from calib.table.table import Table, origin_of
from calib.text import counted

# What TensorRT folds into the layer before, so that the tensor between them is never seen.
_FUSED_INTO_PRODUCER = {"BatchNormalization", "Relu", "Clip", "LeakyRelu", "Add", "Mul", "Sigmoid"}
_FUSING = {"Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "Add"}


def check_graph(table: Table, model: Model, excluded: Collection[str]) -> Iterator[Finding]:
    if model.has_qdq:
        message = (
            f"{model.name} has Q/DQ nodes, which carry their own scales and cannot be combined with a table."
        )
        remedy = "Drop the table and build the Q/DQ model alone, or use the table with the float model."
        yield Finding("qdq-model", "error", None, message, remedy)
        return
    in_float = {*model.shape_tensors, *excluded, *head_of(model.ir.graph)}
    needed = [name for name in model.activations if name not in in_float]
    dropped = _dropped_by_parser(table, model)
    missing = [name for name in needed if name not in table and name not in dropped]
    strays, builder_made = unknown_names(table, model)
    if 2 * len(missing) > len(needed) and len(strays) > len(needed) - len(missing):
        share = f"{len(needed) - len(missing):,} of the {counted(len(needed), 'activation')} of {model.name}"
        message = f"The table has scales for only {share}, so it probably belongs to another model."
        remedy = "Calibrate this model. An export with other tensor names needs its own table."
        yield Finding("other-model", "error", None, message, remedy)
    yield from check_head(table, model)
    yield from _check_missing(table, model, missing)
    for name in wrapped_layers(table, model):
        message = (
            f"'{name}' is a 1-D convolution, which TensorRT's parser wraps in two reshapes. The table has no "
            "scales for their tensors, so the layer probably runs in float."
        )
        remedy = (
            "Build with `calib build`, or calibrate where that TensorRT is installed. Both add the scales."
        )
        yield Finding("parser-tensors", "warning", name, message, remedy)
    remedy = "TensorRT ignores this scale. If the model was exported again, calibrate again."
    for name in strays:
        yield Finding("stray-tensor", "warning", name, "The model has no tensor of this name.", remedy)
    for name in builder_made:
        message = "TensorRT created this tensor itself, so it is not in the ONNX graph."
        yield Finding("builder-made", "info", name, message, NO_ACTION)


def _dropped_by_parser(table: Table, model: Model) -> set[str]:
    """The parser drops a Reshape that changes nothing, so one scale serves the tensors on both sides of it."""
    aliases: dict[str, set[str]] = {}
    for node in model.ir.graph:
        if operator(node) in ("Reshape", "Flatten"):
            source, result = operand(node, 0), node.outputs[0]
            shape = dimensions(source)
            if shape is not None and shape == dimensions(result) and shape.count(None) < 2:
                aliases[name_of(result)] = aliases.setdefault(name_of(source), {name_of(source)})
                aliases[name_of(result)].add(name_of(result))
    return {name for name, group in aliases.items() if any(alias in table for alias in group)}


def _check_missing(table: Table, model: Model, missing: list[str]) -> Iterator[Finding]:
    if origin_of(table).has_header and parse_header(table.header).algorithm == ENTROPY:
        fused = {name for name in missing if _is_fused_away(name, model)}
        missing = [name for name in missing if name not in fused]
        if fused:
            message = (
                f"This calibrator ({ENTROPY}) ran after fusion, so the table lacks the outputs of Conv and "
                f"other layers that were fused with the next ({counted(len(fused), 'tensor')})."
            )
            remedy = (
                "The table only fits builds with the same fusions. For DLA or another GPU, calibrate again."
            )
            yield Finding("after-fusion", "warning", None, message, remedy)
    message = "This activation has no scale, so the layers that read or write it cannot run in INT8."
    remedy = "Unless it was excluded on purpose, calibrate again or use `calib convert --add-range`."
    yield from (Finding("missing-tensor", "warning", name, message, remedy) for name in missing)
    kinds = {"constant": model.constants, "shape or integer tensor": model.shape_tensors}
    counts = {kind: sum(name not in table for name in names) for kind, names in kinds.items()}
    if missing and (others := " and ".join(counted(count, kind) for kind, count in counts.items() if count)):
        message = f"The table also has no scale for {others}, which need none."
        yield Finding("needs-no-line", "info", None, message, NO_ACTION)


def _is_fused_away(name: str, model: Model) -> bool:
    value = model.values[name]
    producer = value.producer()
    if producer is None or producer.op_type not in _FUSING or value.is_graph_output():
        return False
    return producer.op_type == "Conv" or all(
        node.op_type in _FUSED_INTO_PRODUCER for node in value.consumers()
    )
