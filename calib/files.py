"""Reads files, with clear errors and size limits. `outputs` writes them."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, StringIO

from calib import limits
from calib.errors import CalibError

PathLike = str | os.PathLike[str]

# How an engine file begins: from old releases of TensorRT, from later ones, and from TensorRT-RTX.
ENGINE_STARTS = (b"ptrt", b"ftrt", b"vtrt")
LFS_POINTER_START = b"version https://git-lfs"


@contextmanager
def reading(path: PathLike, name: PathLike | None = None) -> Iterator[BufferedReader]:
    """Open `path`, and turn an `OSError` into a `CalibError` that refers to it as `name`."""
    name = name or path
    try:
        with open(path, "rb") as file:  # noqa: PTH123 - Path would double the cost of listing a folder.
            yield file
    except FileNotFoundError:
        raise CalibError(f"{name}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise CalibError(f"{name} is a folder. Name a file in it.") from None
    except OSError as error:
        cause = error.strerror or error
        raise CalibError(f"{name} cannot be read ({cause}). Check the path and its permissions.") from error


def read_bytes(path: PathLike, limit: int = limits.TEXT_BYTES) -> bytes:
    with reading(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= limit:
            # A pipe has no size to ask for, so its read is capped instead.
            data = file.read() if stat.S_ISREG(status.st_mode) else file.read(limit + 1)
            if len(data) <= limit:
                return data
    raise CalibError(
        f"{path} is larger than the limit of {limit >> 20} MiB. Check that it is the right file."
    )


def is_onnx(head: bytes) -> bool:
    """A model begins with its IR version, as protobuf field 1."""
    return len(head) > 1 and head[0] == 8 and 0 < head[1] < 32


def is_onnx_file(path: PathLike) -> bool:
    """A pipe is taken for a table."""
    return is_onnx(first_bytes(path, 2))


def first_bytes(path: PathLike, count: int) -> bytes:
    """A file's first bytes. A pipe can be read only once, so it has none."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises where a folder is unreadable)
        return b""
    with reading(path) as file:
        return file.read(count)


def read_text(path: PathLike, limit: int = limits.TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit))


def decode_text(data: bytes) -> str:
    """UTF-8 or, as Windows saves it, UTF-16. A name that is not UTF-8 survives, as surrogate escapes."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def text_lines(text: str, source: PathLike) -> Iterator[tuple[int, str]]:
    """The non-blank lines with their numbers, without trailing white space."""
    for number, line in enumerate(re.split(r"\r\n|\n|\r(?:\r\n)?", text.rstrip("\0\x1a \t\r\n")), start=1):
        if line := _checked(line, number, source).rstrip():
            yield number, line


def file_lines(path: PathLike) -> Iterator[str]:
    """Every line of a text file, with its line break."""
    text = read_text(path).rstrip("\0\x1a")
    if "\0" in text:
        raise CalibError(f"{path} is binary data, not text. Check that it is the right file.")
    for number, line in enumerate(StringIO(text, newline=None), start=1):
        yield _checked(line.removesuffix("\n"), number, path) + "\n"


def _checked(line: str, number: int, source: PathLike) -> str:
    if len(line) > limits.LINE_CHARACTERS:
        raise CalibError(
            f"{source}, line {number} is longer than the limit of {limits.LINE_CHARACTERS:,} "
            "characters. Check that it is the right file."
        )
    return line.lstrip("\ufeff")
