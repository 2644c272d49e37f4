"""COCO's average precision: by class, by size, and with the images resampled for a bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.judge.detection.boxes import Boxes, iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# The least and the greatest area, in the image's own pixels.
ANY_SIZE = (-np.inf, np.inf)
SIZES = {"small": (0.0, 32.0**2), "medium": (32.0**2, 96.0**2), "large": (96.0**2, np.inf)}
_RECALLS = np.linspace(0, 1, 101)
MISS, HIT, IGNORED = range(3)


@dataclass(frozen=True)
class GroundTruth:
    """An image's ground truth. Boxes marked in `crowds` are ignored, whether they are found or missed."""

    boxes: Boxes
    areas: np.ndarray
    crowds: np.ndarray

    @classmethod
    def of(cls, boxes: Boxes) -> "GroundTruth":
        return cls(boxes, boxes.areas, np.zeros(len(boxes), bool))

    def counts(self, size: tuple[float, float]) -> np.ndarray:
        """Whether each object counts toward the AP of this size range."""
        return ~self.crowds & (self.areas >= size[0]) & (self.areas <= size[1])


def match(
    found: Boxes, truth: GroundTruth, iou_thresholds: np.ndarray, size: tuple[float, float] = ANY_SIZE
) -> np.ndarray:
    """MISS, HIT or IGNORED for each box, at each IoU threshold. Higher scores are matched first."""
    pairs = iou(found, truth.boxes, truth.crowds) * (found.classes[:, None] == truth.boxes.classes)
    outcomes = np.full((len(iou_thresholds), len(found)), MISS, np.int8)
    outcomes[:, (found.areas < size[0]) | (found.areas > size[1])] = IGNORED
    counts, taken = truth.counts(size), np.zeros((len(iou_thresholds), len(truth.boxes)), bool)
    for box in np.flatnonzero(pairs.max(1, initial=0) >= iou_thresholds[0]):
        free = (pairs[box] >= iou_thresholds[:, None]) & (truth.crowds | ~taken)
        # An object that counts goes before any that does not, and of equals the last, as in pycocotools.
        best = len(counts) - 1 - np.where(free, pairs[box] + counts, -1)[:, ::-1].argmax(1)
        (levels,) = np.nonzero(free.any(1))
        taken[levels, best[levels]] = True
        outcomes[levels, box] = np.where(counts[best[levels]], HIT, IGNORED)
    return outcomes


class AveragePrecision:
    """The AP of one model's detections. `classes` are those that have objects, `counts` how many."""

    def __init__(
        self, found: Sequence[Boxes], truths: Sequence[GroundTruth], size: tuple[float, float] = ANY_SIZE
    ) -> None:
        wanted = [truth.boxes.classes[truth.counts(size)] for truth in truths]
        self.classes, self._wanted, self.counts = np.unique(
            np.concatenate(wanted), return_inverse=True, return_counts=True
        )
        self._wanted_in = _images_of(wanted)
        classes = np.concatenate([each.classes for each in found])
        order = np.lexsort((-np.concatenate([each.scores for each in found]), classes))
        outcomes = [
            match(boxes, truth, IOU_THRESHOLDS, size) for boxes, truth in zip(found, truths, strict=True)
        ]
        outcomes_in_order, classes = np.hstack(outcomes).take(order, axis=1), classes[order]
        self._found_in = _images_of([each.classes for each in found])[order]
        # Precision peaks only at a hit, so misses need only be counted. Nearly all boxes miss at every threshold.
        self._at = np.flatnonzero((outcomes_in_order != MISS).any(0) & np.isin(classes, self.classes))
        self._outcomes = outcomes_in_order[:, self._at]
        self._rows = np.searchsorted(self.classes, classes[self._at])
        self._class_starts = np.searchsorted(classes, classes[self._at])
        self._first_at = np.searchsorted(self._rows, self._rows)
        self._once = np.ones(len(found), np.int64)

    def table(self, draws: np.ndarray | None = None) -> np.ndarray:
        """A row for each class and a column for each of `IOU_THRESHOLDS`.

        `draws` says how often each image counts. A class none of whose images is drawn has no row.
        """
        draws = self._once if draws is None else draws
        wanted = np.bincount(self._wanted, draws[self._wanted_in], len(self.classes))
        weights, own = draws[self._found_in], np.arange(len(self._at))
        are_hits = (self._outcomes == HIT) * weights[self._at]
        hits = _sums(are_hits, self._first_at, own)
        ignored = _sums((self._outcomes == IGNORED) * weights[self._at], self._first_at, own)
        boxes = _sums(weights, self._class_starts, self._at) - ignored
        levels, at = np.nonzero(are_hits)
        rows, hits = self._rows[at], hits[levels, at]
        steps = np.searchsorted(_RECALLS, hits / wanted[rows], "right") - 1
        best = np.zeros((len(self.classes), len(IOU_THRESHOLDS), len(_RECALLS)))
        np.maximum.at(best, (rows, levels, steps), hits / boxes[levels, at])
        return np.asarray(np.maximum.accumulate(best[wanted > 0, :, ::-1], axis=2).mean(2))


def _sums(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Along the last axis, from each start to its end, both included."""
    running = values.cumsum(-1)
    return np.asarray(running[..., ends] - running[..., starts] + values[..., starts])


def _images_of(entries: Sequence[np.ndarray]) -> np.ndarray:
    return np.repeat(np.arange(len(entries)), [len(each) for each in entries])
