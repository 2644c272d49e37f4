"""Reading an ONNX file and its external weights."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from calib import limits
from calib.errors import CalibError
from calib.files import ENGINE_STARTS, LFS_POINTER_START, PathLike, read_bytes, reading

_LOOKALIKES = {
    LFS_POINTER_START: "it is a Git LFS pointer. Run: git lfs pull",
    b"PK\x03\x04": "it is a zip archive, as PyTorch checkpoints are. Export it with torch.onnx.export.",
    **dict.fromkeys(ENGINE_STARTS, "it is a TensorRT engine. Give the ONNX file that it was built from."),
    b"TRT-": "it is a calibration table. Give the ONNX model as the first argument.",
}
_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")
# A repository's own blob may in turn link to a store that all repositories share.
_SHARED_BLOB = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{64}")


def read_onnx(path: PathLike) -> tuple[ir.Model, str, tuple[Path, ...]]:
    """The model, the SHA-256 of its file followed by its weight files, and those weight files."""
    _refuse_unexported(Path(path))
    data = read_bytes(path, limits.PROTOBUF_BYTES)
    proto = _parsed(data)
    if not proto.graph.output:
        hints = (hint for start, hint in _LOOKALIKES.items() if data.startswith(start))
        cause = next(hints, "it is damaged, cut off or of another kind. Export or download it again.")
        raise CalibError(f"{path} is not an ONNX model: {cause if data else 'it is empty. Export it again.'}")

    digest = hashlib.sha256(data)
    folder = Path(path).absolute().parent
    base, linked = _follow_cache_links(proto, folder) or (folder, None)
    model = from_proto(proto, str(path), base)
    weight_files = tuple(sorted(linked or {Path(tensor.path) for tensor in _external_tensors(model)}))
    for weights in weight_files:
        with reading(weights) as file:
            while block := file.read(2**22):
                digest.update(block)
    return model, digest.hexdigest(), weight_files


def _parsed(data: bytes) -> onnx.ModelProto:
    """An empty model if `data` is none."""
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        return onnx.ModelProto()


def _refuse_unexported(path: Path) -> None:
    """By name, since a file of weights may be past the limit on size, and a hub name is no file at all."""
    is_hub_name = re.fullmatch(r"[\w-]+/[\w.-]+", path.as_posix()) and path.suffix.lower() != ".onnx"
    if path.suffix.lower() == ".safetensors" and os.path.exists(path):  # noqa: PTH110
        cause, source = "holds weights without a graph", path.parent
    elif os.path.isfile(path / "config.json"):  # noqa: PTH113
        cause, source = "is a Hugging Face model's folder", path
    elif is_hub_name and not os.path.exists(path.parent):  # noqa: PTH110
        cause, source = "does not exist, and calib does not download models from Hugging Face", path
    else:
        return
    command = f"optimum-cli export onnx --model {shlex.quote(str(source))} onnx/"
    raise CalibError(f"{path} {cause}. Give an ONNX file, which you can export with: {command}")


def from_proto(
    proto: onnx.ModelProto, name: str, folder: Path | None, *, needs_weights: bool = True
) -> ir.Model:
    """Unless it `needs_weights`, external weights that are missing or unsafe fail only once they are read."""
    if proto.graph.sparse_initializer:
        raise CalibError(
            f"{name} has sparse initializers, which calib cannot read. Export it with dense weights."
        )
    try:
        model = ir.from_proto(proto)
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        raise CalibError(f"{name} is not a valid ONNX model ({cause}). Export it again.") from error
    for tensor in _external_tensors(model):
        try:
            tensor.base_dir = _checked_folder(tensor, name, folder)
        except CalibError:
            if needs_weights:
                raise
            tensor.invalidate()
    return model


def _checked_folder(tensor: ir.ExternalTensor, name: str, folder: Path | None) -> Path:
    if folder is None:
        raise CalibError(f"{name} keeps its weights in another file. Give the model's path instead.")
    location = os.fspath(tensor.location)
    target = None if "\0" in location else Path(os.path.realpath(folder / location))
    if target is None or not target.is_relative_to(os.path.realpath(folder)):
        raise CalibError(
            f"{name} names the weights file '{location}', which is outside its folder and so unsafe to read. "
            "Copy the model and its weights into one folder, as files and not links."
        )
    if not target.is_file():
        raise CalibError(f"The weights file '{location}' of {name} is missing. Put it beside the model.")
    status = target.stat()
    if status.st_nlink > 1:
        raise CalibError(f"The weights file '{location}' of {name} is a hard link. Replace it with a copy.")
    if not 0 <= (tensor.offset or 0) <= status.st_size - tensor.nbytes:
        raise CalibError(f"The weights file '{location}' of {name} is cut off. Copy or download it again.")
    return folder


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    """Every one, wherever it hides: in bodies, in local functions, in attributes."""
    tensors: list[object] = []
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            tensors += (value.const_value for value in graph.initializers.values())
        attributes = [each for node in root.all_nodes() for each in node.attributes.values()]
        attributes += (each for function in model.functions.values() for each in function.attributes.values())
        for each in attributes:
            tensors += (each.value or ()) if each.type == ir.AttributeType.TENSORS else [each.value]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def _follow_cache_links(proto: onnx.ModelProto, folder: Path) -> tuple[Path, set[Path]] | None:
    """In Hugging Face's cache, a model's folder holds only links to files that are stored by their hash.

    If all external weights are a snapshot's files, make their locations relative to the cache, and return the
    cache and the files as the model named them. Otherwise `proto` is left to the usual rule.
    """
    real = Path(os.path.realpath(folder))
    snapshots = (each for each in real.parents if each.name == "snapshots")
    repository = next((each.parent for each in snapshots if _REPOSITORY.fullmatch(each.parent.name)), None)
    if repository is None:
        return None
    entries = _weight_locations(proto)
    stored = {name: _stored_at(name, real, repository) for name in {each.value for each in entries}}
    if not all(stored.values()):
        return None
    for entry in entries:
        entry.value = str(stored[entry.value])
    return repository.parent, {folder / name for name in stored}


def _weight_locations(proto: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    return [each for tensor in _tensors(proto) for each in tensor.external_data if each.key == "location"]


def _stored_at(location: str, folder: Path, repository: Path) -> str | None:
    """Only a link may lead to the blobs. The hub's client makes the links, but anyone can write a location."""
    if not isinstance(location, str) or "\0" in location or Path(location).is_absolute():
        return None
    target = Path(os.path.realpath(folder / location))
    if ".." in Path(location).parts or not target.is_relative_to(repository.parent):
        return None
    inside = target.relative_to(repository.parent).as_posix()
    is_blob = target.parent == repository / "blobs" or _SHARED_BLOB.fullmatch(inside)
    return inside if is_blob or target.is_relative_to(folder) else None


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)
