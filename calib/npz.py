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

_HEADER_BYTES = 2**14


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    # Where the values begin.
    offset: int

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


def read_header(file: IO[bytes], size: int, name: PathLike) -> ArrayHeader:
    """Read and check the header of an `.npy` of `size` bytes."""
    head = io.BytesIO(file.read(_HEADER_BYTES))  # NumPy would read a header of any claimed length.
    is_first_version = np.lib.format.read_magic(head) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    header = ArrayHeader(*read(head), head.tell())
    if header.dtype.hasobject:
        raise CalibError(f"{name} holds pickled objects, which could run code. Save plain arrays instead.")
    if min(header.shape, default=0) < 0 or header.offset + header.nbytes > size:
        raise CalibError(f"{name} is cut off: an array is shorter than its header says. Write it again.")
    if not header.nbytes and max(header.shape, default=0) > limits.EMPTY_ROWS:
        raise CalibError(f"{name} has an array of the shape {header.shape}, with no values. Write it again.")
    return header


def read_member(archive: zipfile.ZipFile, key: str, name: PathLike, max_bytes: int) -> NDArray[Any]:
    size = archive.getinfo(f"{key}.npy").file_size
    if size > max_bytes + _HEADER_BYTES:
        raise CalibError(f"{name} is damaged: '{key}' is larger than it can be. Write it again.")
    with archive.open(f"{key}.npy") as file:
        read_header(file, size, name)
        file.seek(0)
        return np.lib.format.read_array(file)
