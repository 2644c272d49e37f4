"""Watches convolutions' outputs in ONNX Runtime's own memory layout.

On x86 the runtime keeps channels in blocks, and reorders every tensor that is asked for. A histogram
does not care for order, so we take its optimised graph and cut those copies out. No value changes.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.queries import name_of, nodes_for
from calib.graph.session import explained, open_session, save_optimised_to, session_options
from calib.heap import trim_heap

# Blocks hold 8 or 16 channels. Any other count is padded, and the padding must not be counted.
_WIDEST_BLOCK = 16
_CACHE_LINE = 64
# Exact for each value alone, yet the runtime reorders before and after them.
_INDIFFERENT_TO_LAYOUT = ("Clip", "LeakyRelu")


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
