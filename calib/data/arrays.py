"""Samples from `.npy` and `.npz` files, read lazily so that a file may be larger than memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from calib.data.sample import Label, Load, Local, Sample, failing, label_in
from calib.data.splitting import LABELS_KEY, Reading, Shapes
from calib.errors import CalibError
from calib.files import reading
from calib.npz import ArrayHeader, numpy_errors, open_npz, read_layout
from calib.zip_member import ZipMember

ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class _Array:
    """An `.npy` file, or a `member` of an `.npz`. Its values begin at `start`."""

    path: Path
    name: str
    layout: ArrayHeader
    start: int
    member: ZipMember | None = None

    def row(self, row: int | None) -> NDArray[Any]:
        """One row, or the whole array if `row` is None."""
        if row is None:
            return self._values(0, self.layout.shape)
        if self.layout.fortran_order:  # Its rows are scattered over the whole file.
            return self._whole[row, ...]
        shape = self.layout.shape[1:]
        return self._values(row * math.prod(shape) * self.layout.dtype.itemsize, shape)

    @cached_property
    def _whole(self) -> NDArray[Any]:
        return self.row(None)

    def _values(self, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(shape) * self.layout.dtype.itemsize
        with numpy_errors(self.name):
            if self.member:
                data = self.member.read(self.start + offset, size, self.name)
            else:
                with reading(self.path, self.name) as file:
                    file.seek(self.start + offset)
                    data = file.read(size)
            order: Literal["F", "C"] = "F" if self.layout.fortran_order else "C"
            return np.ndarray(shape, self.layout.dtype, data, order=order)


@dataclass(frozen=True)
class ArrayFile:
    """A single array or, in an `.npz`, one array per input."""

    path: Path
    name: str

    @property
    def shapes(self) -> Shapes:
        return {key: array.layout.shape for key, array in self._arrays.items()}

    def samples(self, reading: Reading, label: Label) -> Iterator[Sample]:
        labels = self._labels(reading) if label is None else None
        for row in [None] if reading.rows is None else range(reading.rows):
            name = self.name if row is None else f"{self.name}[{row}]"
            load: Load = partial(self._load, reading.keys, row)
            if reading.fault:
                load = failing(f"{name} {reading.fault}")
            elif any(reading.keys) or self._arrays[""].layout.fortran_order:
                load = Local(load)
            yield Sample(name, load, label if labels is None else label_in(labels[row or 0]))

    def _load(self, keys: tuple[str, ...], row: int | None) -> dict[str, NDArray[Any]]:
        return {key: self._arrays[key].row(row) for key in keys}

    def _labels(self, reading: Reading) -> NDArray[Any] | None:
        if LABELS_KEY not in reading.keys or len(reading.keys) == 1:
            return None
        labels = self._arrays[LABELS_KEY]
        return labels.row(None).ravel() if math.prod(labels.layout.shape) == reading.count else None

    @cached_property
    def _arrays(self) -> dict[str, _Array]:
        arrays = {}
        with reading(self.path, self.name) as file, numpy_errors(self.name):
            if not file.peek(2).startswith(b"PK"):
                layout = read_layout(file, self.path.stat().st_size, self.name)
                return {"": _Array(self.path, self.name, layout, file.tell())}
            with open_npz(file, self.name) as archive:
                for info in archive.infolist():
                    if info.filename.endswith(".npy"):
                        with archive.open(info) as member:
                            layout = read_layout(member, info.file_size, self.name)
                            arrays[info.filename.removesuffix(".npy")] = _Array(
                                self.path, self.name, layout, member.tell(), ZipMember(self.path, info)
                            )
        if not arrays:
            raise CalibError(f"{self.name} holds no arrays. Save one array per input.")
        return arrays
