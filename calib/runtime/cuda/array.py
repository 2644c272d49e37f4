"""A tensor on the GPU that NumPy code can work on, so that each algorithm is written once for both devices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from calib.runtime.cuda.context import CudaContext, as_tensor, numpy_dtype, torch_dtype


def _extreme(
    reduce: Callable[..., Tensor],
    bound: str,
    x: Tensor,
    axis: Any,
    *,
    initial: Any = None,
    keepdims: bool = False,
) -> Tensor:
    if not x.numel():  # PyTorch has no `initial`, and refuses to reduce nothing.
        return x.sum(axis, keepdims) + initial
    found = reduce(x, axis, keepdims)
    return found if initial is None else found.clamp(**{bound: initial})


# NumPy's functions and methods that run on the GPU, by name. Most have the same name in PyTorch.
_AS_IN_TORCH = (
    "add clip concatenate divide einsum frexp matmul multiply negative square stack subtract sum swapaxes"
)
_ON_GPU: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _AS_IN_TORCH.split()} | {
    "absolute": torch.abs,
    "astype": lambda x, dtype, copy=True: x.to(torch_dtype(dtype), copy=copy),
    "ldexp": lambda x, powers: x * torch.exp2(powers),
    "max": partial(_extreme, torch.amax, "min"),
    "maximum": lambda x, least: x.clamp(min=least),
    "min": partial(_extreme, torch.amin, "max"),
    "reshape": Tensor.reshape,
    "rint": torch.round,
    "take": lambda x, indices, axis: x[(slice(None),) * axis + (indices,)],
    "take_along_axis": torch.take_along_dim,
    "vdot": lambda a, b: (a * b).sum(),
}


class GpuArray(NDArrayOperatorsMixin):
    """Indexing and the functions above run on the GPU, and upload any NumPy arrays that they are given.

    All else runs in NumPy, on a downloaded copy.
    """

    def __init__(self, cuda: CudaContext, tensor: Tensor) -> None:
        self._cuda, self.tensor = cuda, tensor
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.dtype, self.nbytes = numpy_dtype(tensor.dtype), tensor.nbytes

    @property
    def T(self) -> "GpuArray":
        return GpuArray(self._cuda, self.tensor.permute(*reversed(range(self.ndim))))

    def __len__(self) -> int:
        return self.shape[0]

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        return self.apply(Tensor.__getitem__, self, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.apply(Tensor.__setitem__, self, index, values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (
            partial(self.apply, _ON_GPU[name], self) if name in _ON_GPU else getattr(np.asarray(self), name)
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        with self._cuda.active():
            return np.asarray(
                self.tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy(), dtype
            )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            (options["out"],) = options["out"]
        return self.__array_function__(
            getattr(ufunc, method) if method != "__call__" else ufunc, (), inputs, options
        )

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: dict[str, Any]) -> Any:
        if function.__name__ in _ON_GPU:
            return self.apply(_ON_GPU[function.__name__], *inputs, **options)
        return function(*_converted(inputs, np.asarray), **options)

    def apply(self, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """Call a function of PyTorch's on arrays."""
        with self._cuda.active():
            upload = partial(tensor_of, self._cuda)
            options = {name: _converted(each, upload) for name, each in options.items()}
            results = function(*_converted(inputs, upload), **options)
        return _converted(results, partial(GpuArray, self._cuda))


def tensor_of(cuda: CudaContext, array: Any) -> Tensor:
    """An array of either kind, on the GPU."""
    if isinstance(array, GpuArray):
        return array.tensor
    return as_tensor(np.asarray(array)).to(cuda.device, non_blocking=True)


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """`value` with each array in it converted."""
    if isinstance(value, tuple | list):
        return tuple(_converted(each, convert) for each in value)
    return convert(value) if isinstance(value, GpuArray | np.ndarray | np.floating | Tensor) else value
