"""Whether a table or a Q/DQ model fits a model: the one check behind every command that takes both."""

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from calib.errors import CalibError, warn
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.outline import is_builder_made
from calib.graph.patterns.head import after_layers
from calib.graph.queries import activation_inputs, dimensions, layer_name, name_of, operand
from calib.graph.saving import other_source
from calib.table.scale import is_usable, range_of
from calib.table.table import Table, origin_of
from calib.text import counted, some

# A model that is stripped of Q/DQ nodes has weights whose name begins so, and its table has a line for them.
STRIPPED_WEIGHTS = "calib.stripped."
# A model whose head was cut off still fits its table. One that lacks more of the table's names is another model.
_MOST_STRAYS = 1 / 4
# The layers that may have no line on either side before the table looks like that of a shallower network.
_MOST_UNCOVERED = 1 / 3
# A Concat's input is lost if its whole range covers fewer quantization steps than this.
_FEWEST_STEPS = 2
_CALIBRATE = "Make a table for this model with `calib run`."


def require_fit(model: Model, given: Table | Model, remedy: str = _CALIBRATE) -> None:
    """Refuse a table or a Q/DQ model that was made for another model, and warn of one that may have been."""
    findings = check_table_fits(given, model) if isinstance(given, Table) else check_model_fits(given, model)
    for finding in findings:
        if finding.severity == "error":
            raise CalibError(
                f"{finding.message} {remedy if finding.remedy == _CALIBRATE else finding.remedy}"
            )
        warn(f"{finding.message} {finding.remedy}")


def check_table_fits(table: Table, model: Model) -> Iterator[Finding]:
    """At most one finding. A cache holds only names and scales, so the names are all that there is to go by."""
    source = origin_of(table).source or "The table"
    strays, builder_made = unknown_names(table, model)
    known = len(table) - len(strays) - len(builder_made)
    layers = [node for node in model.ir.graph if has_trait(node, Trait.LAYER)] or list(model.ir.graph)
    uncovered = [
        layer_name(node)
        for node in layers
        if not any(value.name in table for value in (*activation_inputs(node), *node.outputs))
    ]
    if not table:
        yield Finding("empty", "error", None, f"{source} holds no tensors.", _CALIBRATE)
    elif any(name.startswith(STRIPPED_WEIGHTS) for name in strays):
        message = (
            f"{source} belongs to another model than {model.name}: the float model that was stripped of Q/DQ nodes "
            "and written with it, whose weights and ranges differ."
        )
        yield Finding("other-model", "error", None, message, "Give that model instead.")
    elif not known or len(strays) > max(1, _MOST_STRAYS * (known + len(strays))):
        message = f"{source} belongs to another model: {model.name} has no {some(strays or builder_made, 3)}."
        yield Finding("other-model", "error", None, message, _CALIBRATE)
    elif len(uncovered) > _MOST_UNCOVERED * len(layers):
        # A deeper network of the same family holds all of a shallower one's names, so this cannot be refused.
        covered = sum(name in table for name in model.activations)
        message = (
            f"{source} covers only {covered:,} of the {counted(len(model.activations), 'tensor')} in {model.name}, "
            f"and has no scale on either side of {some(uncovered, 3)}."
        )
        remedy = "Unless those were excluded on purpose, check that the table was made for this model."
        yield Finding("partial-table", "warning", None, message, remedy)


def check_model_fits(quantized: Model, model: Model) -> Iterator[Finding]:
    same_inputs = {spec.name for spec in model.inputs} == {spec.name for spec in quantized.inputs}
    if not (same_inputs and all(_has_output(quantized, model.values[name]) for name in model.outputs)):
        message = f"The inputs or outputs of {quantized.name} differ from those of {model.name}."
        yield Finding("other-model", "error", None, message, "Give a Q/DQ model made from it.")
    elif (source := other_source(quantized, model)) is not None:
        message = (
            f"{quantized.name} was made from another model than {model.name}: "
            f"from {source}, when that had other weights."
        )
        remedy = f"Quantize {model.name} again, or give the model that this one was made from."
        yield Finding("other-weights", "warning", None, message, remedy)


def unknown_names(table: Table, model: Model) -> tuple[list[str], list[str]]:
    """The table's names that the model lacks: those that are unknown, and those that TensorRT made."""
    # If the model itself numbers its names (relu, relu_1), an unknown relu_20 comes from a deeper model.
    free_stems = model.values.keys() - {_stem(name) for name in model.values if _stem(name) != name}
    # From TensorRT 10.10 on, the parser names a tensor of its own after the initializer or node behind it.
    owners = {*model.constants, *map(layer_name, model.ir.graph)}
    strays: list[str] = []
    builder_made: list[str] = []
    for name in table:
        if name not in model.values:
            owner = name.removesuffix("_output")
            is_owned = owner != name and not owners.isdisjoint((owner, _stem(owner)))
            is_made = is_builder_made(name) or is_owned or _stem(name) in free_stems
            (builder_made if is_made else strays).append(name)
    return strays, builder_made


def warn_of_erased_scores(table: Table, model: Model) -> None:
    """For a table that TensorRT will read as a cache. An export leaves a detector's head in float by itself."""
    for finding in check_head(table, model):
        warn(f"{origin_of(table).source or 'The table'}: {finding.message} {finding.remedy}")


def check_head(scales: Mapping[str, float], model: Model) -> Iterator[Finding]:
    """One finding, for the first Concat after the last layers whose scale is too coarse for one of its inputs."""
    for node in after_layers(model.ir.graph):
        name = name_of(node.outputs[0])
        if operator(node) != "Concat" or not is_usable(scales.get(name, 0)):
            continue
        ranges = {name_of(each): found for each in activation_inputs(node) if (found := _range(each, scales))}
        part = min(ranges, key=ranges.__getitem__, default=None)
        if part and ranges[part] < _FEWEST_STEPS * scales[name]:
            message = (
                f"'{name}' concatenates values up to {range_of(scales[name]):.3g} with '{part}' "
                f"(up to {ranges[part]:.3g}), which one INT8 scale would round to zero."
            )
            remedy = (
                "Leave out the scales of this tensor and of its inputs, as `calib run` does for a detector's head "
                "by default."
            )
            yield Finding("erased-scores", "error", name, message, remedy)
            return


def _range(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """The output of a Sigmoid or Softmax has the range 1, even if the table has no scale for it."""
    if is_usable(scale := scales.get(name_of(value), 0)):
        return range_of(scale)
    while (node := value.producer()) and (has_trait(node, Trait.REARRANGES | Trait.SLICES)):
        value = operand(node, 0)
    return 1 if has_trait(node, Trait.SQUASHES) else None


def _stem(name: str) -> str:
    """The ONNX parser adds _N where a name is taken. PyTorch's own _output_N is no such suffix."""
    return re.sub(r"(?<!_output)_[0-9]+\Z", "", name)


def _has_output(model: Model, wanted: ir.Value) -> bool:
    if wanted.name not in model.outputs:
        return False
    ours, theirs = dimensions(wanted), dimensions(model.values[name_of(wanted)])
    if ours is None or theirs is None:
        return True
    return len(ours) == len(theirs) and all(
        None in pair or pair[0] == pair[1] for pair in zip(ours, theirs, strict=True)
    )
