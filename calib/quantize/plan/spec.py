"""How one tensor is quantized: a number format, a granularity and scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError
from calib.graph.patterns.attention import Kernels
from calib.graph.weights import channel_peaks
from calib.table.scale import LEVELS

# The least positive float16, so that a scale stays positive in either type.
SCALE_FLOOR = 2.0**-24


@dataclass(frozen=True)
class NumberFormat:
    """A symmetric format, with its zero point at zero."""

    name: str
    dtype: ir.DataType
    # The value that the end of a range is mapped to.
    largest: float
    # The nearest values that it can hold.
    round: Callable[[np.ndarray], np.ndarray]
    # Whether its steps are all alike. Only then does a narrower range buy precision.
    is_uniform: bool
    # The first opset whose Q/DQ nodes take it with per-channel scales.
    opset: int
    attention: Kernels
    # The most elements in a convolution kernel that TensorRT runs in it, by the release notes of 11.0.
    largest_kernel: float = math.inf

    def __str__(self) -> str:
        return self.name.upper()


def _round_to_int8(values: np.ndarray) -> np.ndarray:
    rounded = np.rint(values)
    return np.clip(rounded, -128, 127, out=rounded)


def _round_to_fp8(values: np.ndarray) -> np.ndarray:
    """E4M3 has eight steps from one power of two to the next, and none finer than 2**-9."""
    steps = np.ldexp(np.float32(1), np.maximum(np.frexp(values)[1] - 4, -9))
    return np.clip(np.rint(values / steps) * steps, -448, 448)


INT8 = NumberFormat("int8", ir.DataType.INT8, LEVELS, _round_to_int8, True, 13, Kernels((16, 32, 64), 512))
FP8 = NumberFormat(
    "fp8", ir.DataType.FLOAT8E4M3FN, 448, _round_to_fp8, False, 19, Kernels(range(16, 257, 16)), 32
)
FORMATS = {each.name: each for each in (INT8, FP8)}


def number_format(name: str) -> NumberFormat:
    if (found := FORMATS.get(str(name).lower())) is None:
        raise CalibError(f"There is no precision '{name}'. Choose {' or '.join(FORMATS)}.")
    return found


@dataclass(frozen=True, eq=False)
class Spec:
    """One scale for the whole tensor, or with an `axis` one for each channel along it.

    Edges that hold the very same spec share their scale, and an algorithm that moves it moves it for all.
    """

    format: NumberFormat
    scales: np.ndarray
    axis: int | None = None

    @classmethod
    def for_range(cls, format: NumberFormat, range_: float) -> "Spec":
        return cls(format, np.array(range_ / format.largest, np.float32))

    @classmethod
    def for_weights(cls, format: NumberFormat, weights: np.ndarray, axis: int) -> "Spec":
        """The scales that just hold each channel."""
        return cls(format, scales_for(format, channel_peaks(weights, axis)), axis)

    @property
    def range(self) -> float:
        """The largest magnitude that is not clipped."""
        return float(self.scales.max()) * self.format.largest

    def fake_quantize(self, array: np.ndarray) -> np.ndarray:
        """What a Q/DQ pair with this spec makes of `array`."""
        shape = [-1 if axis == self.axis else 1 for axis in range(array.ndim)]
        scales = self.scales.reshape(shape)
        return self.format.round(array / scales) * scales


def scales_for(format: NumberFormat, peaks: np.ndarray) -> np.ndarray:
    return np.maximum(peaks / np.float32(format.largest), np.float32(SCALE_FLOOR))
