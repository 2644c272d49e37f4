"""Writes a model, marked with what it is and with the model that it was made from."""

import hashlib
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir

from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.queries import constant, is_constant
from calib.outputs import (
    MODEL_MARK,
    QUANTIZED_MODEL,
    Kind,
    check_outputs,
    replacing,
    together,
    write_file,
    writing,
)

# A protobuf holds 2 GiB, and the nodes need some of that.
ONE_FILE_BYTES = 2**31 - 2**26
# Shape inference reads small constants, and only from the graph's own file.
_INLINE_BYTES = 1024
# In a written model's metadata: the file name of its source, and the digests of that model and of its own sources.
_SOURCE_NAME, _SOURCE_DIGESTS = "calib.source", "calib.source_digests"


def record_source(made: ir.Model, source: Model) -> None:
    inherited = source.ir.metadata_props.get(_SOURCE_DIGESTS, "").split()
    made.metadata_props[_SOURCE_NAME] = Path(source.name).name.encode(errors="replace").decode()
    made.metadata_props[_SOURCE_DIGESTS] = " ".join(dict.fromkeys([*inherited, *_digests(source)]))


def source_name(made: Model) -> str:
    """The name of the file that `made` came from, or nothing if it records none."""
    return made.ir.metadata_props.get(_SOURCE_NAME, "")


def other_source(made: Model, model: Model) -> str | None:
    """The name of the file that `made` came from, if it records one and that had other weights than `model`."""
    recorded = set(made.ir.metadata_props.get(_SOURCE_DIGESTS, "").split())
    # Two models that were made from the same one fit each other too.
    known = {*model.ir.metadata_props.get(_SOURCE_DIGESTS, "").split(), model.sha256}
    if not recorded or recorded & known or recorded.intersection(_digests(model)):
        return None
    return source_name(made)


def weights_digest(model: Model) -> str:
    """Of the layers' weights alone, so it outlasts a change of names, metadata, opset or batch size."""
    layers = (node for node in model.ir.graph if has_trait(node, Trait.LAYER | Trait.OPAQUE_LAYER))
    weights = {value for node in layers for value in node.inputs if is_constant(value)}
    digests = sorted(hashlib.sha256(constant(value).tobytes()).digest() for value in weights)
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else model.sha256


def to_proto(model: ir.Model, kind: Kind = QUANTIZED_MODEL) -> onnx.ModelProto:
    if _size(model) > ONE_FILE_BYTES:
        raise CalibError(
            "The model is larger than the 2 GB that a ModelProto holds. Write it to a file instead."
        )
    return ir.to_proto(_marked(model, kind))


def save(
    model: ir.Model, path: PathLike, kind: Kind = QUANTIZED_MODEL, *, keep: tuple[Path, ...] = ()
) -> None:
    """As one file, or with its weights beside it when a protobuf cannot hold them. No file in `keep` is replaced."""
    if _size(model) <= ONE_FILE_BYTES:
        check_outputs([(path, kind)], inputs=keep)
        write_file(path, to_proto(model, kind).SerializeToString(), kind)
        return
    graph, data = Path(path), Path(f"{path}.data")
    weights = Kind("weights file", lambda _: graph.is_file() and kind.recognises(graph))
    check_outputs([(graph, kind), (data, weights)], inputs=keep)
    with together(), writing(path), TemporaryDirectory(prefix=".calib-", dir=graph.parent) as folder:
        ir.save(_marked(model, kind), Path(folder, graph.name), "protobuf", data.name, _INLINE_BYTES)
        for file, its_kind in ((data, weights), (graph, kind)):
            with Path(folder, file.name).open("rb") as source, replacing(file, its_kind) as target:
                copyfileobj(source, target)


def _digests(model: Model) -> list[str]:
    """Folding may round weights differently on another machine, and then the file's own digest still matches."""
    return [model.sha256, weights_digest(model)]


def _marked(model: ir.Model, kind: Kind) -> ir.Model:
    """A copy whose weights are plain arrays. onnx_ir would close an external file that others still have mapped."""
    copy = model.clone()
    copy.metadata_props[MODEL_MARK] = kind.name
    for value in (value for graph in copy.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = ir.tensor(tensor.numpy(), tensor.dtype)
    return copy


def _size(model: ir.Model) -> int:
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(each.nbytes for each in weights if each is not None)
