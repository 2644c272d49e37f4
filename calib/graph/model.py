"""A loaded model, and what follows from its graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from calib.graph.inputs import FirstAxis, InputSpec, fixed_batch
from calib.graph.operators import Trait, is_a
from calib.graph.plugins import Reference, is_native, plugin_option
from calib.graph.queries import (
    FLOAT_TYPES,
    bodies,
    computed_from,
    dimensions,
    downstream,
    label,
    may_be_float,
    name_of,
    writes,
)

_NAMES_OF_PARTS = re.compile(r"point|voxel|pillar|node|edge|vert|atom|time|frame|seq|len|token|\A[ptlv]\Z")
_POOLING = re.compile(r"Reduce|Pool|TopK|Scatter|Gather|Slice|Einsum")


@dataclass(frozen=True, eq=False)
class Model:
    """A sorted graph under the user's own tensor names. Edit a `copy_ir()`, never `ir` itself."""

    ir: onnx_ir.Model = field(repr=False)
    name: str
    sha256: str
    path: Path | None = None
    references: Mapping[str, Reference] = field(default_factory=dict)
    weight_files: tuple[Path, ...] = ()

    def copy_ir(self) -> onnx_ir.Model:
        """A graph that may be edited. It shares the weights, which are never changed in place."""
        return self.ir.clone()

    def with_graph(self, edited: onnx_ir.Model) -> "Model":
        edited.graph.sort()
        return replace(self, ir=edited, path=None)

    @cached_property
    def inputs(self) -> tuple[InputSpec, ...]:
        return tuple(
            InputSpec(
                name_of(value),
                value.dtype.numpy() if value.dtype else np.dtype("f"),
                dimensions(value),
                _first_axis(self.ir.graph, value),
                dict(self.ir.metadata_props),
            )
            for value in self.ir.graph.inputs
        )

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name_of(value) for value in self.ir.graph.outputs)

    @cached_property
    def batch(self) -> int | None:
        """The batch size that the model insists on, if any."""
        return fixed_batch(self.inputs)

    @cached_property
    def values(self) -> dict[str, Value]:
        """Every value of the main graph, in graph order."""
        graph = self.ir.graph
        computed = (value for node in graph for value in writes(node))
        return {name_of(value): value for value in (*graph.inputs, *graph.initializers.values(), *computed)}

    @cached_property
    def weight_bytes(self) -> int:
        return sum(
            value.const_value.nbytes for value in self.values.values() if value.const_value is not None
        )

    @cached_property
    def constants(self) -> frozenset[str]:
        return frozenset(self.ir.graph.initializers)

    @cached_property
    def activations(self) -> tuple[str, ...]:
        """The tensors that get a line, in graph order. One of unknown type is taken for float."""
        return tuple(
            name for name, value in self.values.items() if name not in self.constants and may_be_float(value)
        )

    @cached_property
    def operators(self) -> dict[str, str]:
        """The operator behind each activation, or "Input"."""
        producers = {name: self.values[name].producer() for name in self.activations}
        return {name: node.op_type if node else "Input" for name, node in producers.items()}

    @cached_property
    def shape_tensors(self) -> frozenset[str]:
        """Tensors that need no line: integers, and whatever follows from shapes alone."""
        graph = self.ir.graph
        from_data = computed_from(graph, graph.inputs)
        return frozenset(
            name
            for name, value in self.values.items()
            if name not in self.constants and not (value in from_data and may_be_float(value))
        )

    @cached_property
    def has_qdq(self) -> bool:
        return any(is_a(node.op_type, Trait.QDQ) for node in self.ir.graph.all_nodes())

    @cached_property
    def has_float16(self) -> bool:
        return any(value.dtype == onnx_ir.DataType.FLOAT16 for value in self.values.values())

    @cached_property
    def unrunnable(self) -> tuple[Node, ...]:
        """The plugin nodes that have no reference, and the If and Loop nodes that hold a plugin node."""
        return tuple(
            node
            for node in self.ir.graph
            if not (is_native(node) or node.op_type in self.references)
            or not all(is_native(inner) for body in bodies(node) for inner in body.all_nodes())
        )

    @cached_property
    def blocked(self) -> frozenset[str]:
        """The tensors that depend on an unrunnable node."""
        sources = [value for node in self.unrunnable for value in writes(node)]
        return frozenset(map(name_of, downstream(self.ir.graph, sources))) if sources else frozenset()

    @cached_property
    def left_out(self) -> dict[str, tuple[str, ...]]:
        """The float tensors that cannot be watched, under the reason why."""
        reasons: dict[str, tuple[str, ...]] = {}
        if self.unrunnable:
            nodes = ", ".join(map(label, self.unrunnable))
            reason = (
                f"behind {nodes}, which ONNX Runtime cannot run (give a reference with {plugin_option()})"
            )
            reasons[reason] = tuple(name for name in self.activations if name in self.blocked)
        computed = (value for name, value in self.values.items() if name not in self.constants)
        if names := tuple(name_of(value) for value in computed if value.dtype == onnx_ir.DataType.BFLOAT16):
            reasons["in bfloat16, which ONNX Runtime cannot return"] = names
        for node in self.ir.graph:
            inner = (v for body in bodies(node) for each in body.all_nodes() for v in writes(each))
            if names := tuple(name_of(value) for value in inner if may_be_float(value)):
                reasons[f"inside {label(node)}, where ONNX Runtime cannot watch"] = names
        return reasons


def _first_axis(graph: onnx_ir.Graph, value: Value) -> FirstAxis:
    """Whether an input's first axis counts samples, as in a batch, or the parts of one sample, as in a point cloud.

    It is judged by the axis's name and by the inferred shapes. With four axes or more, it is a batch.
    """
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


def _joins_rows(value: Value, axis: str) -> bool:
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
