"""Data in files, which can be listed, counted and checked before any is decoded."""

import copy
import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from io import BufferedReader
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

from calib.data import netpbm
from calib.data.arrays import ARRAY_SUFFIXES, ArrayFile
from calib.data.images import IMAGE_SUFFIXES, NETPBM_SUFFIXES, read_image
from calib.data.lists import LIST_SUFFIXES, ListFile
from calib.data.sample import Label, Sample, Source
from calib.data.sheet import KINDS_READ, UNNAMED, Columns
from calib.data.splitting import Reading, Shape, Splitter
from calib.errors import CalibError, option, warn
from calib.files import PathLike, reading
from calib.graph.inputs import InputSpec
from calib.text import counted, some

# How many files, and how much of each, go into the identity beside all names and sizes.
_FINGERPRINTED_FILES, _FINGERPRINTED_BYTES = 32, 2**20
# Thumbnails, snapshots and deleted files, as Synology, QNAP, macOS and Windows keep them.
_SYSTEM_FOLDERS = frozenset(
    {"@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "__MACOSX", "$RECYCLE.BIN"}
)
# A user would expect these to count as samples, so skipping them draws a warning.
_UNREAD_MEDIA = (
    ".heic",
    ".heif",
    ".dng",
    ".cr2",
    ".nef",
    ".jxl",
    ".exr",
    ".dcm",
    ".mp4",
    ".mov",
    ".avi",
    ".mkv",
)

_Frames = list[tuple[netpbm.Header, int]]
_Shapes = tuple[tuple[str, Shape], ...]


class _File(NamedTuple):
    """`content` is None for a single image."""

    name: str
    size: int
    label: Label
    content: _Frames | _Shapes | None


class Files(Source):
    """Folders, globs, lists, images and arrays. Listing checks all that can be checked without decoding."""

    def __init__(
        self,
        paths: Sequence[PathLike],
        datadirs: Sequence[PathLike],
        skip_bad: bool,
        columns: Columns = UNNAMED,
    ) -> None:
        super().__init__(name_for(paths), skip_bad)
        self._files: list[_File] = []
        self._first_with: dict[_Shapes, tuple[_Shapes, str]] = {}
        self._passed_over: Counter[str] = Counter()
        self._here = str(Path.cwd())
        for folder in datadirs:
            if not Path(folder).is_dir():
                raise CalibError(f"{folder}: no such data folder. Check {option('datadir')}.")
        self._named = [found for path in paths if (found := locate(path, datadirs))]
        for path in paths:
            for file, label in self._expand(path, datadirs, columns):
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
        return self._count, len(self._files) if self._first_with else self._count

    @property
    def files(self) -> Iterator[PathLike]:
        return chain(self._named, (self._path(file.name) for file in self._files))

    @property
    def passed_over(self) -> Mapping[str, int]:
        return dict(self._passed_over.most_common())

    @property
    def unlabelled_folders(self) -> set[str]:
        """The folders that hold the files, unless a list gave labels."""
        if self.label_error or any(file.label is not None for file in self._files):
            return set()
        return {os.path.dirname(file.name) for file in self._files}  # noqa: PTH120

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "Files":
        files = copy.copy(self)
        files._split(inputs)
        return files

    def samples(self) -> Iterator[Sample]:
        for name, _, label, content in self._files:
            path = self._path(name)
            if content is None:
                yield Sample(name, partial(read_image, path, name), label)
            elif isinstance(content, tuple):
                yield from ArrayFile(Path(path), name).samples(self._readings[content], label)
            else:
                for index, frame in enumerate(content):
                    each = f"{name}[{index}]" if len(content) > 1 else name
                    yield Sample(each, partial(netpbm.read_frame, path, *frame, each), label)

    def identity(self, through: Sample | None = None) -> str:
        digest, files = hashlib.sha256(), self._files
        if through:
            ends = accumulate(map(self._count_in, files))
            files = files[: 1 + sum(end <= through.position for end in ends)]
        for each in files:
            digest.update(os.fsencode(os.path.basename(each.name)) + b"\0%d\0" % each.size)  # noqa: PTH119
        for each in files[:: -(-len(files) // _FINGERPRINTED_FILES)]:
            with reading(self._path(each.name)) as file:
                digest.update(file.read(_FINGERPRINTED_BYTES))
                file.seek(max(file.tell(), each.size - _FINGERPRINTED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()

    def _split(self, inputs: Sequence[InputSpec]) -> None:
        splitter = Splitter(inputs, is_alone=len(self._files) == 1)
        self._readings: dict[_Shapes, Reading] = {
            shapes: splitter.reading(dict(shapes), name) for shapes, name in self._first_with.values()
        }
        self._count = sum(map(self._count_in, self._files))

    def _count_in(self, file: _File) -> int:
        if isinstance(file.content, tuple):
            return self._readings[file.content].count
        return 1 if file.content is None else len(file.content)

    def _path(self, name: str) -> str:
        """Text, since making and pickling a `Path` for each image would hold up a GPU."""
        return os.path.join(self._here, name)  # noqa: PTH118

    def _expand(
        self, path: PathLike, datadirs: Sequence[PathLike], columns: Columns
    ) -> Iterator[tuple[str, Label]]:
        found = locate(path, datadirs)
        if found is None or found.is_dir():
            files = _matches(str(path)) if found is None else _walk(found)
            yield from ((file, None) for file in self._samples_among(list(files)))
        elif _is_sample(found):
            yield str(found), None
        else:
            listed = ListFile(found, datadirs, columns)
            self.label_error = self.label_error or listed.label_error
            yield from listed.entries(self._reject)

    def _samples_among(self, files: Sequence[str]) -> list[str]:
        """The images or, where there are none, the arrays. The rest are counted by suffix."""
        suffixes = list(map(_suffix, files))
        wanted = ARRAY_SUFFIXES if set(suffixes).isdisjoint(IMAGE_SUFFIXES) else IMAGE_SUFFIXES
        self._passed_over.update(suffix for suffix in suffixes if suffix not in wanted)
        return [file for file, suffix in zip(files, suffixes, strict=True) if suffix in wanted]

    def _add(self, name: str, label: Label) -> None:
        suffix = _suffix(name)
        content: _Frames | _Shapes | None = None
        with reading(name) as file:
            if not (size := os.fstat(file.fileno()).st_size):
                raise CalibError(f"{name} is empty. Replace it, or pass {option('skip_bad')}.")
            if suffix in ARRAY_SUFFIXES:
                shapes = tuple(ArrayFile(Path(name), name).shapes.items())
                content, _ = self._first_with.setdefault(shapes, (shapes, name))
            elif (suffix in NETPBM_SUFFIXES or suffix not in IMAGE_SUFFIXES) and netpbm.is_netpbm(file):
                content = self._frames(file, name)
        self.has_images |= suffix not in ARRAY_SUFFIXES
        self._files.append(_File(name, size, label, content))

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
        others = {
            suffix: counted(number, f"{suffix} file".strip()) for suffix, number in self.passed_over.items()
        }
        if not self._files:
            cause = (
                f"It has {', '.join(list(others.values())[:3])}. {KINDS_READ}"
                if others
                else "Check the path."
            )
            if self.skipped:
                cause = f"The first of {len(self.skipped)} errors: {self.skipped[0]}"
            raise CalibError(f"{self.name} holds no usable images or arrays. {cause}")
        if media := [text for suffix, text in others.items() if suffix in _UNREAD_MEDIA]:
            warn(f"{self.name}: calib skipped {', '.join(media)}. {KINDS_READ}")


def name_for(paths: Sequence[PathLike]) -> str:
    return " ".join(map(str, paths)) if len(paths) < 4 else some([str(path) for path in paths], 3)


def locate(path: PathLike, datadirs: Sequence[PathLike]) -> Path | None:
    return next(filter(os.path.exists, [Path(path), *(Path(folder) / path for folder in datadirs)]), None)


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def _is_sample(path: Path) -> bool:
    """Whether a file is an image or an array, and not a list of them."""
    if (suffix := path.suffix.lower()) in LIST_SUFFIXES or path.is_fifo():
        return False
    if suffix in (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES):
        return True
    with reading(path) as file:
        return netpbm.is_netpbm(file) or file.peek(4).startswith((b"\xff\xd8\xff", b"\x89PNG"))


def _walk(folder: Path, *, files_first: bool = False, seen: set[str] | None = None) -> Iterator[str]:
    """Files below `folder`, by name. Hidden ones are skipped: macOS leaves a `._x.jpg` beside each image."""
    seen = set() if seen is None else seen
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as entries:
            is_folder = {each.name: _is_folder(each) for each in entries if not each.name.startswith(".")}
    except OSError as error:
        warn(f"Skipping {error}")
        return
    prefix = str(folder / "_")[:-1]
    for name in sorted(is_folder, key=lambda name: (files_first and is_folder[name], name)):
        if not is_folder[name]:
            yield prefix + name
        elif name not in _SYSTEM_FOLDERS:
            yield from _walk(folder / name, files_first=files_first, seen=seen)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _matches(pattern: str) -> Iterator[str]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111
    # A folder that exists is no pattern, though its name may hold brackets.
    root = next(filter(os.path.isdir, path.parents), Path())
    below = path.relative_to(root)
    found = sorted(glob.iglob(str(Path(glob.escape(str(root)), below)), recursive=True))  # noqa: PTH207
    if not found:
        hint = "Check the path."
        if "://" in pattern or (re.fullmatch(r"[\w-]+/[\w-]+", pattern) and not path.parent.exists()):
            hint += " If it is a URL or a Hugging Face dataset's name, download the data first."
        raise CalibError(f"{pattern}: no such file or folder, and it matches none as a pattern. {hint}")
    unwanted = _SYSTEM_FOLDERS.difference(path.parts)
    walked: set[Path] = set()
    for match in map(Path, found):
        if not unwanted.isdisjoint(match.parts) or (walked and not walked.isdisjoint(match.parents)):
            continue
        if match.is_dir():
            walked.add(match)
            yield from _walk(match, files_first=True)
        else:
            yield str(match)
