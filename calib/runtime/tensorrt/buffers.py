"""The device memory through which batches reach TensorRT."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.errors import CalibError
from calib.extras import require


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
