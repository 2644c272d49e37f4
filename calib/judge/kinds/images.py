"""An output that is the input picture again, restored, enlarged or retouched. It is judged by PSNR."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from calib.judge.judge import Change, Check, Figure, Hearing, Judge, Judgement, Limits
from calib.judge.noise import Spread, decibels, energy
from calib.judge.pair import Pair

# The mean squared error over the squared peak: a PSNR of 40 and of 34 dB.
_ERROR = Limits(1e-4, 4e-4)
# A dark or a flat picture has a high PSNR whatever becomes of it.
_NOISE = Limits(0.02, 0.1)
_PEAKS = (1, 2, 255)
_GRID = 8
_RESEMBLANCE = 0.8


def images(hearing: Hearing) -> Iterator[Judge]:
    for name in hearing.outputs if hearing.rules.task == "auto" else ():
        arrays = hearing.arrays(name)
        if _resemble_the_inputs(arrays, hearing.examples):
            extent = float(max(each.max() for each in arrays)) - min(
                0, *(float(each.min()) for each in arrays)
            )
            peak = min(_PEAKS, key=lambda each: abs(math.log(each / extent)))
            yield Images((name,), extent if extent > 2 * peak else peak)


@dataclass
class Images(Judge):
    outputs: tuple[str, ...]
    peak: float
    kind = "images"
    task = "image"
    _errors: list[float] = field(init=False, default_factory=list)
    _spread: Spread = field(init=False, default_factory=Spread)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        return [(self._error(pair), _ERROR.good)]

    def add(self, pair: Pair) -> float:
        self._spread.add(*(each.reshape(-1, 1) for each in self._both(pair)))
        self._errors.append(self._error(pair))
        return self._errors[-1]

    def change(self, pair: Pair) -> Change:
        fp32, quantized = (_planes(each) for each in self._both(pair))
        drawn = None if fp32 is None or quantized is None else (fp32, quantized)
        return Change(pair.sample, f"PSNR {decibels(self._error(pair)):.1f} dB", images=drawn)

    def judgement(self, detailed: bool) -> Judgement:
        error, ratio = float(np.mean(self._errors)), self._spread.ratio
        checks = [
            Check(error, _ERROR, f"Against the float model's images, the PSNR is {decibels(error):.1f} dB."),
            Check(ratio, _NOISE, f"Less their offset, the images have an SQNR of {decibels(ratio):.1f} dB."),
        ]
        figures = [
            Figure("sqnr_db", "SQNR", decibels(ratio), "decibels"),
            Figure("psnr_db", "PSNR against FP32", decibels(error), "decibels"),
            Figure("psnr_min_db", "Worst sample's PSNR", decibels(max(self._errors)), "decibels"),
        ]
        return Judgement(checks, figures)

    def _both(self, pair: Pair) -> list[np.ndarray]:
        return [each.astype(np.float32, copy=False) for each in pair.both(self.outputs[0])]

    def _error(self, pair: Pair) -> float:
        fp32, quantized = self._both(pair)
        return energy(quantized - fp32) / max(1, fp32.size) / self.peak**2


def _resemble_the_inputs(arrays: Sequence[np.ndarray], examples: Sequence[Pair]) -> bool:
    both = []
    for array, pair in zip(arrays, examples, strict=True):
        given, made = _planes(max(pair.feeds.values(), key=np.size)), _planes(array)
        if given is None or made is None or len(made) < len(given):
            return False
        both.append([_coarse(given), _coarse(made)])
    inputs, outputs = np.hstack(both)
    return bool(inputs.std() and outputs.std() and np.corrcoef(inputs, outputs)[0, 1] > _RESEMBLANCE)


def _planes(array: np.ndarray) -> np.ndarray | None:
    """One sample's tensor as [channels, height, width], if it can be a picture."""
    if array.ndim != 4 or not (array.dtype.kind == "f" or array.dtype == np.uint8):
        return None
    planes = array[0] if array.shape[1] in (1, 3) else np.moveaxis(array[0], -1, 0)
    return planes if len(planes) in (1, 3) and min(planes.shape[1:]) >= _GRID else None


def _coarse(planes: np.ndarray) -> np.ndarray:
    """The mean brightness in each cell of a grid, which is the same at any size."""
    bands = np.array_split(planes.mean(0), _GRID)
    return np.array([cell.mean() for band in bands for cell in np.array_split(band, _GRID, axis=1)])
