"""A loaded model, and what follows from its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from calib.graph.first_axis import first_axis
from calib.graph.inputs import InputSpec, fixed_batch
from calib.graph.operators import Trait, is_a
from calib.graph.plugins import Reference, is_native, plugin_option
from calib.graph.queries import (
    bodies,
    computed_from,
    dimensions,
    downstream,
    label,
    may_be_float,
    name_of,
    writes,
)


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
                first_axis(self.ir.graph, value),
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
