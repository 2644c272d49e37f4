"""Netpbm images (P2, P3, P5, P6), one or many to a file.

Pillow reads these too, but only a file's first image, never from a pipe, and with colour cut to 8 bits.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib import limits
from calib.errors import CalibError, option, warn
from calib.files import PathLike, reading

MAGICS = (b"P2", b"P3", b"P5", b"P6")
_PADDING = b" \t\r\n\v\f\0\x1a"
_PLAIN_STOP = re.compile(rb"[#P]")
# Room for five digits and generous white space.
_PLAIN_BYTES_PER_VALUE = 16


@dataclass(frozen=True)
class Header:
    plain: bool
    channels: int
    width: int
    height: int
    maxval: int

    @property
    def values(self) -> int:
        return self.width * self.height * self.channels

    @property
    def raster_bytes(self) -> int:
        return self.values * (1 if self.maxval < 256 else 2)


def is_netpbm(file: BufferedReader) -> bool:
    start = file.peek(8).removeprefix(b"\xef\xbb\xbf")
    return start[:2] in MAGICS and not start[2:3].isalnum()


def frames(file: BufferedReader, name: str) -> Iterator[tuple[Header, bytes]]:
    """Each image's header and undecoded raster, from a file or a pipe."""
    for header in _headers(file, name):
        yield header, _read_raster(file, header, name)


def offsets(file: BufferedReader, name: str) -> Iterator[tuple[Header, int]]:
    """Each image's header and where its raster begins. Binary rasters are not read."""
    size = os.fstat(file.fileno()).st_size
    for header in _headers(file, name):
        start = file.tell()
        if header.plain:
            _read_raster(file, header, name)
        elif file.seek(header.raster_bytes, os.SEEK_CUR) > size:
            raise _cut_off(name, size - start, header.raster_bytes, "bytes")
        yield header, start


def read_frame(path: PathLike, header: Header, offset: int, name: str) -> NDArray[Any]:
    with reading(path, name) as file:
        file.seek(offset)
        return decode(header, _read_raster(file, header, name), name)


def decode(header: Header, raster: bytes, name: str) -> NDArray[Any]:
    """Pixels as height x width x channels on a 0-255 scale: uint8 where that is exact, else float32."""
    if header.plain:
        values = _plain_values(header, raster, name)
    else:
        values = np.frombuffer(raster, np.uint8 if header.maxval < 256 else ">u2")
    if (header.plain or header.maxval not in (255, 65535)) and values.max() > header.maxval:
        raise _damaged(name, f"it holds the value {values.max()}, above its maxval of {header.maxval}")
    values = values.reshape(header.height, header.width, header.channels)
    if header.maxval == 255:
        return values.astype(np.uint8, copy=False)
    return (values * 255.0 / header.maxval).astype(np.float32)


def check_size(name: str, width: int, height: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise CalibError(
            f"{name}: {width}x{height} is above the limit of {limits.IMAGE_PIXELS:,} pixels. Shrink or tile it."
        )


def _headers(file: BufferedReader, name: str) -> Iterator[Header]:
    """The caller moves past each raster before it asks for the next header."""
    magic = file.read(2)
    if magic == b"\xef\xbb" and file.read(1) == b"\xbf":
        magic = file.read(2)
    if magic not in MAGICS:
        cause = "is not a Netpbm image (P2, P3, P5 or P6)" if magic else "is empty"
        raise CalibError(f"{name} {cause}. Check what wrote it; ffmpeg needs -f image2pipe -c:v ppm.")
    while magic in MAGICS:
        yield _read_header(file, magic, name)
        while (byte := file.read(1)) and byte in _PADDING + b"#":
            if byte == b"#":
                _skip_comment(file, name)
        magic = byte + file.read(1)
    if magic:
        warn(f"{name} has extra bytes after an image, which are ignored. Check the size in its header.")


def _read_header(file: BufferedReader, magic: bytes, name: str) -> Header:
    numbers: list[int] = []
    digits, has_crlf, byte = b"", False, b""
    while len(numbers) < 3:
        previous, byte = byte, file.read(1)
        if byte == b"#":
            byte = _skip_comment(file, name)
        has_crlf |= previous + byte == b"\r\n"
        if byte.isdigit() and len(digits) < 10:
            digits += byte
        elif not byte.isspace():
            raise _damaged(
                name, f"its header has {byte!r} in place of a number" if byte else "its header is cut off"
            )
        elif digits:
            numbers.append(int(digits))
            digits = b""
    # The format ends a header with one byte, but a header written as Windows text ends with two.
    if has_crlf and byte == b"\r" and file.peek(1).startswith(b"\n"):
        file.read(1)

    width, height, maxval = numbers
    if not (width and height and 0 < maxval < 65536):
        raise _damaged(name, f"its header says {width}x{height} with maxval {maxval}")
    check_size(name, width, height)
    return Header(magic in (b"P2", b"P3"), 3 if magic in (b"P3", b"P6") else 1, width, height, maxval)


def _skip_comment(file: BufferedReader, name: str) -> bytes:
    """Returns the byte that ended it."""
    for _ in range(limits.LINE_CHARACTERS):
        if (byte := file.read(1)) in (b"\r", b"\n", b""):
            return byte
    raise _damaged(name, f"it has a comment longer than the limit of {limits.LINE_CHARACTERS:,} characters")


def _read_raster(file: BufferedReader, header: Header, name: str) -> bytes:
    if not header.plain:
        raster = file.read(header.raster_bytes)
        if len(raster) < header.raster_bytes:
            raise _cut_off(name, len(raster), header.raster_bytes, "bytes")
        return raster
    text = bytearray()
    while ahead := file.peek():
        stop = _PLAIN_STOP.search(ahead)
        text += file.read(stop.start() if stop else len(ahead))
        if len(text) > header.values * _PLAIN_BYTES_PER_VALUE + limits.LINE_CHARACTERS:
            raise _damaged(name, f"it holds far more text than {header.width}x{header.height} pixels need")
        if stop and stop[0] == b"P":
            break
        if stop:
            text += _skip_comment(file, name)
    return bytes(text).rstrip(_PADDING)


def _plain_values(header: Header, raster: bytes, name: str) -> NDArray[np.int64]:
    if stray := re.search(rb"[^\d\s]|\d{11}", raster):
        raise _damaged(name, f"its pixels hold {stray[0]!r}, which is not a pixel value")
    values = np.fromstring(raster, np.int64, sep=" ") if raster else np.empty(0, np.int64)
    if values.size < header.values:
        raise _cut_off(name, values.size, header.values, "values")
    if values.size > header.values:
        raise _damaged(name, f"it holds {values.size:,} values where its header calls for {header.values:,}")
    return values


def _damaged(name: str, cause: str) -> CalibError:
    return CalibError(f"{name} is a damaged Netpbm image: {cause}. Replace it, or pass {option('skip_bad')}.")


def _cut_off(name: str, found: int, needed: int, unit: str) -> CalibError:
    return CalibError(
        f"{name} is cut off: an image has {found:,} of its {needed:,} {unit}. Replace it, or pass {option('skip_bad')}."
    )
