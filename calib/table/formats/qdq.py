"""Q/DQ ONNX models, whose QuantizeLinear nodes hold the scales of the float tensors before them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from calib.errors import CalibError
from calib.table.formats.contents import Contents, excerpt
from calib.table.scale import float32, scale_of
from calib.text import counted, some

_INTEGER_ENDS: dict[int, tuple[int, int]] = {TensorProto.INT8: (-128, 127), TensorProto.UINT8: (0, 255)}
# ONNX Runtime's quantizer gives a graph output's name to the dequantized tensor, and this to the float one.
_RENAMED_OUTPUT = "_QuantizeLinear_Input"


def read(data: bytes, source: str, folder: Path | None = None) -> Contents:
    """`folder` is where external data may lie."""
    try:
        graph = onnx.ModelProto.FromString(data).graph
    except (DecodeError, UnicodeDecodeError) as error:
        raise CalibError(
            f"{source} starts like an ONNX model, but is damaged or cut off. Get a fresh copy."
        ) from error
    constants = _Constants(graph, source, folder)
    float32_names = _float32_names(graph)
    scales: dict[str, set[float]] = {}
    widened, left_out = [], []
    for node in _nodes(graph):
        if node.op_type != "QuantizeLinear" or len(node.input) < 2 or node.input[0] in constants.names:
            continue
        name = _text(float32_names.get(node.input[0], node.input[0])).removesuffix(_RENAMED_OUTPUT)
        scale, zero_point, ends = constants.scalar(node.input[1]), *_grid(node, constants)
        if scale is None or zero_point is None or ends is None:
            left_out.append(name)
            continue
        if zero_point != 0 or ends[0] == 0:
            widened.append(name)
            scale = scale_of(scale * max(zero_point - ends[0], ends[1] - zero_point))
        scales.setdefault(name, set()).add(float32(scale))
    if not scales:
        raise CalibError(
            f"{source} is an ONNX model with no 8-bit QuantizeLinear node on an activation, so it holds "
            "no table. Give a table, or make one with `calib run`."
        )
    several = [name for name, found in scales.items() if len(found) > 1]
    return Contents(
        [(name, max(scales[name])) for name in scales], losses=_losses(widened, left_out, several)
    )


class _Constants:
    """The tensors that do not depend on the graph's inputs."""

    def __init__(self, graph: onnx.GraphProto, source: str, folder: Path | None) -> None:
        self._source, self._folder = source, folder
        self.stored = {tensor.name: tensor for part in _graphs(graph) for tensor in part.initializer}
        self.names = {"", *self.stored}
        for node in _nodes(graph):
            if self.names.issuperset(node.input) and not any(a.HasField("g") for a in node.attribute):
                self.names.update(node.output)
                if node.output and (tensor := self._made_by(node)) is not None:
                    self.stored[node.output[0]] = tensor

    def scalar(self, name: str) -> float | None:
        """The value of `name`, if it is a stored tensor of one element."""
        tensor = self.stored.get(name)
        if tensor is None or any(size != 1 for size in tensor.dims):
            return None
        try:
            if tensor.data_location == TensorProto.EXTERNAL and self._folder is None:
                raise ValueError("it is stored in another file")
            # onnx refuses external data that lies outside the folder.
            with np.errstate(all="ignore"):
                return float(onnx.numpy_helper.to_array(tensor, str(self._folder)).item())
        except Exception as error:  # onnx raises many kinds of exception for a damaged tensor.
            raise CalibError(
                f"{self._source}: the constant {excerpt(_text(name))} cannot be read ({error}). "
                "Get a fresh copy of the model and its data files."
            ) from error

    def _made_by(self, node: onnx.NodeProto) -> TensorProto | None:
        if node.op_type in ("Identity", "Cast") and node.input:
            tensor = self.stored.get(node.input[0])
            cast_to = next((attribute.i for attribute in node.attribute if attribute.name == "to"), 0)
            if tensor is None or cast_to not in _INTEGER_ENDS:
                return tensor
            value = self.scalar(node.input[0])
            low, high = _INTEGER_ENDS[cast_to]
            if value is not None and low <= value <= high:
                return onnx.helper.make_tensor("", cast_to, [], [int(value)])
        if node.op_type == "Constant" and node.attribute:
            attribute = node.attribute[0]
            if attribute.name == "value_float":
                return onnx.helper.make_tensor("", TensorProto.FLOAT, [], [attribute.f])
            return attribute.t if attribute.name == "value" else None
        return None


def _float32_names(graph: onnx.GraphProto) -> dict[str, str]:
    """An FP16 model quantizes `name_fp16` where an input, an output or a plugin keeps `name` in float32."""
    inputs = {value.name for value in graph.input if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    names = {}
    for node in graph.node:
        if node.op_type == "Cast" and node.input and node.output:
            before, after = node.input[0], node.output[0]
            if before in inputs or after == f"{_text(before)}_fp16":
                names[after] = before
            elif before == f"{_text(after)}_fp16":
                names[before] = after
    return names


def _grid(node: onnx.NodeProto, constants: _Constants) -> tuple[float | None, tuple[int, int] | None]:
    """The zero point, and the least and greatest integer. Each is None where a table cannot hold it."""
    if len(node.input) > 2 and node.input[2]:
        tensor = constants.stored.get(node.input[2])
        ends = None if tensor is None else _INTEGER_ENDS.get(tensor.data_type)
        return (constants.scalar(node.input[2]) if ends else None), ends
    declared = next((attribute.i for attribute in node.attribute if attribute.name == "output_dtype"), 0)
    return 0, _INTEGER_ENDS.get(declared or TensorProto.UINT8)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for part in _graphs(graph) for node in part.node)


def _text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")


def _losses(widened: list[str], left_out: list[str], several: list[str]) -> list[str]:
    kinds = (
        (widened, "Widened to a symmetric range, from a zero point or uint8"),
        (left_out, "Left out, because there is no single constant 8-bit scale"),
        (several, "Given the largest of several scales"),
    )
    return [
        "A table holds activations' scales only: the weights' scales and the Q/DQ placement are lost.",
        *(f"{what}: {counted(len(names), 'tensor')} ({some(names, 3)})." for names, what in kinds if names),
    ]
