"""Opens the GPU, or says why it cannot be used. PyTorch is imported only once a GPU has been found."""

import ctypes
import sys
from functools import cache
from threading import Thread
from typing import TYPE_CHECKING

from calib.errors import CalibError, require
from calib.runtime.cuda.compiler import find_nvcc

if TYPE_CHECKING:
    from calib.runtime.cuda.context import CudaContext


DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def open_context() -> "CudaContext":
    driver = require("pycuda.driver", extra="cuda", purpose="The GPU")
    try:
        driver.init()
    except driver.Error as error:
        raise CalibError(
            f"No CUDA GPU was found ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        ) from error
    find_nvcc()
    if "torch" not in sys.modules:
        Thread(target=_create_context, daemon=True).start()
    torch = require("torch", extra="cuda", purpose="The GPU")
    if not torch.cuda.is_available():
        raise CalibError(
            f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of it that suits the driver."
        )
    from calib.runtime.cuda.context import CudaContext
    from calib.runtime.cuda.histogram import self_test

    try:
        cuda = CudaContext(driver)
        self_test(cuda)
    except (RuntimeError, driver.Error) as error:
        raise CalibError(
            f"The GPU cannot be used ({str(error).splitlines()[0]}). "
            "Check that it has free memory, and that this build of PyTorch supports it."
        ) from error
    return cuda


def _create_context() -> None:
    """On the first GPU, while PyTorch loads. PyCUDA's own call would hold the GIL."""
    ctypes.CDLL(DRIVER_LIBRARY).cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
