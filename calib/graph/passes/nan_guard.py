"""Takes PyTorch's NaN guard out of an attention block, since no 8-bit kernel fuses through it.

The guard gives zeros for a row whose every key is masked with minus infinity. Where a mask can do that, the same
rows are zeroed after the block instead.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.operators import operator
from calib.graph.patterns.attention import Attention
from calib.graph.queries import computed_from, constant, is_constant, name_of, operand


def can_move_guard(block: Attention) -> bool:
    return (
        block.guard is None
        or operand(block.softmax, 0) is block.scores.outputs[0]
        or _mask(block) is not None
    )


def move_guard(editor: Editor, block: Attention) -> ir.Node | None:
    """Returns the Where that now follows the block, if it needs one. Its input 1 is the block's result."""
    if (guard := block.guard) is None:
        return None
    test, mask = operand(guard, 0).producer(), _mask(block)
    guard.outputs[0].replace_all_uses_with(operand(guard, 2))
    editor.remove(guard)
    if test is not None and not test.outputs[0].uses():
        editor.remove(test)
    if mask is None or _is_finite(mask):
        return None

    result, name = block.mix.outputs[0], name_of(block.mix.outputs[0])
    dtype = (result.dtype or ir.DataType.FLOAT).numpy()
    if editor.graph.opset_imports[""] < 18:
        highest = editor.add_node("ReduceMax", [mask], f"{name}_mask_max", before=block.softmax, axes=[-1])
    else:
        axes = editor.add_constant(f"{name}_last_axis", np.array([-1], np.int64))
        highest = editor.add_node("ReduceMax", [mask, axes], f"{name}_mask_max", before=block.softmax)
    hidden = editor.add_constant(f"{name}_hidden", np.array(-np.inf, dtype))
    has_keys = editor.add_node("Greater", [highest, hidden], f"{name}_has_keys", before=block.softmax)
    uses, zero = list(result.uses()), editor.add_constant(f"{name}_zero", np.zeros((), dtype))
    guarded = editor.add_node_after(result, "Where", [has_keys, result, zero], f"{name}_guarded")
    for reader, index in uses:
        reader.replace_input_with(index, guarded)
    if result.is_graph_output():
        editor.replace_output(result, guarded)
    return guarded.producer()


def _mask(block: Attention) -> ir.Value | None:
    """What the last Add before the Softmax puts on the scores."""
    add = operand(block.softmax, 0).producer()
    if add is None or add.graph is None or operator(add) != "Add":
        return None
    from_scores = computed_from(add.graph, block.scores.outputs)
    return next((value for value in add.inputs if value not in from_scores), None)


def _is_finite(mask: ir.Value) -> bool:
    """Whether it only picks among finite constants."""
    if is_constant(mask):
        return bool(np.isfinite(constant(mask)).all())
    node = mask.producer()
    return (
        node is not None
        and operator(node) == "Where"
        and _is_finite(operand(node, 1))
        and _is_finite(operand(node, 2))
    )
