"""The kernels as functions of PyTorch tensors. Each call queues its work and returns at once."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calib.runtime.cuda.compiler import load_modules

# The most values that one call of `Kernels.count` takes.
MAX_LENGTH = 2**30

_COUNT_THREADS = 1024
# A block's fixed cost is a pass over its window, so a small tensor is better off with few blocks.
_VALUES_PER_BLOCK = 32 * _COUNT_THREADS
_BYTES_PER_EXPONENT = 2 * 1024 * 4
_SPARE_BYTES = 32 * 4
_MAX_EXPONENTS = 16
# Enough for every float16 below 512.
_FLOAT16_EXPONENTS = 24
_GRID_LIMIT = 65_535

# Each kernel's file, and its parameters in the notation of `struct`.
_SIGNATURES = {
    "count_float": ("histogram", "PIPII"),
    "count_half": ("histogram", "PIPII"),
    "count_widened": ("histogram", "PIPII"),
    "count_divided": ("histogram", "PIPIIf"),
    "count_with_epilogue": ("histogram", "PIPIIPIIff"),
    "to_planes": ("preprocess", "PQQIIIIIPP"),
}


@dataclass(frozen=True)
class Epilogue:
    """What remains to do to a layer's output, which the counting kernel does in the same pass.

    The bias, one for each channel of a (stack, batch, channels, ...) tensor, is added before the values
    are counted; the clamp comes after.
    """

    bias: Tensor | None = None
    low: float = -math.inf
    high: float = math.inf

    def biased(self, values: Tensor) -> Tensor:
        return values if self.bias is None else values + self.bias.reshape(-1, *[1] * (values.ndim - 3))

    def clamped(self, values: Tensor) -> Tensor:
        return values.clamp(self.low, self.high)


class Kernels:
    """Made and called in the GPU's context. They run on the default stream, in order with PyTorch."""

    def __init__(self, driver: Any, device: Any, *, shared_bytes: int | None = None) -> None:
        self._modules = load_modules("sm_{}{}".format(*device.compute_capability()))
        self._processors = device.multiprocessor_count
        shared_bytes = shared_bytes or device.max_shared_memory_per_block_optin
        self._exponents = (shared_bytes - _SPARE_BYTES) // _BYTES_PER_EXPONENT
        self._functions = {}
        for name, (file, parameters) in _SIGNATURES.items():
            function = self._functions[name] = self._modules[file].get_function(name).prepare(parameters)
            if file == "histogram":
                function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

    def count(
        self,
        values: Tensor,
        words: Tensor,
        *,
        weight: int = 1,
        anchor: float | None = None,
        epilogue: Epilogue | None = None,
    ) -> None:
        """Add contiguous `values`, `weight` times each, to the histogram in `words`.

        They are float32; without `anchor` or `epilogue`, float16 will do too.
        """
        length, exponents = values.numel(), min(self._exponents, _MAX_EXPONENTS)
        extras: tuple[float, ...] = ()
        if epilogue is not None:
            bias = (0, 1, 1)
            if epilogue.bias is not None:
                bias = (epilogue.bias.data_ptr(), values.shape[2], math.prod(values.shape[3:]))
            name, extras = "count_with_epilogue", (*bias, epilogue.low, epilogue.high)
        elif anchor is not None:
            name, extras = "count_divided", (anchor,)
        elif values.dtype == torch.float32:
            name = "count_float"
        elif self._exponents >= _FLOAT16_EXPONENTS:
            name, exponents = "count_half", _FLOAT16_EXPONENTS
        else:
            name = "count_widened"
        self._functions[name].prepared_call(
            (min(math.ceil(length / _VALUES_PER_BLOCK), self._processors),),
            (_COUNT_THREADS, 1, 1),
            *(values.data_ptr(), length, words.data_ptr(), weight, exponents, *extras),
            shared_size=exponents * _BYTES_PER_EXPONENT + _SPARE_BYTES,
        )

    def to_planes(self, pixels: Tensor, levels: Tensor, *, swap: bool) -> Tensor:
        """uint8 (images, height, width, channels), with any pitch, as float32 with channels first.

        `levels` is (channels, 256): what each level becomes in each channel of the result.
        """
        images, height, width, channels = pixels.shape
        if not pixels[:1, :1].is_contiguous():
            pixels = pixels.contiguous()
        planes = levels.new_empty((images, channels, height, width))
        self._functions["to_planes"].prepared_call(
            (math.ceil(width / 32), min(math.ceil(height / 8), _GRID_LIMIT), min(images, _GRID_LIMIT)),
            (32, 8, 1),
            *(pixels.data_ptr(), pixels.stride(0), pixels.stride(1), images, height, width, channels),
            *(int(swap), levels.data_ptr(), planes.data_ptr()),
        )
        return planes
