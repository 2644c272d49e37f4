"""Yields every wanted tensor of a forward pass, a few at a time, so that they never all sit in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from threading import BoundedSemaphore, Lock
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from calib.errors import CalibError, notify, option
from calib.graph.inputs import Feeds
from calib.graph.liveness import Liveness
from calib.graph.model import Model
from calib.graph.ort_runner import OrtRunner
from calib.graph.queries import name_of, nodes_for, writes
from calib.graph.shapes import tensor_sizes
from calib.stats.counting.blocked_layout import optimised

_BYTES_A_VALUE = 4
# Stages cost a little time, so a pass is cut only when its tensors would take more than this.
_STAGE_BYTES = 2**24
# Optimising ahead copies the weights several times over.
_HEAVIEST_TO_OPTIMISE = 2**30


class Watcher:
    """`tensors(feeds)` may be called from `threads` threads at once. The order of a tensor's values is not kept."""

    def __init__(self, model: Model, wanted: Sequence[str], threads: int, memory: int) -> None:
        self._original, self._threads, self._memory = model, threads, memory
        self._inputs = [name for name in wanted if model.values[name].is_graph_input()]
        computed = [name for name in wanted if name not in self._inputs]
        self._model, aliases = model, {name: name for name in computed}
        if computed and _can_be_optimised_ahead(model, computed):
            with suppress(OSError, CalibError):  # The plain way is only slower, and reports any real fault.
                self._model, aliases = optimised(model, computed)
        self._names: dict[str, list[str]] = defaultdict(list)
        for name, alias in aliases.items():
            self._names[alias].append(name)
        self._not_arrays = {name for name, value in model.values.items() if not _is_array(value)}
        self._planning, self._planned_for = Lock(), -1

    def tensors(self, feeds: Feeds) -> Iterator[tuple[str, NDArray[Any]]]:
        with self._planning:
            if (size := sum(array.size for array in feeds.values())) > 1.5 * self._planned_for:
                self._runner, self._lanes = self._plan(feeds)
                self._planned_for = size
            runner, lanes = self._runner, self._lanes
        yield from ((name, feeds[name]) for name in self._inputs)
        with lanes:
            for alias, array in runner.each(feeds):
                yield from ((name, array) for name in self._names[alias])
                del array

    def _plan(self, feeds: Feeds) -> tuple[OrtRunner, BoundedSemaphore]:
        """Stages and a number of simultaneous passes that fit in memory, for samples of this size."""
        values = tensor_sizes(self._original.ir, {name: array.shape for name, array in feeds.items()})
        sizes = {alias: values[names[0]] * _BYTES_A_VALUE for alias, names in self._names.items()}
        working_set = Liveness.of_nodes(self._original.ir.graph).peak(values) * _BYTES_A_VALUE
        lanes = max(1, min(self._threads, self._memory // max(1, 2 * working_set)))
        if lanes < self._threads:
            notify(
                f"A sample needs about {working_set >> 20:,} MiB, so only {lanes} run at a time. "
                f"To use more threads, raise {option('memory')}."
            )
        budget = max(0, self._memory // lanes - working_set)
        is_optimised = self._model is not self._original
        if is_optimised:
            # Cutting a graph that is already optimised cannot change a bit of its values.
            budget = min(budget, _STAGE_BYTES)
        cuts = _cuts(self._model.ir.graph, sizes, budget, self._not_arrays)
        return OrtRunner(
            self._model, list(self._names), cuts=cuts, optimise=not is_optimised
        ), BoundedSemaphore(lanes)


def _can_be_optimised_ahead(model: Model, tensors: list[str]) -> bool:
    graph = model.ir.graph
    nodes = nodes_for(graph, (model.values[name] for name in tensors))
    return model.weight_bytes <= _HEAVIEST_TO_OPTIMISE and not any(
        node.op_type in model.references for node in nodes
    )


def _cuts(graph: ir.Graph, sizes: Mapping[str, int], budget: int, not_arrays: set[str]) -> set[ir.Node]:
    """The nodes at which a new stage must begin, for each stage's watched tensors to fit the budget."""
    nodes = nodes_for(graph, (value for each in graph for value in each.outputs if value.name in sizes))
    # A stage does not know its inputs' shapes, and the runtime cannot load such a Resize without them.
    first = max((index + 1 for index, node in enumerate(nodes) if _resizes_weights(node)), default=0)
    # Stages hand their tensors over as NumPy arrays, so none may begin while any other kind is needed.
    liveness = Liveness.of_nodes(nodes)
    cuts, held, pending = set(), 0, set[str]()
    for index, node in enumerate(nodes):
        size = sum(sizes.get(name_of(value), 0) for value in node.outputs)
        if held and size and held + size > budget and index >= first and not pending:
            cuts.add(node)
            held = 0
        held += size
        pending |= not_arrays.intersection(map(name_of, writes(node)))
        pending.difference_update(liveness.freed_after(index))
    return cuts


def _is_array(value: ir.Value) -> bool:
    """Not a sequence, an optional, or of a type that NumPy lacks, such as bfloat16."""
    if value.type is None:
        maker = value.producer()
        return not (maker and any(word in maker.op_type for word in ("Sequence", "Optional")))
    return isinstance(value.type, ir.TensorType) and value.type.dtype < ir.DataType.BFLOAT16


def _resizes_weights(node: ir.Node) -> bool:
    """As a vision transformer does with its position embeddings, to fit them to the image."""
    return node.op_type == "Resize" and (data := node.inputs[0]) is not None and data.is_initializer()
