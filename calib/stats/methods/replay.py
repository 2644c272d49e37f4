"""TensorRT's own histogram, whose range is set by the first batch and doubles when a later one outgrows it."""

from dataclasses import dataclass, field

import numpy as np

from calib.stats.histogram import Counts, Histogram
from calib.stats.methods.entropy import BINS, folded, least_divergent


@dataclass(frozen=True, eq=False)
class Replay:
    """2,048 equal bins of |x| over [0, `span`]. The span is 0 until a batch has held something but zeros."""

    span: float = 0.0
    counts: Counts = field(default_factory=lambda: np.zeros(BINS, np.int64), repr=False)

    def grown(self, peak: float) -> "Replay":
        """Ready for a batch whose largest magnitude is `peak`."""
        span, counts = self.span or peak, self.counts
        while peak > span:
            span, counts = 2 * span, np.pad(counts.reshape(-1, 2).sum(axis=1), (0, BINS // 2))
        return Replay(span, counts)

    @property
    def anchor(self) -> float:
        """What to divide a batch by, so that its histogram folds exactly into these bins."""
        return min(self.span, float(np.finfo(np.float32).max)) or 1.0

    def added(self, anchored: Histogram) -> "Replay":
        return Replay(self.span, self.counts + folded(anchored, 1))

    def threshold(self) -> float:
        return least_divergent(self.counts, self.span)
