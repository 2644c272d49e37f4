"""Runs a segment of a graph from the tensors that are alive at its start, so that no prefix runs twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from calib.graph.inputs import Feeds
from calib.graph.liveness import Liveness
from calib.graph.model import Model
from calib.graph.queries import is_constant, name_of, nodes_for, outside_inputs
from calib.runtime.device import Device, Runner


@dataclass(frozen=True)
class Segment:
    """A runner. It gives what `run` makes of `inputs`, if there is anything to run, and the tensors that pass by."""

    passed: Sequence[str]
    inputs: Sequence[str] = ()
    run: Runner | None = None

    def __call__(self, feeds: Feeds) -> Feeds:
        return self.together([feeds])[0]

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        feeds = [{name: tensors[name] for name in self.inputs} for tensors in passes]
        results = self.run.together(feeds) if self.run else feeds
        return [
            {name: tensors[name] for name in self.passed} | made
            for tensors, made in zip(passes, results, strict=True)
        ]


class Segments:
    """The nodes that make `outputs`, numbered. The model's weights may change between cuts; its nodes may not."""

    def __init__(self, device: Device, model: Model, outputs: Sequence[str]) -> None:
        self._device, self._model = device, model
        self.nodes = nodes_for(model.ir.graph, (model.values[name] for name in outputs))
        self.liveness = Liveness.of_nodes(
            self.nodes, (name for name in outputs if name not in model.constants)
        )

    def cut(
        self,
        start: int,
        stop: int,
        example: Feeds,
        edit: Callable[[ir.Graph], None] | None = None,
        watch: Sequence[str] = (),
    ) -> Segment:
        """From the tensors alive at `start`, such as `example`, to those at `stop` and in `watch`.

        `edit` may change the segment's own copy of the graph.
        """
        wanted = list(dict.fromkeys([*self.liveness.alive_at(stop), *watch]))
        made = [name for name in wanted if self.liveness.made_at(name) >= start]
        passed = [name for name in wanted if name not in made]
        if not made:
            return Segment(passed)
        graph = self._extract(self.nodes[start:stop], made, example)
        if edit is not None:
            edit(graph)
        model = self._model.with_graph(ir.Model(graph, ir_version=self._model.ir.ir_version))
        runner = self._device.runner(
            model, made, resident=stop < len(self.nodes) or bool(watch), is_segment=True
        )
        return Segment(passed, [name_of(value) for value in graph.inputs], runner)

    def _extract(self, nodes: Sequence[ir.Node], outputs: Sequence[str], example: Feeds) -> ir.Graph:
        """`convenience.extract` would walk the whole graph for each cut, which is quadratic over a model."""
        outside = outside_inputs(nodes)
        graph = ir.GraphView(
            [value for value in outside if not is_constant(value)],
            [self._model.values[name] for name in outputs],
            nodes=nodes,
            initializers=list(filter(is_constant, outside)),
            opset_imports=dict(self._model.ir.opset_imports),
            name="segment",
        ).clone()
        # Shape inference stops at plugins, but a graph's inputs need types.
        for value in graph.inputs:
            if hasattr(array := example[name_of(value)], "dtype"):
                value.dtype = ir.DataType.from_numpy(array.dtype)
                value.shape = value.shape if value.shape is not None else ir.Shape([None] * array.ndim)
        return graph
