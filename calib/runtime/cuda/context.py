"""The CUDA context that PyTorch and PyCUDA share, the settings under which we use it, and arrays as its tensors."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calib.errors import CalibError, option
from calib.runtime.cuda.launch import Kernels

_Result = TypeVar("_Result")


class CudaContext:
    """PyTorch's current device. All work on it happens inside `active()`."""

    def __init__(self, driver: Any) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)
        self._copies, self._captures = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
        self._last_graph: torch.cuda.CUDAGraph | None = None
        self._driver, self._lock = driver, threading.RLock()
        self._is_active = False
        handle = driver.Device(self.device.index)
        self._context = handle.retain_primary_context()
        with self.active():
            self.kernels = Kernels(driver, handle)

    @contextmanager
    def active(self) -> Iterator[None]:
        """One thread at a time, since PyTorch's precision settings belong to the whole process."""
        try:
            with self._lock, ExitStack() as stack:
                if not self._is_active:
                    self._context.push()
                    stack.callback(self._context.pop)
                    stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(self.device)))
                    stack.enter_context(torch.autocast("cuda", enabled=False))
                    stack.enter_context(exact_arithmetic())
                    stack.callback(setattr, self, "_is_active", False)
                    self._is_active = True
                yield
        except (RuntimeError, self._driver.Error) as error:
            if isinstance(error, RuntimeError) and not is_gpu_failure(error):
                raise
            raise CalibError(
                f"{self.name} failed ({str(error).splitlines()[0]}). "
                f"Give 'cpu' as {option('device')}, which will name the cause if it lies in the model or the data."
            ) from error

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def upload(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """The arrays as one tensor. The copy overlaps the work that is queued already, and later work waits for it."""
        # PyTorch reuses pinned memory only after the copies that read it have ended.
        staged = torch.empty(
            (len(arrays), *arrays[0].shape), dtype=torch_dtype(arrays[0].dtype), pin_memory=True
        )
        np.stack([np.asarray(each) for each in arrays], out=staged.numpy())
        with torch.cuda.stream(self._copies):
            uploaded = staged.to(self.device, non_blocking=True)
        compute = torch.cuda.default_stream(self.device)
        compute.wait_stream(self._copies)
        uploaded.record_stream(compute)
        return uploaded

    def capture(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """Record `work` as a CUDA graph, which launches all of its kernels at once, on the same memory.

        All graphs share one pool, so each replay may overwrite the results of every other.
        """
        graph, pool = torch.cuda.CUDAGraph(), self._last_graph.pool() if self._last_graph else None
        with torch.cuda.stream(self._captures), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Reshapes launch nothing.
            # Relaxed, because the garbage collector may destroy another graph meanwhile.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                results = work()
            finally:
                graph.capture_end()
        self._last_graph = graph  # It keeps the pool alive.

        def replay() -> _Result:
            graph.replay()
            return results

        return replay

    def mark(self) -> Any:
        """An event whose `synchronize()` returns once all the work queued so far is done."""
        return torch.cuda.default_stream(self.device).record_event(torch.cuda.Event(blocking=True))


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Switch off TF32, whose ten bits of mantissa would move every scale, and all that varies between runs."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    settings: list[tuple[Any, str, Any]] = [(matmul, "allow_tf32", False), (cudnn, "allow_tf32", False)]
    if hasattr(cudnn, "conv"):  # From PyTorch 2.9 on, where reading the old names can raise.
        settings = [(matmul, "fp32_precision", "ieee"), (cudnn.conv, "fp32_precision", "ieee")]
    settings += [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    with ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN and cuBLAS take memory outside PyTorch's allocator, and report its lack in their own words."""
    signs = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "unable to find an engine")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def out_of_memory_error(cuda: CudaContext, model_name: str) -> CalibError:
    return CalibError(
        f"Even one forward pass of {model_name} does not fit in the free memory of {cuda.name}. "
        f"Close other programs that use the GPU, or give 'cpu' as {option('device')}."
    )


def is_gpu_failure(error: BaseException) -> bool:
    """Whether the GPU is at fault, and not the operator that happened to be running."""
    failed = str(error).startswith(("CUDA error", "cuDNN error")) and "NOT_SUPPORTED" not in str(error)
    return failed or is_out_of_memory(error)


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Shares the array's memory where it can, even read-only memory: no step writes to a host tensor."""
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype).numpy().dtype
