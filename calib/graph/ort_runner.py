"""Runs a model on the CPU for any of its tensors, through plugin references, in as many stages as asked."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from calib.errors import CalibError
from calib.graph.inputs import Feeds
from calib.graph.liveness import Liveness
from calib.graph.model import Model
from calib.graph.plugins import call_reference, plugin_option
from calib.graph.queries import label, name_of, nodes_for, outside_inputs, writes
from calib.graph.session import explained, open_session, session_options, size_remedy


@dataclass
class _Stage:
    """Consecutive nodes that run as one session, or one plugin node."""

    nodes: list[ir.Node]
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    spent: list[str] = field(default_factory=list)
    session: ort.InferenceSession | None = None


class OrtRunner:
    """Call it with feeds, from any number of threads. A new stage begins at each node in `cuts`."""

    def __init__(
        self,
        model: Model,
        outputs: Sequence[str],
        threads: int = 1,
        *,
        cuts: Collection[ir.Node] = (),
        optimise: bool = True,
        is_segment: bool = False,
    ) -> None:
        if not model.blocked.isdisjoint(outputs):
            raise CalibError(
                f"ONNX Runtime cannot run {', '.join(map(label, model.unrunnable))} in {model.name}. "
                f"Give a NumPy reference with {plugin_option()}."
            )
        self._model, self._threads, self._optimise = model, threads, optimise
        self._outputs = list(outputs)
        self._wanted = frozenset(outputs)
        self._given = [name for name in dict.fromkeys(outputs) if model.values[name].producer() is None]
        self._stages = _stages(model, self._wanted, cuts)
        self._has_arena = not is_segment and len(self._stages) == 1
        self._opening = Lock()

    def __call__(self, feeds: Feeds) -> Feeds:
        results = dict(self.each(feeds))
        return {name: results[name] for name in self._outputs}

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        return [self(feeds) for feeds in passes]

    def each(self, feeds: Feeds) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the outputs as they appear, holding on only to what later stages need."""
        live = dict(feeds)
        for name in self._given:
            yield name, self._fetch(self._model.values[name], live)
        for stage in self._stages:
            live.update(zip(stage.outputs, self._run(stage, live), strict=True))
            for name in reversed(stage.outputs):  # The latest are the likeliest to be in the cache still.
                if name in self._wanted:
                    yield name, live[name]
            for name in stage.spent:
                del live[name]

    def _run(self, stage: _Stage, live: Feeds) -> list[Any]:
        first = stage.nodes[0]
        if reference := self._model.references.get(first.op_type):
            inputs = [None if value is None else self._fetch(value, live) for value in first.inputs]
            results = dict(
                zip(map(name_of, first.outputs), call_reference(reference, first, inputs), strict=True)
            )
            return [results[name] for name in stage.outputs]
        session = stage.session or self._open(stage, live)
        with explained(self._model.name, "run", size_remedy()):
            return session.run(stage.outputs, {name: live[name] for name in stage.inputs})

    def _open(self, stage: _Stage, live: Feeds) -> ort.InferenceSession:
        """Sessions open on first use, because only then are the types behind a plugin known."""
        with self._opening, explained(self._model.name, "load", "Export it again, or upgrade onnxruntime."):
            if stage.session is None:
                options = session_options(self._threads, optimise=self._optimise)
                if not self._has_arena:
                    # A session's arena never shrinks, so sessions with arenas could not reuse each other's memory.
                    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
                stage.session = open_session(self._model.ir, stage.nodes, stage.outputs, options, live)
            return stage.session

    @staticmethod
    def _fetch(value: ir.Value, live: Feeds) -> NDArray[Any]:
        name = name_of(value)
        return live[name] if name in live or value.const_value is None else value.const_value.numpy()


def _stages(model: Model, wanted: frozenset[str], cuts: Collection[ir.Node]) -> list[_Stage]:
    stages: list[_Stage] = []
    after_plugin = True
    for node in nodes_for(model.ir.graph, (model.values[name] for name in wanted)):
        is_plugin = node.op_type in model.references
        if is_plugin or after_plugin or node in cuts:
            stages.append(_Stage([]))
        stages[-1].nodes.append(node)
        after_plugin = is_plugin

    for stage in stages:
        stage.inputs = [name_of(value) for value in outside_inputs(stage.nodes) if not value.is_initializer()]
    needed = wanted.union(*(stage.inputs for stage in stages))
    for stage in stages:
        stage.outputs = [
            name for node in stage.nodes for name in map(name_of, writes(node)) if name in needed
        ]
    liveness = Liveness((stage.inputs, stage.outputs) for stage in stages)
    for index, stage in enumerate(stages):
        stage.spent = liveness.freed_after(index)
    return stages
