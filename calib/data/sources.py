"""Opens the right kind of source for the data argument."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from calib.data.base import Source
from calib.data.folders import locate
from calib.data.in_memory import InMemoryArrays, IterableArrays
from calib.data.listing import Files
from calib.data.lists import LIST_SUFFIXES
from calib.data.pipe import Pipe
from calib.data.texts import Texts
from calib.data.yolo_dataset import DATASET_SUFFIXES, Split, YoloDataset
from calib.errors import CalibError
from calib.files import PathLike

Data = PathLike | Mapping[str, Any] | Iterable[Any]


def open_source(
    data: Data, datadirs: Sequence[PathLike], skip_bad: bool, tokenizer: PathLike | None = None
) -> Source:
    is_single = isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "__array__")
    items: Any = [data] if is_single else data
    if not isinstance(items, Iterable):
        raise CalibError(
            f"A {type(data).__name__} is not data. Give paths, a BatchStream, a DataLoader, or arrays or dicts."
        )
    if isinstance(items, Iterator):  # Perhaps of paths, as from Path.glob.
        head = list(islice(items, 1))
        items = [*head, *items] if head and isinstance(head[0], str | os.PathLike) else chain(head, items)
    if isinstance(items, Sequence) and items and all(isinstance(item, str | os.PathLike) for item in items):
        return Texts(items, datadirs, tokenizer) if tokenizer else _from_paths(items, datadirs, skip_bad)
    if tokenizer:
        raise CalibError("A tokenizer needs the path of a text file as data. Arrays are fed as they are.")
    # Another kind of sequence may load each item only when it is asked for.
    return InMemoryArrays(items) if isinstance(items, list | tuple) else IterableArrays(items)


def _from_paths(paths: Sequence[PathLike], datadirs: Sequence[PathLike], skip_bad: bool) -> Source:
    if any(_is_pipe(path) and not str(path).endswith(LIST_SUFFIXES) for path in paths):
        if len(paths) > 1:
            raise CalibError(
                "A pipe cannot be mixed with other data. Run each with --stats, then: calib merge"
            )
        return Pipe(paths[0], skip_bad)
    if any(str(path).lower().endswith(DATASET_SUFFIXES) for path in paths):
        if len(paths) > 1:
            raise CalibError(
                "A dataset file cannot be mixed with other data. List them all under its 'train'."
            )
        dataset = YoloDataset.read(locate(paths[0], datadirs) or Path(paths[0]), datadirs)
        return Split(dataset, "train", skip_bad)
    return Files(paths, datadirs, skip_bad)


def _is_pipe(path: PathLike) -> bool:
    return path == "-" or (os.path.exists(path) and Path(path).is_fifo())  # noqa: PTH110
