"""A method by name, and the step from its threshold to a scale."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from calib.errors import CalibError, did_you_mean
from calib.stats.histogram import INT8_MAX, Histogram
from calib.stats.methods.entropy import entropy_threshold
from calib.stats.methods.minkowski import minkowski_threshold

METHODS = ("entropy", "minmax", "percentile", "mse", "minkowski")
DEFAULT_PERCENTILE = 99.99
DEFAULT_P = 3.0

# Any range suits a tensor that is always zero, but a scale of zero can fail TensorRT's build.
_RANGE_WHEN_ALL_ZERO = 1.0
# The scale must be a normal float32, and 127 times it must be finite.
_RANGE_BOUNDS = (2.0**-119, 3.4e38)
# The entropy search holds the GIL for about half of its time, and the others for most of theirs.
_ENTROPY_THREADS = 2


@dataclass(frozen=True)
class Method:
    name: str = "entropy"
    percentile: float = DEFAULT_PERCENTILE
    p: float = DEFAULT_P

    def __post_init__(self) -> None:
        if self.name == "auto":
            raise CalibError(
                "The method 'auto' runs the model to measure its ranges, and statistics hold no model. "
                "Use `calib run MODEL DATA --from-stats FILE`, or in Python calib.calibrate(model, data).table."
            )
        if self.name not in METHODS:
            raise CalibError(
                f"There is no method '{self.name}'. Choose one of: {', '.join(METHODS)}."
                f"{did_you_mean(str(self.name), METHODS)}"
            )
        if not 1 < self.percentile <= 100:
            raise CalibError(
                f"The percentile is {self.percentile}. Give a percentage up to 100, such as 99.99."
            )
        if not 0 < self.p < math.inf:
            raise CalibError(f"p is {self.p}. Give a finite number above 0, such as 3.")

    def __str__(self) -> str:
        details = {"percentile": f" {self.percentile:g}", "minkowski": f" (p = {self.p:g})"}
        return self.name + details.get(self.name, "")

    def threshold(self, histogram: Histogram) -> float:
        """The range for a tensor: always finite and above zero."""
        if not histogram.peak:
            return _RANGE_WHEN_ALL_ZERO
        match self.name:
            case "entropy":
                return entropy_threshold(histogram)
            case "percentile":
                return _percentile_threshold(histogram, self.percentile)
            case "mse":
                return minkowski_threshold(histogram, 2)
            case "minkowski":
                return minkowski_threshold(histogram, self.p)
        return histogram.peak

    def thresholds(self, histograms: Iterable[Histogram]) -> list[float]:
        if self.name != "entropy":
            return [self.threshold(histogram) for histogram in histograms]
        with ThreadPoolExecutor(_ENTROPY_THREADS) as pool:
            return list(pool.map(self.threshold, histograms))


def scale_for(threshold: float) -> float:
    """In float32 arithmetic, as TensorRT does it."""
    return float(np.float32(np.clip(threshold, *_RANGE_BOUNDS)) / np.float32(INT8_MAX))


def _percentile_threshold(histogram: Histogram, percentile: float) -> float:
    allowed = math.floor(histogram.total * (100 - percentile) / 100 + 1e-6)
    edges, counts = histogram.tails(allowed + 1).magnitudes()
    beyond = counts.sum() - np.cumsum(counts)
    # Where the percentile falls among the zeros, every value that matters lies beyond it.
    return float(edges[np.argmax(beyond <= allowed)]) or histogram.peak
