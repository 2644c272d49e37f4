"""Hugging Face's cache, where a model's folder holds only links to files that are stored by their hash."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")
# A repository's own blob may in turn link to a store that all repositories share.
_SHARED_BLOB = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{64}")


def follow_cache_links(proto: onnx.ModelProto, folder: Path) -> tuple[Path, set[Path]] | None:
    """If all external weights are a snapshot's files, make their locations relative to the cache.

    Returns the cache and the files as the model named them. Otherwise `proto` is left to the usual rule.
    """
    real = Path(os.path.realpath(folder))
    snapshots = (each for each in real.parents if each.name == "snapshots")
    repository = next((each.parent for each in snapshots if _REPOSITORY.fullmatch(each.parent.name)), None)
    if repository is None:
        return None
    entries = weight_locations(proto)
    stored = {name: _stored_at(name, real, repository) for name in {each.value for each in entries}}
    if not all(stored.values()):
        return None
    for entry in entries:
        entry.value = str(stored[entry.value])
    return repository.parent, {folder / name for name in stored}


def weight_locations(proto: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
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
