"""Writes a model: as one file, or with its weights beside it when a protobuf cannot hold them."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir

from calib.errors import CalibError
from calib.files import PathLike, check_writable, write_bytes, writing

# A protobuf holds 2 GiB, and the nodes need some of that.
ONE_FILE_BYTES = 2**31 - 2**26
# Shape inference reads small constants, and only from the graph's own file.
_INLINE_BYTES = 1024


def to_proto(model: ir.Model) -> onnx.ModelProto:
    if _size(model) > ONE_FILE_BYTES:
        raise CalibError(
            "The model is larger than the 2 GB that a ModelProto holds. Write it to a file instead."
        )
    return ir.to_proto(_detached(model))


def save(model: ir.Model, path: PathLike, *, keep: tuple[Path, ...] = ()) -> None:
    """Never replaces a file in `keep`, and replaces no other before the new ones are complete."""
    if _size(model) <= ONE_FILE_BYTES:
        check_writable(path, inputs=keep)
        write_bytes(path, to_proto(model).SerializeToString())
        return
    graph, data = Path(path), Path(f"{path}.data")
    check_writable(graph, data, inputs=keep)
    with writing(path), TemporaryDirectory(prefix=".calib-", dir=graph.parent) as folder:
        ir.save(_detached(model), Path(folder, graph.name), "protobuf", data.name, _INLINE_BYTES)
        for file in (data, graph):
            Path(folder, file.name).replace(file)


def _detached(model: ir.Model) -> ir.Model:
    """A copy whose weights are plain arrays. onnx_ir would close an external file that others still have mapped."""
    copy = model.clone()
    for value in (value for graph in copy.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = ir.tensor(tensor.numpy(), tensor.dtype)
    return copy


def _size(model: ir.Model) -> int:
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(each.nbytes for each in weights if each is not None)
