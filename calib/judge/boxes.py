"""Boxes, their IoU, and non-maximum suppression."""

from dataclasses import dataclass, replace

import numpy as np

from calib.jit import compiled

_MAX_CANDIDATES = 30_000


@dataclass(frozen=True)
class Boxes:
    """Corners (left, top, right, bottom), classes and scores. Detections are sorted by descending score."""

    corners: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray | slice) -> "Boxes":
        return Boxes(self.corners[which], self.classes[which], self.scores[which])

    @property
    def areas(self) -> np.ndarray:
        return (self.corners[:, 2:] - self.corners[:, :2]).prod(1)

    def moved(self, factors: np.ndarray, offsets: np.ndarray) -> "Boxes":
        """The boxes with x and y multiplied by `factors`, then shifted by `offsets`."""
        return replace(self, corners=self.corners * np.tile(factors, 2) + np.tile(offsets, 2))

    def above(self, confidence: float) -> "Boxes":
        return self[self.scores >= np.float32(confidence)]


def from_centres(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def ranked(corners: np.ndarray, classes: np.ndarray, scores: np.ndarray, confidence: float) -> Boxes:
    """The boxes that are finite and reach `confidence`, the best first."""
    (usable,) = np.nonzero((scores >= np.float32(confidence)) & np.isfinite(corners).all(1))
    best = usable[np.argsort(-scores[usable], kind="stable")[:_MAX_CANDIDATES]]
    return Boxes(corners[best].astype(np.float64), classes[best].astype(np.int64), scores[best])


def candidates(corners: np.ndarray, scores: np.ndarray, confidence: float) -> Boxes:
    """A box for every class of every anchor that reaches `confidence`."""
    anchors, classes = np.divmod(np.flatnonzero(scores >= np.float32(confidence)), scores.shape[1])
    return ranked(corners[anchors], classes, scores[anchors, classes], confidence)


def suppress(found: Boxes, overlap: float, most: int) -> Boxes:
    """Per-class NMS at the IoU threshold `overlap`, which keeps up to `most` boxes."""
    kept = np.empty(most, np.int64)
    return found[kept[: _suppress(found.corners, found.classes, overlap, kept)]]


def iou(some: Boxes, others: Boxes, crowds: np.ndarray | bool = False) -> np.ndarray:
    """Every pair's intersection over union. As in COCO, with a crowd it is over the first box's area."""
    a, b = some.corners[:, None], others.corners[None]
    sides = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0)
    shared = sides[..., 0] * sides[..., 1]
    union = some.areas[:, None] + np.where(crowds, 0, others.areas - shared)
    return np.divide(shared, union, out=np.zeros(shared.shape), where=union > 0)


@compiled
def _suppress(corners: np.ndarray, classes: np.ndarray, overlap: float, kept: np.ndarray) -> int:
    count = 0
    for new in range(len(classes)):
        for old in kept[:count]:
            if classes[old] == classes[new]:
                a, b = corners[old], corners[new]
                shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
                union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
                if shared > overlap * union:
                    break
        else:
            kept[count] = new
            count += 1
            if count == len(kept):
                break
    return count
