"""Opens the right kind of source for the data argument. The simplest, a pipe, is here too."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from calib.data import netpbm
from calib.data.in_memory import InMemoryArrays, IterableArrays
from calib.data.listing import Files, locate
from calib.data.lists import LIST_SUFFIXES
from calib.data.sample import Sample, Source
from calib.data.sheet import Columns
from calib.data.texts import Texts
from calib.data.yolo_dataset import DATASET_SUFFIXES, Split, YoloDataset
from calib.errors import CalibError
from calib.files import PathLike, reading

Data = PathLike | Mapping[str, Any] | Iterable[Any]


def open_source(
    data: Data, datadirs: Sequence[PathLike], skip_bad: bool, tokenizer: PathLike | None, columns: Columns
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
        if tokenizer:
            return Texts(items, datadirs, tokenizer, columns)
        return _from_paths(items, datadirs, skip_bad, columns)
    if tokenizer:
        raise CalibError("A tokenizer needs the path of a text file as data. Arrays are fed as they are.")
    # Another kind of sequence may load each item only when it is asked for.
    return InMemoryArrays(items) if isinstance(items, list | tuple) else IterableArrays(items)


def _from_paths(
    paths: Sequence[PathLike], datadirs: Sequence[PathLike], skip_bad: bool, columns: Columns
) -> Source:
    if any(_is_pipe(path) and not str(path).endswith(LIST_SUFFIXES) for path in paths):
        if len(paths) > 1:
            raise CalibError(
                "A pipe cannot be mixed with other data. Collect statistics on each, and merge them."
            )
        return Pipe(paths[0], skip_bad)
    if any(str(path).lower().endswith(DATASET_SUFFIXES) for path in paths):
        if len(paths) > 1:
            raise CalibError(
                "A dataset file cannot be mixed with other data. List them all under its 'train'."
            )
        dataset = YoloDataset.read(locate(paths[0], datadirs) or Path(paths[0]), datadirs)
        return Split(dataset, "train", skip_bad)
    return Files(paths, datadirs, skip_bad, columns)


def _is_pipe(path: PathLike) -> bool:
    return path == "-" or (os.path.exists(path) and Path(path).is_fifo())  # noqa: PTH110


class Pipe(Source):
    """Netpbm images from standard input or a named pipe. Its identity covers what has been read so far."""

    has_images = True

    def __init__(self, path: PathLike, skip_bad: bool) -> None:
        super().__init__("standard input" if path == "-" else str(path), skip_bad)
        self._path, self._was_read = path, False
        self._digest = hashlib.sha256()

    def samples(self) -> Iterator[Sample]:
        if self._was_read:
            raise CalibError(f"{self.name} can be read only once. Save the images to a file first.")
        if self._path == "-" and sys.stdin.isatty():
            raise CalibError("Standard input is a terminal. Pipe images in, or name a file or folder.")
        self._was_read = True
        opened = nullcontext(cast(BufferedReader, sys.stdin.buffer)) if self._path == "-" else None
        with opened or reading(self._path) as file:
            try:
                for number, (header, raster) in enumerate(netpbm.frames(file, self.name)):
                    self._digest.update(raster)
                    name = f"{self.name}[{number}]"
                    load = partial(netpbm.decode, header, raster, name)
                    yield Sample(name, load, digest=self._digest.hexdigest())
            except CalibError as error:
                self._reject(error)

    def identity(self, through: Sample | None = None) -> str:
        return through.digest if through else self._digest.hexdigest()
