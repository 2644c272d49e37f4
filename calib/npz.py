"""Safe reading of untrusted `.npy` and `.npz` files: pickles are refused, and sizes are checked first."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from calib import limits
from calib.errors import CalibError
from calib.files import PathLike

_HEADER_BYTES = 2**16


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def numpy_errors(name: PathLike) -> Iterator[None]:
    """zipfile, its decompressors and NumPy's header parser each raise their own exception types."""
    try:
        yield
    except (CalibError, MemoryError):
        raise
    except Exception as error:
        raise CalibError(
            f"{name} is damaged, cut off or not a NumPy file ({error}). Write it again."
        ) from error


def open_npz(file: IO[bytes], name: PathLike) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > limits.UNPACKED_BYTES:
        raise CalibError(
            f"{name} unpacks to {unpacked >> 30:,} GiB, above the limit of {limits.UNPACKED_BYTES >> 30} GiB. "
            "Split it into several files."
        )
    return archive


def read_layout(file: IO[bytes], size: int, name: PathLike) -> ArrayHeader:
    """Read the header of an `.npy` of `size` bytes, and leave `file` at its first value."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    # NumPy reads a header of any claimed length before it checks that length.
    length = file.read(2 if is_first_version else 4)
    header = io.BytesIO(length + file.read(min(int.from_bytes(length, "little"), _HEADER_BYTES)))
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    layout = ArrayHeader(*read(header))
    if layout.dtype.hasobject:
        raise CalibError(f"{name} holds pickled objects, which could run code. Save plain arrays instead.")
    if min(layout.shape, default=0) < 0 or file.tell() + layout.nbytes > size:
        raise CalibError(f"{name} is cut off: an array is shorter than its header says. Write it again.")
    if not layout.nbytes and max(layout.shape, default=0) > limits.EMPTY_ROWS:
        raise CalibError(f"{name} has an array of the shape {layout.shape}, with no values. Write it again.")
    return layout


def read_member(archive: zipfile.ZipFile, key: str, name: PathLike, max_bytes: int) -> NDArray[Any]:
    size = archive.getinfo(f"{key}.npy").file_size
    if size > max_bytes + _HEADER_BYTES:
        raise CalibError(f"{name} is damaged: '{key}' is larger than it can be. Write it again.")
    with archive.open(f"{key}.npy") as file:
        layout = read_layout(file, size, name)
        values = np.frombuffer(file.read(), layout.dtype, math.prod(layout.shape))
    return values.reshape(layout.shape, order="F" if layout.fortran_order else "C")
