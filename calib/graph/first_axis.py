"""Whether an input's first axis counts samples, as in a batch, or the parts of one sample, as in a point cloud."""

import re
from typing import Literal

import onnx_ir as ir

from calib.graph.queries import FLOAT_TYPES, computed_from, dimensions

# "batch": its rows are samples. "mixed": its rows affect each other, or its name says that they are parts.
# "pooled": they do, and no output has a row for each.
FirstAxis = Literal["batch", "mixed", "pooled", "unknown"]

_NAMES_OF_PARTS = re.compile(r"point|voxel|pillar|node|edge|vert|atom|time|frame|seq|len|token|\A[ptlv]\Z")
_POOLING = re.compile(r"Reduce|Pool|TopK|Scatter|Gather|Slice|Einsum")


def first_axis(graph: ir.Graph, value: ir.Value) -> FirstAxis:
    """Judged by the axis's name and by the inferred shapes. With four axes or more, it is a batch."""
    if not (shape := dimensions(value)) or value.shape is None:
        return "unknown"
    axis = value.shape[0]
    name = "" if isinstance(axis, int) else str(axis.value or "")
    if len(shape) > 3 or shape[0] == 1 or "batch" in name.lower():
        return "batch"
    leading = [(dimensions(output) or (1,))[0] for output in graph.outputs if output.shape is not None]
    is_dropped = len(leading) == len(graph.outputs) and shape[0] not in leading
    if shape[0]:
        return "pooled" if is_dropped else "unknown"
    computed = computed_from(graph, [value])
    if any(_joins_rows(each, name) for each in computed if each.dtype in FLOAT_TYPES):
        return "pooled" if is_dropped else "mixed"
    if _NAMES_OF_PARTS.search(name.lower()):
        return "mixed"
    is_kept = all(output.shape and str(output.shape[0]) == name for output in graph.outputs)
    return "batch" if is_kept else "unknown"


def _joins_rows(value: ir.Value, axis: str) -> bool:
    """Whether a tensor's size is the same for any number of rows, or it has a value for each pair of them."""
    if (shape := dimensions(value)) is None:
        return False
    if None in shape:
        return list(map(str, value.shape or ())).count(axis) > 1
    # A file may state a size that holds only for a batch of one, so this takes a node that can pool.
    node = value.producer()
    if node is None or (value.is_graph_output() and not shape):
        return False
    sizes = [dimensions(each) or (None,) for each in node.inputs if each is not None]
    if node.op_type in ("MatMul", "Gemm"):
        return len(sizes) > 1 and None in sizes[0] and None in sizes[1]
    return bool(_POOLING.search(node.op_type)) and any(None in each for each in sizes)
