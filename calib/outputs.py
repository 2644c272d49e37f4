"""Writes files, so that none is ever half written and none of the user's is lost.

A writer replaces only a file of its own kind, and never an input. So a model, data, a recipe or a label is safe
even from a command that does not read it.
"""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from calib import limits
from calib.errors import CalibError
from calib.files import ENGINE_STARTS, PathLike, first_bytes, is_onnx_file, read_bytes

# The key in a model's metadata under which calib puts the name of its kind.
MODEL_MARK = "calib.kind"


@dataclass(frozen=True)
class Kind:
    """A kind of output, with a test for whether an existing file is one. The table's is in `table.table`."""

    name: str
    recognises: Callable[[Path], bool]


def _is_statistics(path: Path) -> bool:
    import zipfile

    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        return b'"calib-statistics"' in archive.open("about.npy").read(1024)
    return False


def _is_report(path: Path) -> bool:
    return first_bytes(path, 15) == b"<!doctype html>" and b"Made by calib" in read_bytes(path)


def _is_plot(path: Path) -> bool:
    """Any other image may be a sample."""
    starts = b"\x89PNG", b"\xff\xd8", b"II*\0", b"<?xm", b"%PDF", b"%!PS"
    return first_bytes(path, 4).startswith(starts) and b"Matplotlib" in read_bytes(path)


def _is_engine(path: Path) -> bool:
    return first_bytes(path, 4) in ENGINE_STARTS


def _model_kind(name: str, recognises_unmarked: Callable[[Any], bool] = lambda _: False) -> Kind:
    def recognises(path: Path) -> bool:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.ModelProto.FromString(read_bytes(path, limits.PROTOBUF_BYTES))
        except DecodeError:
            return False
        marks = [each.value for each in model.metadata_props if each.key == MODEL_MARK]
        return marks == [name] if marks else recognises_unmarked(model.graph)

    return Kind(name, lambda path: is_onnx_file(path) and recognises(path))


def _has_our_quantizers(graph: Any) -> bool:
    """Version 0.1 left no mark, but no other tool names its Q/DQ pairs so."""
    pairs = [
        " ".join([*node.input[:1], *node.output]) for node in graph.node if node.op_type == "DequantizeLinear"
    ]
    return bool(pairs) and all(re.fullmatch(r"(.+)_(int8|fp8)\w* \1_qdq\w*", pair) for pair in pairs)


STATISTICS = Kind("statistics file", _is_statistics)  # A checkpoint is one too.
REPORT = Kind("report", _is_report)
PLOT = Kind("plot", _is_plot)
ENGINE = Kind("TensorRT engine", _is_engine)
# Three kinds, since one is often the source of another. Models store these names, so they must not change.
EXPORTED_MODEL = _model_kind("exported PyTorch module")
QUANTIZED_MODEL = _model_kind("quantized model", _has_our_quantizers)
STRIPPED_MODEL = _model_kind("model stripped of Q/DQ nodes")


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


def check_outputs(
    outputs: Iterable[tuple[PathLike | None, Kind]], inputs: Iterable[PathLike | None] = ()
) -> None:
    """Refuse, before work starts, outputs that cannot be written or would destroy a file. None is skipped."""
    files = [(path, kind) for path, kind in outputs if path is not None and not _is_stream(path)]
    existing = {_file_id(path) for path, _ in files} - {None}
    # There may be a million inputs, which matter only if an output exists.
    read = existing.intersection(map(_file_id, filter(None, inputs))) if existing else existing
    targets: set[Path] = set()
    for path, kind in files:
        with writing(path):
            target = Path(os.path.realpath(path))
            if _file_id(target) in read or target in targets:
                other = "another output" if target in targets else "an input"
                raise CalibError(f"{path} is also {other}, which would be overwritten. Choose another name.")
            targets.add(target)
            _check_replaceable(path, kind)
            trial = _temporary_beside(target)
            trial.touch(exist_ok=False)
            trial.unlink()


# The complete temporary files of the enclosing `together`, each with its target.
_pending: ContextVar[list[tuple[Path, Path]] | None] = ContextVar("pending", default=None)


@contextmanager
def together() -> Iterator[None]:
    """The files that this thread writes inside appear at the end, or after an error not at all."""
    if _pending.get() is not None:
        yield
        return
    pending: list[tuple[Path, Path]] = []
    token = _pending.set(pending)
    try:
        yield
        for temporary, target in pending:
            with writing(target):
                temporary.replace(target)
    finally:
        _pending.reset(token)
        for temporary, _ in pending:
            temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: PathLike, kind: Kind) -> Iterator[BinaryIO]:
    """A temporary file that replaces `path` only once it is complete and on disk."""
    if _is_stream(path):
        with writing(path), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as stream:  # noqa: PTH123
            yield stream
        return
    with together(), writing(path):
        _check_replaceable(path, kind)
        target = Path(os.path.realpath(path))
        temporary = _temporary_beside(target)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise
        pending = _pending.get()
        assert pending is not None
        pending.append((temporary, target))


def write_file(path: PathLike, data: bytes, kind: Kind) -> None:
    with replacing(path, kind) as file:
        file.write(data)


def _check_replaceable(path: PathLike, kind: Kind) -> None:
    if str(path) == "-":
        raise CalibError("'-' is not a file to write. Give a name, or /dev/stdout.")
    file = Path(path)
    if file.is_dir():
        raise CalibError(f"{path} is a folder. Name the file to write.")
    if file.exists() and not (file.is_file() and (not file.stat().st_size or kind.recognises(file))):
        raise CalibError(
            f"{path} would be overwritten, but calib does not recognise it as its own {kind.name}. "
            "Choose another name, or delete the file if you do not need it."
        )


def _is_stream(path: PathLike) -> bool:
    """Whether `path` is a device, a pipe or a file that the shell opened, which must never be renamed over."""
    with suppress(OSError):
        mode = Path(path).stat().st_mode
        is_open = re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)", os.fspath(path))
        return bool(is_open) or stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
    return False


def _file_id(path: PathLike) -> tuple[int, int] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_dev, status.st_ino
    return None


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.tmp")
