"""Data in files, which can be listed, counted and checked before any is decoded."""

import copy
import hashlib
import os
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from io import BufferedReader
from itertools import accumulate, chain
from pathlib import Path

from calib.data import netpbm
from calib.data.arrays import ARRAY_SUFFIXES, ArrayFile
from calib.data.base import Source
from calib.data.folders import locate, matches, name_for, samples_among, suffix_of, walk
from calib.data.images import IMAGE_SUFFIXES, NETPBM_SUFFIXES, read_image
from calib.data.lists import ListFile, is_list
from calib.data.other_kinds import kind_of, media_message
from calib.data.sample import Label, Sample
from calib.data.splitting import Reading, Shape, Splitter
from calib.errors import CalibError, warn
from calib.files import PathLike, reading
from calib.graph.inputs import InputSpec
from calib.text import counted

# How many files, and how much of each, go into the identity beside all names and sizes.
_FINGERPRINTED_FILES, _FINGERPRINTED_BYTES = 32, 2**20

_Frames = list[tuple[netpbm.Header, int]]
_Shapes = tuple[tuple[str, Shape], ...]


class Files(Source):
    """Folders, globs, lists, images and arrays. Listing checks all that can be checked without decoding.

    There may be millions of files, so their names and sizes are packed into flat arrays.
    """

    def __init__(self, paths: Sequence[PathLike], datadirs: Sequence[PathLike], skip_bad: bool) -> None:
        super().__init__(name_for(paths), skip_bad)
        self._folders: list[str] = []
        self._names, self._name_ends, self._sizes = bytearray(), array("q", [0]), array("q")
        self._labels: list[Label] = []
        # None for a single image.
        self._contents: list[_Frames | _Shapes | None] = []
        self._first_with: dict[_Shapes, tuple[_Shapes, str]] = {}
        self._passed_over: Counter[str] = Counter()
        self._here = str(Path.cwd())
        for folder in datadirs:
            if not Path(folder).is_dir():
                raise CalibError(f"{folder}: no such data folder. Check --datadir.")
        self._named = [found for path in paths if (found := locate(path, datadirs))]
        for path in paths:
            for file, label in self._expand(path, datadirs):
                try:
                    self._add(file, label)
                except CalibError as error:
                    self._reject(error)
        self._report_gaps()
        self._split(())

    @property
    def count(self) -> int:
        return self._count

    @property
    def possible_counts(self) -> tuple[int, ...]:
        return self._count, len(self._contents) if self._first_with else self._count

    @property
    def files(self) -> Iterator[PathLike]:
        return chain(self._named, (self._path(self._name(number)) for number in range(len(self._sizes))))

    @property
    def passed_over(self) -> Mapping[str, int]:
        return dict(self._passed_over.most_common())

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "Files":
        files = copy.copy(self)
        files._split(inputs)
        return files

    def samples(self) -> Iterator[Sample]:
        for number, (content, label) in enumerate(zip(self._contents, self._labels, strict=True)):
            path = self._path(name := self._name(number))
            if content is None:
                yield Sample(name, partial(read_image, path, name), label)
            elif isinstance(content, tuple):
                yield from ArrayFile(Path(path), name).samples(self._readings[content], label)
            else:
                for index, frame in enumerate(content):
                    each = f"{name}[{index}]" if len(content) > 1 else name
                    yield Sample(each, partial(netpbm.read_frame, path, *frame, each), label)

    def identity(self, through: Sample | None = None) -> str:
        digest, files = hashlib.sha256(), range(len(self._sizes))
        if through:
            ends = accumulate(map(self._count_in, self._contents))
            files = range(1 + sum(end <= through.position for end in ends))
        for number in files:
            digest.update(self._base_name(number) + b"\0%d\0" % self._sizes[number])
        for number in files[:: -(-len(files) // _FINGERPRINTED_FILES)]:
            with reading(self._path(self._name(number))) as file:
                digest.update(file.read(_FINGERPRINTED_BYTES))
                file.seek(max(file.tell(), self._sizes[number] - _FINGERPRINTED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()

    def _split(self, inputs: Sequence[InputSpec]) -> None:
        splitter = Splitter(inputs, is_alone=len(self._contents) == 1)
        self._readings: dict[_Shapes, Reading] = {
            shapes: splitter.reading(dict(shapes), name) for shapes, name in self._first_with.values()
        }
        self._count = sum(map(self._count_in, self._contents))

    def _count_in(self, content: _Frames | _Shapes | None) -> int:
        if isinstance(content, tuple):
            return self._readings[content].count
        return 1 if content is None else len(content)

    def _base_name(self, number: int) -> bytes:
        return bytes(self._names[self._name_ends[number] : self._name_ends[number + 1]])

    def _name(self, number: int) -> str:
        return self._folders[number] + os.fsdecode(self._base_name(number))

    def _path(self, name: str) -> str:
        """Text, since making and pickling a `Path` for each image would hold up a GPU."""
        return os.path.join(self._here, name)  # noqa: PTH118

    def _expand(self, path: PathLike, datadirs: Sequence[PathLike]) -> Iterator[tuple[str, Label]]:
        found = locate(path, datadirs)
        if found is None or found.is_dir():
            files = matches(str(path)) if found is None else walk(found)
            yield from ((file, None) for file in samples_among(files, self._passed_over))
        elif is_list(found):
            listed = ListFile(found, datadirs)
            self.label_error = self.label_error or listed.label_error
            yield from listed.entries(self._reject)
        else:
            yield str(found), None

    def _add(self, name: str, label: Label) -> None:
        suffix = suffix_of(name)
        content: _Frames | _Shapes | None = None
        with reading(name) as file:
            if not (size := os.fstat(file.fileno()).st_size):
                raise CalibError(f"{name} is empty. Replace it, or pass --skip-bad.")
            if suffix in ARRAY_SUFFIXES:
                shapes = tuple(ArrayFile(Path(name), name).shapes.items())
                content, _ = self._first_with.setdefault(shapes, (shapes, name))
            elif (suffix in NETPBM_SUFFIXES or suffix not in IMAGE_SUFFIXES) and netpbm.is_netpbm(file):
                content = self._frames(file, name)
        self.has_images |= suffix not in ARRAY_SUFFIXES
        base_name = os.path.basename(name)  # noqa: PTH119
        self._folders.append(sys.intern(name.removesuffix(base_name)))
        self._names += os.fsencode(base_name)
        self._name_ends.append(len(self._names))
        self._sizes.append(size)
        self._labels.append(label)
        self._contents.append(content)

    def _frames(self, file: BufferedReader, name: str) -> _Frames | None:
        frames: _Frames = []
        try:
            for frame in netpbm.offsets(file, name):
                frames.append(frame)
        except CalibError as error:
            if not frames:
                raise
            self._reject(error)  # The complete images before the damage still count.
        return frames if len(frames) > 1 else None

    def _report_gaps(self) -> None:
        if not self._contents:
            cause = f"The first of {len(self.skipped)} errors: {self.skipped[0]}" if self.skipped else ""
            if not cause and self._passed_over:
                suffix, number = self._passed_over.most_common(1)[0]
                kind = kind_of(Path(f"file{suffix}"), b"\0") or "is of another kind."
                cause = f"It has {counted(number, f'{suffix} file'.strip())}: each {kind}"
            raise CalibError(f"{self.name} holds no usable images or arrays. {cause or 'Check the path.'}")
        for suffix, number in self.passed_over.items():
            if message := media_message(suffix):
                warn(f"{self.name}: calib skipped {counted(number, f'{suffix} file')}: each {message}")
