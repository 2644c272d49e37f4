"""Yields every wanted tensor of a forward pass, a few at a time, so that they never all sit in memory.

On x86 ONNX Runtime keeps channels in blocks, and reorders every tensor that is asked for. A histogram does not
care for order, so we take its optimised graph and cut those copies out. No value changes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import BoundedSemaphore, Lock
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.errors import CalibError, notify, option
from calib.graph.inputs import Feeds
from calib.graph.liveness import Liveness
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.queries import is_array, name_of, nodes_for, writes
from calib.graph.session import explained, open_session, save_optimised_to, session_options
from calib.graph.shapes import tensor_sizes
from calib.runtime.resources import trim_heap

_BYTES_A_VALUE = 4
# Stages cost a little time, so a pass is cut only when its tensors would take more than this.
_STAGE_BYTES = 2**24
# Without convolutions, optimising ahead only makes stages possible, which a pass this small can do without.
_SMALL_PASS_BYTES = 2**26
# Optimising ahead copies the weights several times over.
_HEAVIEST_TO_OPTIMISE = 2**30

# Blocks hold 8 or 16 channels. Any other count is padded, and the padding must not be counted.
_WIDEST_BLOCK = 16
_CACHE_LINE = 64
# Exact for each value alone, yet the runtime reorders before and after them.
_INDIFFERENT_TO_LAYOUT = ("Clip", "LeakyRelu")


class Watcher:
    """`tensors(feeds)` may be called from `threads` threads at once. The order of a tensor's values is not kept."""

    def __init__(self, model: Model, wanted: Sequence[str], threads: int, memory: int) -> None:
        self._original, self._threads, self._memory = model, threads, memory
        self._inputs = [name for name in wanted if model.values[name].is_graph_input()]
        self._computed = [name for name in wanted if name not in self._inputs]
        self._not_arrays = {name for name, value in model.values.items() if not is_array(value)}
        self._planning, self._planned_for = Lock(), -1

    def tensors(self, feeds: Feeds) -> Iterator[tuple[str, NDArray[Any]]]:
        with self._planning:
            if (size := sum(array.size for array in feeds.values())) > 1.5 * self._planned_for:
                self._stages = self._plan(feeds)
                self._planned_for = size
            runner, names, lanes = self._stages
        yield from ((name, feeds[name]) for name in self._inputs)
        with lanes:
            for alias, array in runner.each(feeds):
                yield from ((name, array) for name in names[alias])
                del array

    def _plan(self, feeds: Feeds) -> tuple[OrtRunner, dict[str, list[str]], BoundedSemaphore]:
        """For samples of this size: stages, the tensors under each output, and how many passes fit at once."""
        values = tensor_sizes(self._original.ir, {name: array.shape for name, array in feeds.items()})
        working_set = Liveness.of_nodes(self._original.ir.graph).peak(values) * _BYTES_A_VALUE
        lanes = max(1, min(self._threads, self._memory // max(1, 2 * working_set)))
        if lanes < self._threads:
            notify(
                f"A sample needs about {working_set >> 20:,} MiB, so only {lanes} run at a time. "
                f"To use more threads, raise {option('memory')}."
            )
        budget = max(0, self._memory // lanes - working_set)
        is_small = sum(values[name] for name in self._computed) * _BYTES_A_VALUE <= min(
            budget, _SMALL_PASS_BYTES
        )
        has_blocks = any(node.op_type == "Conv" for node in self._original.ir.graph)
        ahead = self._optimised if has_blocks or not is_small else None
        if ahead:
            # Cutting a graph that is already optimised cannot change a bit of its values.
            budget = min(budget, _STAGE_BYTES)
        model, aliases = ahead or (self._original, {name: name for name in self._computed})
        names = defaultdict(list)
        for name, alias in aliases.items():
            names[alias].append(name)
        sizes = {alias: values[each[0]] * _BYTES_A_VALUE for alias, each in names.items()}
        cuts = _cuts(model.ir.graph, sizes, budget, self._not_arrays)
        return OrtRunner(model, list(names), cuts=cuts, optimise=not ahead), names, BoundedSemaphore(lanes)

    @cached_property
    def _optimised(self) -> tuple[Model, dict[str, str]] | None:
        if self._computed and _can_be_optimised_ahead(self._original, self._computed):
            with suppress(OSError, CalibError):  # The plain way is only slower, and reports any real fault.
                return optimised(self._original, self._computed)
        return None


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


def _resizes_weights(node: ir.Node) -> bool:
    """As a vision transformer does with its position embeddings, to fit them to the image."""
    return node.op_type == "Resize" and (data := node.inputs[0]) is not None and data.is_initializer()


def optimised(model: Model, tensors: list[str]) -> tuple[Model, dict[str, str]]:
    """The optimised model, to be run as it is, and its name for each of `tensors`, in whatever order of values.

    Raises OSError if there is no room for it in the temporary folder.
    """
    nodes = nodes_for(model.ir.graph, (model.values[name] for name in tensors))
    with TemporaryDirectory(prefix="calib-") as folder:
        path = Path(folder, "optimised.onnx")
        options = session_options()
        save_optimised_to(options, path)
        with explained(model.name, "load", "Export it again, or upgrade onnxruntime."):
            open_session(model.ir, nodes, tensors, options, {})
        trim_heap()
        result = ir.load(path)
        _load_weights(result, model)

    graph = result.graph
    watched = {name_of(value): value for value in graph.outputs}
    for name, value in watched.items():
        watched[name] = _in_blocks(value) or value
    for node in graph:
        if operator(node) == "com.microsoft.nchwc.ReorderInput" and not node.attributes.get_int(
            "channels_last"
        ):
            _bypass_round_trip(node, set(watched.values()))
    graph.outputs.clear()
    graph.outputs.extend(dict.fromkeys(watched.values()))
    return model.with_graph(result), {name: name_of(value) for name, value in watched.items()}


def _load_weights(optimised: ir.Model, original: Model) -> None:
    """Takes the weights out of their file. Those that the runtime left unchanged are shared with `original`."""
    for graph in optimised.graphs():
        for name, value in graph.initializers.items():
            if not isinstance(stored := value.const_value, ir.ExternalTensor):
                continue
            twin = original.values[name].const_value if name in original.constants else None
            data = _read_aligned(stored)
            is_same = (
                twin is not None
                and (twin.dtype, twin.shape) == (stored.dtype, stored.shape)
                and np.array_equal(np.frombuffer(twin.tobytes(), np.uint8), data)
            )
            if is_same:
                value.const_value = twin
            elif stored.dtype == ir.DataType.FLOAT:
                value.const_value = ir.Tensor(data.view(np.float32).reshape(stored.shape.numpy()), name=name)
            else:
                (value.const_value,) = ir.external_data.convert_tensors_from_external([stored])


def _read_aligned(tensor: ir.ExternalTensor) -> NDArray[np.uint8]:
    """Its bytes, starting on a cache line as in the runtime's own memory, since sessions use them in place."""
    room = np.empty(tensor.nbytes + _CACHE_LINE, np.uint8)
    data = room[-room.ctypes.data % _CACHE_LINE :][: tensor.nbytes]
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset or 0)
        file.readinto(data.data)
    return data


def _in_blocks(value: ir.Value | None) -> ir.Value | None:
    """The blocked tensor that `value` is a reordered copy of, if it has no padding."""
    node = value.producer() if value else None
    if node is None or operator(node) != "com.microsoft.nchwc.ReorderOutput":
        return None
    is_padded = node.attributes.get_int("channels", 1) % _WIDEST_BLOCK
    return None if is_padded or node.attributes.get_int("channels_last") else node.inputs[0]


def _bypass_round_trip(reorder: ir.Node, watched: set[ir.Value]) -> None:
    """Turn ReorderInput(f(ReorderOutput(x))) into f(x)."""
    plain = reorder.inputs[0]
    node = plain.producer() if plain else None
    if node is None or operator(node) not in _INDIFFERENT_TO_LAYOUT or plain in watched:
        return
    if source := _in_blocks(node.inputs[0]):
        direct = ir.node(node.op_type, [source, *node.inputs[1:]], dict(node.attributes), name=reorder.name)
        direct.outputs[0].name = reorder.outputs[0].name
        reorder.outputs[0].replace_all_uses_with(direct.outputs[0], replace_graph_outputs=True)
        reorder.prepend(direct)
        assert reorder.graph is not None
        reorder.graph.remove(reorder, safe=True)
