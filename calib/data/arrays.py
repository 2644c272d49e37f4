"""Samples from `.npy` and `.npz` files. Stacks are memory-mapped, so that a file may be larger than memory."""

import math
import shutil
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from calib import limits
from calib.data.sample import Label, Load, Local, Sample, failing, label_in
from calib.data.splitting import LABELS_KEY, Reading, Shapes
from calib.errors import CalibError
from calib.files import reading
from calib.npz import ArrayHeader, numpy_errors, open_npz, read_header, read_member

ARRAY_SUFFIXES = (".npy", ".npz")

# A zip member's own header ends with the lengths of the two fields between it and the data.
_LOCAL_HEADER = struct.Struct("<26xHH")
# One thread prepares an archive while the others wait for it.
_preparing = Lock()


@dataclass(frozen=True, eq=False)
class ArrayFile:
    """A single array, under the key "", or in an `.npz` one array per input."""

    path: Path
    name: str

    @property
    def shapes(self) -> Shapes:
        return {key: header.shape for key, header in self._headers.items()}

    def samples(self, reading: Reading, label: Label) -> Iterator[Sample]:
        labels = self._labels(reading) if label is None else None
        for row in [None] if reading.rows is None else range(reading.rows):
            name = self.name if row is None else f"{self.name}[{row}]"
            load: Load = partial(self._load, reading.keys, row)
            if reading.fault:
                load = failing(f"{name} {reading.fault}")
            elif any(reading.keys):
                load = Local(load)  # Or each process would unpack the archive for itself.
            yield Sample(name, load, label if labels is None else label_in(labels[row or 0]))

    def _load(self, keys: tuple[str, ...], row: int | None) -> dict[str, NDArray[Any]]:
        """One row of each array, or all of it if `row` is None. A row is copied, so that no map stays open."""
        with reading(self.path, self.name) as file, numpy_errors(self.name):
            if "" in self._headers:
                return {"": np.array(_mapped(file, self._headers[""])[... if row is None else (row, ...)])}
            if row is None:
                archive = zipfile.ZipFile(file)
                return {key: read_member(archive, key, self.name, limits.UNPACKED_BYTES) for key in keys}
            with _preparing:
                starts = self._checked_starts
                unpacked = _unpacked(self, packed) if (packed := frozenset(keys).difference(starts)) else {}
            stacks = {key: _mapped(file, self._headers[key], starts[key]) for key in starts.keys() & keys}
            return {key: np.array((stacks | unpacked)[key][row, ...]) for key in keys}

    def _labels(self, reading: Reading) -> NDArray[Any] | None:
        if LABELS_KEY not in reading.keys or len(reading.keys) == 1:
            return None
        has_one_each = math.prod(self.shapes[LABELS_KEY]) == reading.count
        return self._load((LABELS_KEY,), None)[LABELS_KEY].ravel() if has_one_each else None

    @cached_property
    def _headers(self) -> dict[str, ArrayHeader]:
        headers = {}
        with reading(self.path, self.name) as file, numpy_errors(self.name):
            if not file.peek(2).startswith(b"PK"):
                return {"": read_header(file, self.path.stat().st_size, self.name)}
            archive = open_npz(file, self.name)
            for info in archive.infolist():
                if info.filename.endswith(".npy"):
                    with archive.open(info) as member:
                        headers[info.filename[:-4]] = read_header(member, info.file_size, self.name)
        if not headers:
            raise CalibError(f"{self.name} holds no arrays. Save one array per input.")
        return headers

    @cached_property
    def _checked_starts(self) -> dict[str, int]:
        """Where the uncompressed members of an archive begin. Each is read through once, for its checksum."""
        starts = {}
        with reading(self.path, self.name) as file, zipfile.ZipFile(file) as archive:
            for key in self._headers:
                if (info := archive.getinfo(f"{key}.npy")).compress_type == zipfile.ZIP_STORED:
                    with archive.open(info) as member:
                        while member.read(2**20):
                            pass
                    file.seek(info.header_offset)
                    starts[key] = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
        return starts


@lru_cache(maxsize=8)
def _unpacked(arrays: ArrayFile, keys: frozenset[str]) -> dict[str, NDArray[Any]]:
    """Compressed members go to temporary files, as zipfile would decompress anew for each step back."""
    stacks = {}
    with zipfile.ZipFile(arrays.path) as archive:
        for key in keys:
            with archive.open(f"{key}.npy") as member, TemporaryFile() as file:
                try:
                    shutil.copyfileobj(member, file)
                    file.flush()
                except OSError as error:
                    raise CalibError(
                        f"{arrays.name} cannot be unpacked to a temporary file ({error}). "
                        "Set TMPDIR to a folder with more space, or save it without compression."
                    ) from error
                stacks[key] = _mapped(file, arrays._headers[key])
    return stacks


def _mapped(file: IO[bytes], header: ArrayHeader, start: int = 0) -> NDArray[Any]:
    if not header.nbytes:
        return np.empty(header.shape, header.dtype)
    values = np.memmap(file, header.dtype, "r", start + header.offset, math.prod(header.shape))
    return values.reshape(header.shape, order="F" if header.fortran_order else "C")
