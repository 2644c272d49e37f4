"""Folds what depends on no input into initializers, so that weights and pads can simply be read."""

import numpy as np
import onnx_ir as ir

from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.ort_runner import OrtRunner
from calib.graph.plugins import is_native
from calib.graph.queries import bodies, name_of, reads, writes

# Quantized weights must stay quantized.
_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear", "Sequence", "Optional")
_FIRST_TYPE_BEYOND_NUMPY = ir.DataType.BFLOAT16


def fold_constants(model: Model) -> None:
    """Edits `model.ir` in place. Each constant keeps its name."""
    graph = model.ir.graph
    constant = set(graph.initializers.values())
    folded: dict[ir.Node, None] = {}
    for node in graph:
        if constant.issuperset(reads(node)) and _is_foldable(node, model):
            folded[node] = None
            constant.update(writes(node))

    # The tensor of a dense Constant node needs no session to be read. Any other is None here.
    tensors = {
        value: None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(value)
        for node in folded
        for value in writes(node)
        if any(user not in folded for user in value.consumers())
    }
    computed = [name_of(value) for value, tensor in tensors.items() if tensor is None]
    arrays = OrtRunner(model, computed, optimise=False)({})
    for value, stated in tensors.items():
        tensor = stated if stated is not None else ir.tensor(np.asarray(arrays[name_of(value)]))
        tensor.name = value.name
        weight = ir.val(value.name, const_value=tensor)
        value.replace_all_uses_with(weight)
        graph.register_initializer(weight)

    sources = {value for node in folded for value in reads(node) if value.is_initializer()}
    graph.remove(list(folded), safe=True)
    for value in sources:
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name_of(value)]
            value.const_value = None  # The value itself is in a cycle, and waits for the garbage collector.


def _is_foldable(node: ir.Node, model: Model) -> bool:
    return (
        is_native(node)
        and node.op_type not in model.references
        and not any(word in node.op_type for word in _NEVER_FOLDED)
        and not bodies(node)
        and not has_trait(node, Trait.RANDOM)
        and not (node.op_type == "Cast" and node.attributes.get_int("to", 0) >= _FIRST_TYPE_BEYOND_NUMPY)
        and not any(value.is_graph_output() for value in node.outputs)
    )
