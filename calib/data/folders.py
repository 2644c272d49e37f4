"""The files in a folder, or that match a pattern. Paths are plain strings here, as there may be millions."""

import glob
import heapq
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from calib.data.arrays import ARRAY_SUFFIXES
from calib.data.images import IMAGE_SUFFIXES
from calib.errors import CalibError, warn
from calib.files import PathLike
from calib.text import some

# Thumbnails, snapshots and deleted files, as Synology, QNAP, macOS and Windows keep them.
_SYSTEM_FOLDERS = frozenset(
    {"@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "__MACOSX", "$RECYCLE.BIN"}
)
_RUN = 2**13


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def walk(folder: Path, *, files_first: bool = False, seen: set[str] | None = None) -> Iterator[str]:
    """Files below `folder`, by name. Hidden ones are skipped: macOS leaves a `._x.jpg` beside each image."""
    seen = set() if seen is None else seen
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    prefix = str(folder / "_")[:-1]
    for name, is_folder in _sorted_entries(folder, files_first):
        if not is_folder:
            yield prefix + name
        elif name not in _SYSTEM_FOLDERS:
            yield from walk(folder / name, files_first=files_first, seen=seen)


def _sorted_entries(folder: Path, files_first: bool) -> Iterator[tuple[str, bool]]:
    """Sorted in runs that are each kept as one string, which takes a quarter of a list's memory."""
    runs: list[str] = []
    folders: set[str] = set()

    def order(name: str) -> tuple[bool, str]:
        return files_first and name in folders, name

    try:
        with os.scandir(folder) as entries:
            while run := list(islice(entries, _RUN)):
                folders.update(entry.name for entry in run if _is_folder(entry))
                runs.append("/".join(sorted((entry.name for entry in run), key=order)))
    except OSError as error:
        warn(f"Skipping {error}")
    names = heapq.merge(*((found[0] for found in re.finditer("[^/]+", run)) for run in runs), key=order)
    return ((name, name in folders) for name in names if not name.startswith("."))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def matches(pattern: str) -> Iterator[str]:
    found = sorted(glob.iglob(os.path.expanduser(pattern), recursive=True), reverse=True)  # noqa: PTH111, PTH207
    if not found:
        hint = "Check the path."
        if "://" in pattern or (
            re.fullmatch(r"[\w-]+/[\w-]+", pattern) and not Path(pattern).parent.exists()
        ):
            hint += " If it is a URL or a Hugging Face dataset's name, download the data first."
        raise CalibError(f"{pattern}: no such file or folder, and it matches none as a pattern. {hint}")
    unwanted = _SYSTEM_FOLDERS.difference(Path(pattern).parts)
    walked: set[Path] = set()
    while found:
        match = Path(found.pop())
        if not unwanted.isdisjoint(match.parts) or (walked and not walked.isdisjoint(match.parents)):
            continue
        if match.is_dir():
            walked.add(match)
            yield from walk(match, files_first=True)
        else:
            yield str(match)


def samples_among(files: Iterable[str], passed_over: Counter[str]) -> Iterator[str]:
    """The images or, where there are none, the arrays. The rest are counted by suffix."""
    arrays: list[str] = []
    has_images = False
    for file in files:
        if (suffix := suffix_of(file)) in IMAGE_SUFFIXES:
            has_images = True
            yield file
        elif suffix in ARRAY_SUFFIXES:
            arrays.append(file)
        else:
            passed_over[suffix] += 1
    arrays.reverse()
    while arrays:
        if has_images:
            passed_over[suffix_of(arrays.pop())] += 1
        else:
            yield arrays.pop()


def name_for(paths: Sequence[PathLike]) -> str:
    return " ".join(map(str, paths)) if len(paths) < 4 else some([str(path) for path in paths], 3)


def locate(path: PathLike, datadirs: Sequence[PathLike]) -> Path | None:
    return next(filter(os.path.exists, [Path(path), *(Path(folder) / path for folder in datadirs)]), None)
