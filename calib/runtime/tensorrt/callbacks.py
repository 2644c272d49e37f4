"""The object that TensorRT 8 to 10 call back while they calibrate, and its buffers on the device."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.errors import CalibError, notify, require
from calib.graph.inputs import Feeds
from calib.runtime.tensorrt.bindings import Failure
from calib.table.header import ENTROPY, ENTROPY2, MINMAX, parse_header
from calib.table.table import Table
from calib.text import counted

_BASES = {
    ENTROPY: "IInt8EntropyCalibrator",
    ENTROPY2: "IInt8EntropyCalibrator2",
    MINMAX: "IInt8MinMaxCalibrator",
}
OpenBatches = Callable[[Sequence[str]], Generator[Feeds, None, None]]


class Callbacks:
    """The base of every calibrator. TensorRT swallows its errors, so leaving a `with` block raises them."""

    def __init__(self) -> None:
        self._failure = Failure()
        self._cleanup = ExitStack()
        self._cache: bytes | None = None

    def get_batch_size(self) -> int:
        """Always 1: an ONNX network carries its batch size in its inputs' shapes."""
        return 1

    def get_batch(self, names: Sequence[str]) -> list[int] | None:
        return None

    def read_calibration_cache(self) -> bytes | None:
        return self._cache

    def write_calibration_cache(self, cache: memoryview) -> None:
        """A table that was only served is left as it is."""

    def check(self) -> None:
        """Raise whatever went wrong during the build."""
        self._failure.check()

    def __enter__(self) -> "Callbacks":
        self._cleanup.enter_context(self._failure.keeping_interrupts())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        self.check()


class Feeding(Callbacks):
    """Serves batches, and saves TensorRT's table only if it has seen them all."""

    def __init__(self, batches: OpenBatches, save: Callable[[Table], None]) -> None:
        super().__init__()
        self._open_batches, self._save = batches, save
        self._batches: Generator[Feeds, None, None] | None = None
        self._buffers = DeviceBuffers()
        self._cleanup.callback(self._buffers.free)
        self._served = 0
        self._exhausted = False

    def get_batch(self, names: Sequence[str]) -> list[int] | None:
        if self._failure.error is not None:
            return None
        try:
            return self._next_batch(names)
        except BaseException as error:
            self._fail(error)
            return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        try:
            if self._failure.error is not None:
                return
            # A Ctrl-C that strikes as `get_batch` is entered leaves no other trace.
            if not self._exhausted:
                raise CalibError(
                    f"TensorRT stopped after {counted(self._served, 'batch', 'batches')}, "
                    "before the end of the data, as it does on Ctrl-C. Build again."
                )
            # The view is valid only during this call.
            data = bytes(cache)
            self._save(Table.from_bytes(data, "TensorRT's table"))
            self._cache = data
        except BaseException as error:
            self._fail(error)

    def __exit__(self, kind: object = None, *rest: object) -> None:
        super().__exit__(kind, *rest)
        if kind is None and self._batches is None:
            notify(
                "TensorRT asked for no batch, so no table was made. Set BuilderFlag.INT8, and build inside `with`."
            )

    def _next_batch(self, names: Sequence[str]) -> list[int] | None:
        if self._batches is None:
            self._batches = self._cleanup.enter_context(closing(self._open_batches(names)))
        batch = next(self._batches, None)
        if batch is None:
            if not self._served:
                raise CalibError("The stream has no batch to give TensorRT. Check its data and first_batch.")
            self._exhausted = True
            self._buffers.free()
            return None
        self._served += 1
        return self._buffers.upload(batch)

    def _fail(self, error: BaseException) -> None:
        self._failure.keep(error)
        notify(f"Calibration failed, so no table is written and the engine must not be used: {error!r}")


class DeviceBuffers:
    """One buffer per input, allocated for the first batch. Every later batch must be of its size."""

    def __init__(self) -> None:
        self._cuda = require("pycuda.driver", extra="tensorrt", purpose="Feeding batches to TensorRT")
        self._primary: Any = None
        self._buffers: dict[str, Any] = {}

    def upload(self, batch: Mapping[str, NDArray[Any]]) -> list[int]:
        """Copy the arrays to the device, and return their addresses there, in order."""
        try:
            with self._context():
                for name, array in batch.items():
                    if name not in self._buffers:
                        self._buffers[name] = self._cuda.mem_alloc(array.nbytes)
                    self._cuda.memcpy_htod(self._buffers[name], np.ascontiguousarray(array))
                # A copy from pageable memory returns early, and TensorRT reads on a stream of its own.
                self._cuda.Context.synchronize()
        except self._cuda.Error as error:
            raise CalibError(
                f"Batches cannot be copied to the GPU ({error}). Use smaller ones, or run `calib doctor`."
            ) from error
        return [int(self._buffers[name]) for name in batch]

    def free(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].free()

    @contextmanager
    def _context(self) -> Iterator[None]:
        """The context that TensorRT works in: the user's PyCUDA one if there is one, else the primary."""
        self._cuda.init()
        if self._cuda.Context.get_current() is not None:
            yield
            return
        if self._primary is None:
            self._primary = self._current_device().retain_primary_context()
        self._primary.push()
        try:
            yield
        finally:
            self._primary.pop()

    def _current_device(self) -> Any:
        try:
            return self._cuda.Context.get_device()
        except self._cuda.LogicError:
            return self._cuda.Device(0)


def serving(trt: Any, table: Table, algorithm: str) -> Any:
    """A calibrator that hands TensorRT `table`, under the header that this version expects."""
    calibrator = _derive(trt, algorithm, Callbacks)
    calibrator._cache = table.with_header(trt.__version__, algorithm).to_bytes()
    return calibrator


def feeding(trt: Any, batches: OpenBatches, save: Callable[[Table], None], algorithm: str) -> Any:
    """A calibrator that feeds TensorRT the batches, and passes the resulting table to `save`."""
    return _derive(trt, algorithm, Feeding, batches, save)


def algorithm_of(table: Table) -> str:
    """The calibrator that made the table, or the usual one where calib has no such class."""
    algorithm = parse_header(table.header).algorithm
    return algorithm if algorithm in _BASES else ENTROPY2


def _derive(trt: Any, algorithm: str, callbacks: Any, *arguments: object) -> Any:
    base = getattr(trt, _BASES[algorithm])

    class Calibrator(callbacks, base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            callbacks.__init__(self, *arguments)

    return Calibrator()
