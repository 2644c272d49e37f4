"""Runs a built TensorRT engine, through one of Polygraphy's runners."""

import os
import statistics
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import numpy as np

from calib.errors import CalibError, option, require
from calib.files import ENGINE_STARTS, PathLike, reading
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.runtime.tensorrt.bindings import import_tensorrt, logger_for, new_transcript, release_of
from calib.table.header import dotted
from calib.text import some

# The magic, the file's size, and the builder's version. The last two are there from TensorRT 8.6 on.
_HEADER = struct.Struct("<4s12xQ4s")
_OLD_MAGIC, _MAGIC, _RTX_MAGIC = ENGINE_STARTS
_SUFFIXES = (".engine", ".plan", ".trt")
_WARM_UP_RUNS, _TIMED_RUNS = 5, 25


class EngineRunner:
    """A `Runner` over an active runner of Polygraphy's, which takes one call at a time."""

    def __init__(self, runner: Any, name: str, model: Model, outputs: Sequence[str]) -> None:
        self._runner, self._name, self._outputs = runner, name, list(outputs)
        self._lock = Lock()
        self._first_feeds: Feeds | None = None
        # TensorRT 8 makes int64 inputs int32, and trtexec's --inputIOFormats chooses any type.
        inputs = runner.get_input_metadata(use_numpy_dtypes=False)
        self._dtypes = {name: each.dtype.numpy() for name, each in inputs.items()}
        if self._dtypes.keys() != {spec.name for spec in model.inputs}:
            raise CalibError(
                f"{name} takes {some(list(self._dtypes))}, which are not the inputs of {model.name}. "
                "Give the model that the engine was built from."
            )

    def __call__(self, feeds: Feeds) -> Feeds:
        typed = {name: np.asarray(feeds[name], dtype, order="C") for name, dtype in self._dtypes.items()}
        remedy = f"Build it for the shapes of these samples, with {option('min_shapes')} and {option('max_shapes')}."
        with self._lock, _explained(f"{self._name} cannot run", remedy):
            self._first_feeds = self._first_feeds or typed
            results = self._runner.infer(typed)
            if absent := [name for name in self._outputs if name not in results]:
                raise CalibError(
                    f"{self._name} has no output {some(absent)}. Give the model that the engine was built from."
                )
            # Polygraphy reuses its buffers in the next call.
            return {name: np.array(results[name]) for name in self._outputs}

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        return [self(feeds) for feeds in passes]

    def latency_ms(self) -> float:
        """The median time of the first pass, run again alone, with its copies to and from the GPU."""
        assert self._first_feeds is not None
        seconds = []
        for _ in range(_WARM_UP_RUNS + _TIMED_RUNS):
            self(self._first_feeds)
            seconds.append(self._runner.last_inference_time())
        return 1000 * statistics.median(seconds[_WARM_UP_RUNS:])


def is_engine(given: object) -> bool:
    """Whether `given` is the path of an engine, by its name or by its first bytes."""
    if not isinstance(given, str | os.PathLike):
        return False
    if Path(given).suffix.lower() in _SUFFIXES:
        return True
    if not Path(given).is_file():  # A pipe can be read only once, and is left for the table reader.
        return False
    with reading(given) as file:
        _skip_metadata(file)
        return file.read(5) in (magic + b"\0" for magic in (_OLD_MAGIC, _MAGIC, _RTX_MAGIC))


@contextmanager
def open_engine(path: PathLike, model: Model, outputs: Sequence[str]) -> Iterator[EngineRunner]:
    """A runner for the `outputs` of the engine at `path`, which was built from `model`."""
    with reading(path) as file:
        _skip_metadata(file)
        plan = file.read()
    magic, size, version = _HEADER.unpack_from(plan.ljust(_HEADER.size, b"\xff"))
    if magic not in (_OLD_MAGIC, _MAGIC, _RTX_MAGIC):
        raise CalibError(f"{path} is not a TensorRT engine. Give a file that `calib build` or trtexec wrote.")
    rtx = magic == _RTX_MAGIC
    trt = import_tensorrt(f"The engine {path}", rtx=rtx)
    transcript = new_transcript(trt)
    trt.init_libnvinfer_plugins(logger_for(trt), "")
    # Not Polygraphy's loader, which allows the file to run host code of its own.
    try:
        runtime = trt.Runtime(logger_for(trt))
        engine = runtime.deserialize_cuda_engine(plan)
    except TypeError:  # pybind11's way of saying that the factory returned null
        engine = None
    if engine is None:
        # NVIDIA does not promise the header's layout, so it is used only to explain a failure.
        if len(plan) < (_HEADER.size if magic == _OLD_MAGIC else size):
            raise CalibError(f"{path} is cut off after {len(plan):,} bytes. Copy or build it again.")
        if magic != _OLD_MAGIC and not trt.__version__.startswith(f"{dotted(version[:3])}."):
            raise CalibError(
                f"{path} was built by version {dotted(version)}, and this is {release_of(trt)}. "
                "Build it again here, or install that version."
            )
        raise CalibError(
            f"{release_of(trt)} cannot load {path}: {transcript.cause()}. An engine needs the kind of GPU "
            "and the TensorRT that it was built for; `calib doctor` shows what is installed."
        )
    # Polygraphy chooses its TensorRT when its backend is first imported.
    _polygraphy("config").USE_TENSORRT_RTX = rtx
    with _explained(f"{path} cannot start", "`calib doctor` shows what is installed."):
        runner = _polygraphy("backend.trt").TrtRunner(engine)
        runner.activate()
    try:
        yield EngineRunner(runner, str(path), model, outputs)
    finally:
        runner.deactivate()


def _skip_metadata(file: BinaryIO) -> None:
    """Ultralytics puts a length and a JSON object before the engine."""
    start = file.read(6)
    file.seek(4 + int.from_bytes(start[:4], "little") if start[4:] == b'{"' else 0)


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    """Turn Polygraphy's errors into `CalibError`, and silence its log, which goes to standard output."""
    log = _polygraphy("logger").G_LOGGER
    try:
        with log.verbosity(log.CRITICAL + 1):
            yield
    except _polygraphy("exception").PolygraphyException as error:
        raise CalibError(f"{what}: {' '.join(str(error).split()).rstrip('.')}. {remedy}") from error


def _polygraphy(module: str) -> Any:
    return require(f"polygraphy.{module}", extra="engine", purpose="Running an engine")
