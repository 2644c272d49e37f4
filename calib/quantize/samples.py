"""Which samples the search fits on, chooses on and is judged on. Their number does not grow with the data's."""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from calib.data.batching import decoded
from calib.data.dataset import Dataset
from calib.data.sample import Sample
from calib.graph.inputs import Feeds
from calib.quantize.steps.probe import PROBE_SAMPLES
from calib.runtime.device import Device
from calib.stats.methods.method import Method
from calib.stats.statistics import Statistics
from calib.stats.summaries import turns_of

HELD_OUT, TO_CHOOSE_ON = 64, 48
# A gate is on a share of the samples, which takes many more to measure than a grade does.
HELD_OUT_FOR_GATES = 2000
EXTREMES = 8
# Two inputs are copies if no part of them differs by more than this share of their contrast.
_COPY_TOLERANCE = 0.05
# A large input is compared by the means of so many parts, in which a sensor's noise cancels.
_PARTS = 4096
# Comparing so few of them first rules out nearly all that are no copies.
_FIRST_PARTS = 16
# Fewer values than this may each have a unit of their own, so only equal ones are copies.
_FEWEST_LIKE_VALUES = 256


@dataclass(frozen=True)
class Quota:
    """How many samples a job may use. Only steps that change weights need any `to_fit`."""

    to_fit: int
    has_gates: bool

    @property
    def held_out_share(self) -> float:
        return 1 / 2 if self.has_gates else 1 / 4

    @property
    def pool(self) -> int:
        """Those that are divided up. The samples `to_fit` come on top, so that they change no other part."""
        return round((HELD_OUT_FOR_GATES if self.has_gates else HELD_OUT) / self.held_out_share)

    @property
    def total(self) -> int:
        return self.pool + self.to_fit


@dataclass(frozen=True)
class Split:
    """No two of the samples are copies. With too few to hold any out, `held_out` is empty."""

    held_out: Sequence[Sample]
    extremes: Sequence[Sample]
    choosing: Sequence[Sample]
    # To choose on too where nothing is fitted, and otherwise to fit on, with the `extra` ones.
    spare: Sequence[Sample]
    extra: Sequence[Sample]
    copies: int

    @property
    def fitting(self) -> list[Sample]:
        return [*self.spare, *self.extra]

    @property
    def compared(self) -> list[Sample]:
        """Those on which candidates are compared. Methods are tried on the first few, so few of those are extreme."""
        half = PROBE_SAMPLES // 2
        first = [*self.extremes[:half], *self.choosing[: 3 * half]]
        return [*first, *self.extremes[half:], *self.choosing[3 * half :], *self.spare][:TO_CHOOSE_ON]

    @property
    def probed(self) -> list[Sample]:
        """The most extreme samples, and as many ordinary ones."""
        half = PROBE_SAMPLES // 2
        return self.compared[:half] + self.compared[half:][-half:]

    @property
    def count(self) -> int:
        return len(self.held_out) + len(self.extremes) + len(self.choosing) + len(self.fitting)


def draw(samples: Iterable[Sample], count: int) -> list[Sample]:
    """In an order in which any first few stand for all, even of a set that is sorted by class."""
    return heapq.nsmallest(count, samples, key=lambda sample: turns_of([sample.position])[0])


def split(
    samples: Iterable[Sample], statistics: Statistics, quota: Quota, dataset: Dataset, device: Device
) -> Split:
    """Of a small set, a quarter is held out, or a half for gates, and a fifth is to choose on."""
    drawn, reaching = _draw_with_extremes(samples, quota.total, _extreme_positions(statistics))
    pool, extra = drawn[: quota.pool], drawn[quota.pool :]
    originals = _Originals(dataset, device)
    extremes = list(originals.among(reaching))
    # Telling copies apart means decoding, so no more is taken from the pool than may be needed.
    fresh = originals.among(pool)
    taken = list(islice(fresh, int(len(pool) * quota.held_out_share) + TO_CHOOSE_ON))
    count, copies = max(1, round(len(pool) * originals.share)), originals.copies

    # In a small set most samples are extreme in some tensor, so few can be set aside for that.
    most_extremes = max(1, count // 8)
    extremes, rest = extremes[:most_extremes], iter(taken + extremes[most_extremes:])
    held_out = list(islice(rest, int(count * quota.held_out_share)))
    choosing = list(islice(rest, min(TO_CHOOSE_ON - len(extremes), math.ceil(count / 5))))
    spare = list(rest)
    more = islice(chain(fresh, originals.among(extra)), max(0, quota.to_fit - len(spare)))
    return Split(held_out, extremes, choosing, spare, list(more), copies)


def _extreme_positions(statistics: Statistics) -> list[int]:
    """The samples in which tensors rise furthest above their usual values. Only they show what clipping does."""
    heights: dict[int, float] = defaultdict(float)
    usual = Method("percentile", percentile=99.9)
    for name, position in statistics.extremes.items():
        if (histogram := statistics.histograms[name]).peak:
            heights[position] += math.log(histogram.peak / usual.threshold(histogram)) ** 2
    return heapq.nlargest(EXTREMES, heights, key=heights.__getitem__)


def _draw_with_extremes(
    samples: Iterable[Sample], count: int, positions: Sequence[int]
) -> tuple[list[Sample], list[Sample]]:
    """The drawn samples and those at `positions`, in one pass, since a pipe allows no more."""
    found: dict[int, Sample] = {}

    def noted(sample: Sample) -> Sample:
        if sample.position in positions:
            found[sample.position] = sample
        return sample

    drawn = draw(map(noted, samples), count)
    return drawn, [found[position] for position in positions if position in found]


class _Originals:
    """Frames from a fixed camera repeat, and a model that was fitted to one frame does well on its copies."""

    def __init__(self, dataset: Dataset, device: Device) -> None:
        self._dataset, self._device = dataset, device
        self._positions: set[int] = set()
        self._sketches: dict[bytes, _Sketches] = defaultdict(_Sketches)
        self.copies = 0

    @property
    def share(self) -> float:
        """Of the samples that were looked at so far."""
        return 1 - self.copies / max(1, len(self._positions))

    def among(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Those that are like none before them, in this call or an earlier one."""
        for found in self._device.map(self._sketched, samples):
            for sample, (exact, sketch) in found:
                if sample.position in self._positions:
                    continue
                self._positions.add(sample.position)
                if self._sketches[exact].has_copy_of(sketch):
                    self.copies += 1
                else:
                    self._sketches[exact].add(sketch)
                    yield sample

    def _sketched(self, sample: Sample) -> list[tuple[Sample, tuple[bytes, np.ndarray]]]:
        """Nothing for a bad sample that is to be skipped, of which the pass over the data has told."""
        rows = decoded([sample], self._dataset.feeder, (lambda _: None) if self._dataset.skip_bad else None)
        return [(sample, _sketch(row.feeds)) for row in rows]


def _sketch(feeds: Feeds) -> tuple[bytes, np.ndarray]:
    """A digest of what copies share exactly, and the means of the largest input's parts, which they nearly do."""
    largest = max(feeds.values(), key=lambda array: array.size)
    is_signal = largest.size >= _FEWEST_LIKE_VALUES and (
        largest.dtype.kind == "f" or largest.dtype == np.uint8
    )
    digest = hashlib.sha256()
    for array in feeds.values():
        digest.update(str(array.shape).encode() if is_signal and array is largest else array.tobytes())
    if not is_signal:
        return digest.digest(), np.zeros(1)
    length = max(1, largest.size // _PARTS)
    parts = largest.ravel()[: largest.size // length * length].reshape(-1, length)
    return digest.digest(), parts.mean(1, dtype=np.float32)


class _Sketches:
    """The sketches of samples that share a digest."""

    def __init__(self) -> None:
        self._all: list[np.ndarray] = []
        self._first_parts = np.empty((0, _FIRST_PARTS), np.float32)

    def add(self, sketch: np.ndarray) -> None:
        self._all.append(sketch)
        self._first_parts = np.vstack([self._first_parts, _spread(sketch)])

    def has_copy_of(self, sketch: np.ndarray) -> bool:
        tolerance = _COPY_TOLERANCE * np.ptp(sketch)
        near = np.flatnonzero(np.abs(self._first_parts - _spread(sketch)).max(1) <= tolerance)
        return any(np.abs(self._all[index] - sketch).max() <= tolerance for index in near)


def _spread(sketch: np.ndarray) -> np.ndarray:
    return np.asarray(sketch[np.linspace(0, len(sketch) - 1, _FIRST_PARTS).astype(int)])
