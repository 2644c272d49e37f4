"""Rules that compare a table's lines with a model's tensors."""

from collections.abc import Iterable, Iterator

from calib.findings import NO_ACTION, Finding
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.patterns.fusion import fused_away, fused_chains
from calib.graph.patterns.head import head_of
from calib.graph.patterns.layers import find_layers
from calib.graph.plugins import is_native
from calib.graph.queries import dimensions, name_of, operand, reads, writes
from calib.quantize.fit import check_head, check_table_fits, unknown_names
from calib.quantize.parser_lines import wrapped_layers
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.exclusions import find_exclusions
from calib.table.header import ENTROPY, parse_header
from calib.table.table import Table, origin_of
from calib.text import counted


def check_coverage(table: Table, model: Model, exclude: str | Iterable[str]) -> Iterator[Finding]:
    if model.has_qdq:
        message = (
            f"{model.name} has Q/DQ nodes, which carry their own scales and cannot be combined with a table."
        )
        remedy = "Drop the table and build the Q/DQ model alone, or use the table with the float model."
        yield Finding("qdq-model", "error", None, message, remedy)
        return
    in_float = {*model.shape_tensors, *find_exclusions(model, model, exclude).lines, *head_of(model.ir.graph)}
    needed = [name for name in model.activations if name not in in_float]
    dropped = _dropped_by_parser(table, model)
    missing = [name for name in needed if name not in table and name not in dropped]
    strays, builder_made = unknown_names(table, model)
    misfits = list(check_table_fits(table, model))
    yield from (each for each in misfits if each.rule == "other-model")
    yield from check_head(table, model)
    yield from _check_missing(table, model, missing, is_stale=bool(strays or misfits))
    for name in wrapped_layers(table, model):
        message = (
            f"'{name}' is a 1-D convolution, which TensorRT's parser wraps in two reshapes. The table has no "
            "scales for their tensors, so trtexec and DeepStream probably run the layer in float."
        )
        remedy = (
            "Build with `calib build` or the commands that it prints, or calibrate where that TensorRT is "
            "installed. The forecast of speed assumes so."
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


def _check_missing(table: Table, model: Model, missing: list[str], *, is_stale: bool) -> Iterator[Finding]:
    """Omitting a line is how a table keeps a tensor in float, so it is a fault only where nobody would choose it."""
    if origin_of(table).has_header and parse_header(table.header).algorithm == ENTROPY:
        fused = fused_away(model.ir.graph).intersection(missing)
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
    needed = _needed_lines(table, model) if missing else {}
    for name in missing:
        message = "This activation has no scale, so the layers that read or write it run in float."
        if is_stale:
            remedy = "The table may be cut short, or from an earlier export of the model. Calibrate again."
            yield Finding("missing-tensor", "warning", name, message, remedy)
        elif name in needed:
            remedy = "Give it a range with `calib convert --add-range`, or calibrate again."
            yield Finding("missing-tensor", "warning", name, f"It has no scale, but {needed[name]}.", remedy)
        else:
            remedy = "No action is needed: `calib run` leaves out what INT8 would harm, and what is excluded."
            yield Finding("missing-tensor", "info", name, message, remedy)
    kinds = {"constant": model.constants, "shape or integer tensor": model.shape_tensors}
    counts = {kind: sum(name not in table for name in names) for kind, names in kinds.items()}
    if missing and (others := " and ".join(counted(count, kind) for kind, count in counts.items() if count)):
        message = f"The table also has no scale for {others}, which need none."
        yield Finding("needs-no-line", "info", None, message, NO_ACTION)


def _needed_lines(table: Table, model: Model) -> dict[str, str]:
    """The tensors whose lines TensorRT asks for whatever stays in float, each with the reason."""
    graph = model.ir.graph
    chains, plan = fused_chains(graph), place_as_cache(model, find_layers(graph), table)
    reasons = {
        name: f"'{layer.name}' needs one here to run in INT8"
        for layer in plan.quantized_layers
        for name in chains[layer.output][:-1]
    }
    plugins = (node for node in graph if not is_native(node))
    tensors = (name_of(value) for node in plugins for value in (*reads(node), *writes(node)))
    reasons |= dict.fromkeys(tensors, "a build can fail without one for a plugin's tensor")
    inputs = (spec.name for spec in model.inputs)
    return reasons | dict.fromkeys(inputs, "a build can fail without one for an input")
