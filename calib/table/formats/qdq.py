"""Q/DQ ONNX models, whose QuantizeLinear nodes hold the scales of the float tensors before them."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from calib.errors import CalibError
from calib.graph.onnx_file import from_proto
from calib.graph.qdq import Quantizer, quantizers
from calib.graph.queries import bodies
from calib.table.formats.contents import Contents
from calib.table.scale import float32, scale_of
from calib.text import counted, some

_INTEGER_ENDS = {ir.DataType.INT8: (-128, 127), ir.DataType.UINT8: (0, 255)}
# ONNX Runtime's quantizer gives a graph output's name to the dequantized tensor, and this to the float one.
_RENAMED_OUTPUT = "_QuantizeLinear_Input"


def read(data: bytes, source: str, folder: Path | None = None) -> Contents:
    """`folder` is where external data may lie."""
    try:
        proto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise CalibError(
            f"{source} starts like an ONNX model, but is damaged or cut off. Get a fresh copy."
        ) from error
    graph = from_proto(proto, source, folder, needs_weights=False).graph
    constants = _constants(graph)
    scales: dict[str, set[float]] = {}
    widened, left_out = [], []
    for quantizer in quantizers(graph):
        if quantizer.dequantizes or quantizer.tensor in constants:
            continue
        name = _float_name(quantizer.tensor)
        if (grid := _grid(quantizer, source, name)) is None:
            left_out.append(name)
            continue
        scale, zero_point, (least, most) = grid
        if zero_point != 0 or least == 0:
            widened.append(name)
            scale = scale_of(scale * max(zero_point - least, most - zero_point))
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


def _grid(quantizer: Quantizer, source: str, name: str) -> tuple[float, float, tuple[int, int]] | None:
    """The scale, the zero point, and the least and greatest integer, if a table can hold them."""
    try:
        with np.errstate(all="ignore"):
            scales, zeros, dtype = quantizer.scales, quantizer.zero_points, quantizer.dtype
    except Exception as error:  # onnx raises many kinds of exception for a damaged tensor.
        raise CalibError(
            f"{source}: the scale of {some([name])} cannot be read. Get a fresh copy of the model, "
            "with its data files beside it."
        ) from error
    ends = _INTEGER_ENDS.get(dtype or ir.DataType.UINT8)
    if ends is None or scales is None or zeros is None or (scales.size, zeros.size) != (1, 1):
        return None
    return scales.item(), zeros.item(), ends


def _constants(graph: ir.Graph) -> set[ir.Value | None]:
    """The tensors that do not depend on the graph's inputs."""
    found = {None, *(value for each in (graph, *graph.subgraphs()) for value in each.initializers.values())}
    for node in graph.all_nodes():
        if found.issuperset(node.inputs) and not bodies(node):
            found.update(node.outputs)
    return found


def _float_name(value: ir.Value) -> str:
    """An FP16 model quantizes `name_fp16` where an input, an output or a plugin keeps `name` in float32."""
    name, cast = _name(value), value.producer()
    if cast and cast.op_type == "Cast" and cast.inputs and (before := cast.inputs[0]):
        is_input = before.is_graph_input() and before.dtype == ir.DataType.FLOAT
        if is_input or name == f"{_name(before)}_fp16":
            return _name(before)
    casts = (_name(after) for node in value.consumers() if node.op_type == "Cast" for after in node.outputs)
    return next((each for each in casts if name == f"{each}_fp16"), name.removesuffix(_RENAMED_OUTPUT))


def _name(value: ir.Value) -> str:
    """Protobuf hands over bytes where a string is not UTF-8."""
    name: str | bytes = value.name or ""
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
