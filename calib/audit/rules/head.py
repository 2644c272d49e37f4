"""Finds a table that rounds a detector's scores to zero."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.head import after_layers
from calib.graph.queries import activation_inputs, name_of, operand
from calib.table.scale import is_usable, range_of

# A Concat's input is lost if its whole range covers fewer quantization steps than this.
_FEWEST_STEPS = 2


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
                "Make the table with `calib run`, which leaves a detector's head in float unless you pass "
                "--quantize-head or --match-tensorrt. If you did that already, leave this tensor out with --exclude."
            )
            yield Finding("erased-scores", "error", name, message, remedy)
            return


def _range(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """The output of a Sigmoid or Softmax has the range 1, even if the table has no scale for it."""
    if is_usable(scale := scales.get(name_of(value), 0)):
        return range_of(scale)
    while (node := value.producer()) and (
        has_trait(node, Trait.REARRANGES) or operator(node) in ("Slice", "Split")
    ):
        value = operand(node, 0)
    return 1 if operator(node) in ("Sigmoid", "Softmax") else None
