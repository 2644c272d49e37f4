"""COCO's average precision: by class, by size, and with the images resampled for a bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.jit import compiled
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
    _match_greedily(
        pairs, truth.counts(size), truth.crowds, iou_thresholds, np.empty(len(truth.boxes), bool), outcomes
    )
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
        self._outcomes = np.hstack(outcomes).take(order, axis=1)
        self._found_in = _images_of([each.classes for each in found])[order]
        self._starts = np.searchsorted(classes[order], self.classes, "left")
        self._stops = np.searchsorted(classes[order], self.classes, "right")
        self._once = np.ones(len(found), np.int64)

    def table(self, draws: np.ndarray | None = None) -> np.ndarray:
        """A row for each class and a column for each of `IOU_THRESHOLDS`.

        `draws` says how often each image counts. A class none of whose images is drawn has no row.
        """
        draws = self._once if draws is None else draws
        wanted = np.bincount(self._wanted, draws[self._wanted_in], len(self.classes))
        weights, present = draws[self._found_in], np.flatnonzero(wanted)
        best = np.zeros((len(present), len(IOU_THRESHOLDS), len(_RECALLS)))
        for curves, row in zip(best, present, strict=True):
            _sweep(self._outcomes, weights, self._starts[row], self._stops[row], wanted[row], curves)
        return np.maximum.accumulate(best[..., ::-1], axis=2).mean(2)


def _images_of(entries: Sequence[np.ndarray]) -> np.ndarray:
    return np.repeat(np.arange(len(entries)), [len(each) for each in entries])


@compiled
def _match_greedily(
    pairs: np.ndarray,
    counts: np.ndarray,
    crowds: np.ndarray,
    iou_thresholds: np.ndarray,
    taken: np.ndarray,
    outcomes: np.ndarray,
) -> None:
    for level, least in enumerate(iou_thresholds):
        taken[:] = False
        for box in range(len(pairs)):
            best, best_rank = -1, 0.0
            for other, overlap in enumerate(pairs[box]):
                rank = overlap + counts[other]  # An object that counts goes before any that does not.
                if overlap >= least and rank >= best_rank and (crowds[other] or not taken[other]):
                    best, best_rank = other, rank
            if best >= 0:
                taken[best] = True
                outcomes[level, box] = HIT if counts[best] else IGNORED


@compiled
def _sweep(
    outcomes: np.ndarray, weights: np.ndarray, start: int, stop: int, wanted: float, curves: np.ndarray
) -> None:
    """Lower the threshold over one class's boxes, and note the best precision at each recall."""
    for level in range(len(outcomes)):
        hits = misses = step = 0
        for box in range(start, stop):
            if outcomes[level, box] == MISS:
                misses += weights[box]
            elif outcomes[level, box] == HIT and weights[box]:
                hits += weights[box]
                while step + 1 < len(_RECALLS) and _RECALLS[step + 1] <= hits / wanted:
                    step += 1
                curves[level, step] = max(curves[level, step], hits / (hits + misses))
