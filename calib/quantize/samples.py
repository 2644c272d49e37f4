"""Which samples the search fits on, chooses on and is judged on. Their number does not grow with the data's."""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from calib.data.batch_stream import BatchStream
from calib.data.batching import decoded
from calib.data.sample import Sample
from calib.graph.inputs import Feeds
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
# Fewer values than this may each have a unit of their own, so only equal ones are copies.
_FEWEST_LIKE_VALUES = 256


def draw(samples: Iterable[Sample], count: int) -> list[Sample]:
    """In an order in which any first few stand for all, even of a set that is sorted by class."""
    return heapq.nsmallest(count, samples, key=lambda sample: turns_of([sample.position])[0])


def extreme_positions(statistics: Statistics) -> list[int]:
    """The samples in which tensors rise furthest above their usual values. Only they show what clipping does."""
    heights: dict[int, float] = defaultdict(float)
    usual = Method("percentile", percentile=99.9)
    for name, position in statistics.extremes.items():
        if (histogram := statistics.histograms[name]).peak:
            heights[position] += math.log(histogram.peak / usual.threshold(histogram)) ** 2
    return heapq.nlargest(EXTREMES, heights, key=heights.__getitem__)


@dataclass(frozen=True)
class Split:
    """No two of the samples are copies. With too few to hold any out, `held_out` is empty."""

    held_out: Sequence[Sample]
    extremes: Sequence[Sample]
    choosing: Sequence[Sample]
    fitting: Sequence[Sample]
    copies: int

    @property
    def count(self) -> int:
        return len(self.held_out) + len(self.extremes) + len(self.choosing) + len(self.fitting)


def samples_wanted(to_fit: int, *, for_gates: bool) -> int:
    """How many to draw for `split`: more than it takes, in case some are copies."""
    return to_fit + (2 * HELD_OUT_FOR_GATES if for_gates else 4 * HELD_OUT)


def split(
    drawn: Sequence[Sample],
    extremes: Sequence[Sample],
    stream: BatchStream,
    device: Device,
    *,
    to_fit: int,
    for_gates: bool,
) -> Split:
    """A quarter is held out, or a half for gates, and a fifth is to choose on. `to_fit` changes only `fitting`."""
    originals = _Originals(stream, device)
    extremes = list(originals.among(extremes))
    known = {sample.position for sample in extremes}
    drawn, more = drawn[: (ends := samples_wanted(0, for_gates=for_gates))], drawn[ends:]
    rest = originals.among([sample for sample in drawn if sample.position not in known])
    most, share = (HELD_OUT_FOR_GATES, 2) if for_gates else (HELD_OUT, 4)
    wanted = min(most, len(drawn) // share) + TO_CHOOSE_ON
    first = list(islice(rest, wanted))
    copies = originals.copies
    count = len(first) + len(extremes) if len(first) < wanted else len(drawn) * wanted // (wanted + copies)
    rest = chain(rest, originals.among([sample for sample in more if sample.position not in known]))
    # In a small set most samples are extreme in some tensor, so few can be spared for that.
    spared = max(1, count // 8)
    extremes, first = extremes[:spared], first + extremes[spared:]
    held = min(most, count // share, len(first))
    chosen = held + min(TO_CHOOSE_ON - len(extremes), math.ceil(count / 5))
    fitting = first[chosen:] + list(islice(rest, max(0, to_fit - len(first[chosen:]))))
    return Split(first[:held], extremes, first[held:chosen], fitting, copies)


class _Originals:
    """Frames from a fixed camera repeat, and a model that was fitted to one frame does well on its copies."""

    def __init__(self, stream: BatchStream, device: Device) -> None:
        self._stream, self._device = stream, device
        self._seen: dict[bytes, list[np.ndarray]] = {}
        self.copies = 0

    def among(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for found in self._device.map(self._sketched, samples):
            for sample, (exact, sketch) in found:
                others = self._seen.setdefault(exact, [])
                if any(_is_copy(sketch, other) for other in others):
                    self.copies += 1
                else:
                    others.append(sketch)
                    yield sample

    def _sketched(self, sample: Sample) -> list[tuple[Sample, tuple[bytes, np.ndarray]]]:
        """Nothing for a bad sample that is to be skipped, of which the pass over the data has told."""
        rows = decoded([sample], self._stream.feeder, (lambda _: None) if self._stream.skip_bad else None)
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


def _is_copy(sketch: np.ndarray, other: np.ndarray) -> bool:
    return bool(np.abs(sketch - other).max() <= _COPY_TOLERANCE * np.ptp(sketch))
