"""Reading files with clear errors and size limits, and writing them atomically."""

import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, StringIO
from pathlib import Path
from typing import BinaryIO

from calib import limits
from calib.errors import CalibError

PathLike = str | os.PathLike[str]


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
    raise _too_large(path, limit)


def is_onnx_file(path: PathLike) -> bool:
    """An ONNX file begins with field 1, its IR version. A pipe is taken for a table."""
    return first_bytes(path, 1) == b"\x08"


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


def _too_large(path: PathLike, limit: int) -> CalibError:
    return CalibError(
        f"{path} is larger than the limit of {limit >> 20} MiB. Check that it is the right file."
    )


def check_writable(*outputs: PathLike | None, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse outputs that cannot be written, or would replace an input or each other, before work starts."""
    named = [output for output in outputs if output is not None and not _is_stream(output)]
    existing = set(map(_file_id, named)) - {None}
    read = existing.intersection(map(_file_id, inputs)) if existing else existing
    taken: dict[Path, str] = {}
    for output in named:
        if str(output) == "-":
            raise CalibError("'-' is not a file to write. Give a name, or /dev/stdout.")
        target = Path(os.path.realpath(output))
        if _file_id(target) in read:
            taken[target] = "an input"
        if target in taken:
            raise CalibError(
                f"{output} is also {taken[target]}, which would be overwritten. Choose another name."
            )
        taken[target] = "another output"
        with writing(output):
            temporary = _temporary_beside(target)
            temporary.touch(exist_ok=False)
            temporary.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A temporary file that replaces `path` only once it is complete and on disk."""
    with writing(path):
        if _is_stream(path):
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        temporary = _temporary_beside(target)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def _is_stream(path: PathLike) -> bool:
    """Whether `path` is a device or a pipe, such as /dev/stdout, which must never be renamed over."""
    with suppress(OSError):
        mode = Path(path).stat().st_mode
        return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
    return False


def _file_id(path: PathLike) -> tuple[int, int] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_dev, status.st_ino
    return None


def _temporary_beside(target: Path) -> Path:
    if target.is_dir():
        raise CalibError(f"{target} is a folder. Name the file to write.")
    return target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.tmp")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an `OSError` from writing into a `CalibError`."""
    try:
        yield
    except FileNotFoundError:
        raise CalibError(
            f"Cannot write {path}: its folder does not exist. Create it, or choose another path."
        ) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CalibError(
            f"{path} cannot be written ({error.strerror or error}). "
            "Check the folder's permissions and free space, or choose another path."
        ) from error
