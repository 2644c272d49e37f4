"""What single samples did, which a histogram forgets: which reached each extreme, and how they differ.

Like histograms, summaries join in any order to the same result.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.graph.outline import Tensor
from calib.stats.histogram import Histogram

# A sample's levels in a tensor: how far it reaches above and below zero, and its mean magnitude.
# A NaN or an infinity makes the levels that it touches infinite.
LEVELS = ABOVE, BELOW, MEAN = range(3)
# An image's tones in a channel: its mean, its mean distance from that, and the mean step between neighbours.
TONES = BRIGHTNESS, CONTRAST, DETAIL = range(3)
CHANNELS = 3
KEPT = 256

_ROWS_OF_AN_IMAGE = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Summaries:
    """Of the `tensors` that were counted directly, and not derived from others.

    `reach` and `holders` are [tensor, side]: how far any sample went above and below zero, and the first that did.
    The others have a row for each of up to `KEPT` samples, spread over the data: `levels` is [sample, tensor, level],
    and `tones` is [sample, channel, tone], with NaN for a channel that the input lacks.
    """

    tensors: tuple[str, ...]
    reach: NDArray[np.float32]
    holders: NDArray[np.int64]
    positions: NDArray[np.int64]
    levels: NDArray[np.float32]
    tones: NDArray[np.float32]

    @classmethod
    def of(
        cls, tensors: tuple[str, ...], positions: ArrayLike, levels: NDArray[Any], tones: NDArray[Any] | None
    ) -> "Summaries":
        """From a row for each of a few samples."""
        places = np.asarray(positions, np.int64)
        padded = np.full((len(places), CHANNELS, len(TONES)), np.nan, np.float32)
        if tones is not None:
            padded[:, : tones.shape[1]] = tones
        return cls(tensors, *_farthest(levels[..., :MEAN], places[:, None, None]), places, levels, padded)

    def extremes(self, tensors: Iterable[Tensor], histograms: Mapping[str, Histogram]) -> dict[str, int]:
        """The holder of each tensor's largest magnitude. A derived tensor has that of its source."""
        holders = dict(zip(self.tensors, self.holders.tolist(), strict=True))

        def first_to_reach(places: Iterable[tuple[str, int]]) -> int:
            return min((-_reach(histograms[name], side), holders[name][side]) for name, side in places)[1]

        found = {}
        for tensor in tensors:
            if tensor.name not in holders:
                holders[tensor.name] = [
                    first_to_reach((source, side) for source in tensor.inputs) for side in (ABOVE, BELOW)
                ]
            found[tensor.name] = first_to_reach((tensor.name, side) for side in (ABOVE, BELOW))
        return found


def joined(parts: Sequence[Summaries]) -> Summaries:
    """One or more summaries of the same tensors, and of different samples."""
    reach = _farthest(np.stack([part.reach for part in parts]), np.stack([part.holders for part in parts]))
    positions = np.concatenate([part.positions for part in parts])
    levels = np.concatenate([part.levels for part in parts])
    tones = np.concatenate([part.tones for part in parts])
    # Two data sets have positions in common, and their order of joining must not show.
    turns = turns_of(positions).tolist()
    kept = sorted(range(len(turns)), key=lambda row: (turns[row], levels[row].tobytes()))[:KEPT]
    return Summaries(parts[0].tensors, *reach, positions[kept], levels[kept], tones[kept])


def turns_of(positions: ArrayLike) -> NDArray[np.uint64]:
    """However many samples there prove to be, those with the lowest turns are spread evenly over them."""
    return (np.asarray(positions, np.uint64) + np.uint64(1)) * _GOLDEN_RATIO


def tones_of(inputs: Iterable[Any]) -> list[Any] | None:
    """Each tone, as [image, channel], of the first input that is a batch of images, in NumPy or PyTorch."""
    for images in inputs:
        if images.ndim == 4 and {images.shape[1], images.shape[3]} & {1, CHANNELS}:
            planes = images if images.shape[1] in (1, CHANNELS) else images.swapaxes(1, 3).swapaxes(2, 3)
            if min(planes.shape[2:]) > 1:
                rows = planes[:, :, :: max(planes.shape[2] // _ROWS_OF_AN_IMAGE, 1)] * 1.0
                brightness = rows.mean((2, 3))
                contrast = abs(rows - brightness[..., None, None]).mean((2, 3))
                return [brightness, contrast, abs(rows[..., 1:] - rows[..., :-1]).mean((2, 3))]
    return None


def _farthest(reach: NDArray[Any], holders: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Along the first axis, with a tie going to the lowest position."""
    farthest = reach.max(axis=0)
    return farthest, np.where(reach == farthest, holders, np.iinfo(np.int64).max).min(axis=0)


def _reach(histogram: Histogram, side: int) -> float:
    infinities = (histogram.positive_infinities, histogram.negative_infinities)[side]
    return inf if infinities or histogram.nans else max((histogram.maximum, -histogram.minimum)[side], 0.0)
