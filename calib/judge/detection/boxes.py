"""Boxes, upright or rotated, their IoU, and non-maximum suppression."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

_MAX_CANDIDATES = 30_000
_CHUNK = 256
_TINY = 1e-12


@dataclass(frozen=True)
class Boxes:
    """Corners (left, top, right, bottom), classes and scores. Detections are sorted by descending score.

    `extras` are the columns that follow a detection's scores, such as keypoints. A rotated box has the upright one
    around it for corners, and in `spreads` the covariance of its area, which stays exact when the image is stretched.
    """

    corners: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    extras: np.ndarray | None = None
    spreads: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray | slice) -> "Boxes":
        extras, spreads = (None if each is None else each[which] for each in (self.extras, self.spreads))
        return Boxes(self.corners[which], self.classes[which], self.scores[which], extras, spreads)

    @property
    def centres(self) -> np.ndarray:
        return (self.corners[:, :2] + self.corners[:, 2:]) / 2

    @property
    def sizes(self) -> np.ndarray:
        return self.corners[:, 2:] - self.corners[:, :2]

    @property
    def areas(self) -> np.ndarray:
        if self.spreads is None:
            return np.asarray(self.sizes.prod(1))
        return 12 * np.sqrt(_determinants(self.spreads))

    def moved(self, factors: np.ndarray, offsets: np.ndarray) -> "Boxes":
        """The boxes with x and y multiplied by `factors`, then shifted by `offsets`."""
        spreads = None if self.spreads is None else self.spreads * np.outer(factors, factors)
        return replace(
            self, corners=self.corners * np.tile(factors, 2) + np.tile(offsets, 2), spreads=spreads
        )

    def turned(self, angles: np.ndarray) -> "Boxes":
        """Each box rotated about its centre, clockwise on the image, in radians."""
        cos, sin = np.cos(angles), np.sin(angles)
        sides = np.stack([[cos, -sin], [sin, cos]]).transpose(2, 0, 1) * self.sizes[:, None]
        corners = from_centres(np.hstack([self.centres, np.abs(sides).sum(2)]))
        return replace(self, corners=corners, spreads=sides @ sides.swapaxes(1, 2) / 12)

    def above(self, confidence: float) -> "Boxes":
        return self[self.scores >= np.float32(confidence)]


def from_centres(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def ranked(
    corners: np.ndarray,
    classes: np.ndarray,
    scores: np.ndarray,
    confidence: float,
    extras: np.ndarray | None = None,
) -> Boxes:
    """The boxes that are finite and reach `confidence`, the best first."""
    best = _best(corners, scores, confidence)
    found = Boxes(corners[best].astype(np.float64), classes[best].astype(np.int64), scores[best])
    return found if extras is None else replace(found, extras=np.nan_to_num(extras[best], posinf=0, neginf=0))


def candidates(
    corners: np.ndarray, scores: np.ndarray, confidence: float, extras: np.ndarray | None = None
) -> Boxes:
    """A box for every class of every anchor that reaches `confidence`."""
    anchors, classes = np.divmod(np.flatnonzero(scores >= np.float32(confidence)), scores.shape[1])
    best = _best(corners[anchors], scores[anchors, classes], confidence)
    anchors, classes = anchors[best], classes[best]
    more = None if extras is None else extras[anchors]
    return ranked(corners[anchors], classes, scores[anchors, classes], confidence, more)


def suppress(found: Boxes, overlap: float, most: int) -> Boxes:
    """Per-class NMS at the IoU threshold `overlap`, which keeps up to `most` boxes."""
    kept: list[int] = []
    # Most candidates score too little to be reached, so the best few are tried first.
    for start in range(0, len(found), _CHUNK):
        rest = np.arange(start, min(start + _CHUNK, len(found)))
        rest = rest[~_are_duplicates(found[np.array(kept, int)], found[rest], overlap).any(0)]
        duplicates, is_left = _are_duplicates(found[rest], found[rest], overlap), np.ones(len(rest), bool)
        for row, index in enumerate(rest.tolist()):
            if is_left[row]:
                kept.append(index)
                is_left[duplicates[row]] = False
        if len(kept) >= most:
            break
    return found[np.array(kept[:most], int)]


def iou(some: Boxes, others: Boxes, crowds: np.ndarray | bool = False) -> np.ndarray:
    """Every pair's intersection over union. As in COCO, with a crowd it is over the first box's area."""
    return _overlaps(some, np.arange(len(some))[:, None], others, np.arange(len(others)), crowds)


def likeness(some: Boxes, others: Boxes) -> np.ndarray:
    """The IoU of the pairs of one class, with half a pixel of margin, so that a box with no area is like itself."""

    def widened(boxes: Boxes) -> Boxes:
        return replace(boxes, corners=from_centres(np.hstack([boxes.centres, np.abs(boxes.sizes) + 1])))

    return np.asarray(iou(widened(some), widened(others)) * (some.classes[:, None] == others.classes))


def matched(some: Boxes, others: Boxes, least_iou: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices, in each, of the boxes that are the same detection: of one class, near in place and in score."""
    overlaps = likeness(some, others)
    gaps = np.abs(some.scores[:, None] - others.scores).clip(max=1)
    rows, columns = scipy.optimize.linear_sum_assignment(
        np.where(overlaps >= least_iou, 1 + overlaps - gaps, 0), maximize=True
    )
    are_same = overlaps[rows, columns] >= least_iou
    return rows[are_same], columns[are_same]


def _are_duplicates(some: Boxes, others: Boxes, overlap: float) -> np.ndarray:
    """Only pairs of one class are measured, which are few."""
    are_alike = some.classes[:, None] == others.classes
    rows, columns = np.nonzero(are_alike)
    are_alike[rows, columns] = _overlaps(some, rows, others, columns) > overlap
    return np.asarray(are_alike)


def _overlaps(
    some: Boxes, rows: np.ndarray, others: Boxes, columns: np.ndarray, crowds: np.ndarray | bool = False
) -> np.ndarray:
    if some.spreads is not None and others.spreads is not None:
        gaps = some.centres[rows] - others.centres[columns]
        return _probiou(gaps, some.spreads[rows], others.spreads[columns])
    a, b = ([side[which] for side in boxes.corners.T] for boxes, which in ((some, rows), (others, columns)))
    width, height = ((np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i])).clip(0) for i in range(2))
    shared = width * height
    union = some.sizes.prod(1)[rows] + np.where(crowds, 0, others.sizes.prod(1)[columns] - shared)
    return np.divide(shared, union, out=np.zeros(shared.shape), where=union > 0)


def _best(corners: np.ndarray, scores: np.ndarray, confidence: float) -> np.ndarray:
    (usable,) = np.nonzero(
        (scores >= np.float32(confidence)) & np.isfinite(corners).all(1) & np.isfinite(scores)
    )
    return usable[np.argsort(-scores[usable], kind="stable")[:_MAX_CANDIDATES]]


def _probiou(gaps: np.ndarray, some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The overlap by which Ultralytics validates rotated boxes: 1 less the Hellinger distance of two Gaussians."""
    mean, (x, y) = (some + others) / 2, np.moveaxis(gaps, -1, 0)
    apart = mean[..., 1, 1] * x**2 - 2 * mean[..., 0, 1] * x * y + mean[..., 0, 0] * y**2
    alike = np.sqrt(np.sqrt(_determinants(some) * _determinants(others)) / _determinants(mean))
    return np.asarray(1 - np.sqrt((1 - alike * np.exp(-apart.clip(0) / (8 * _determinants(mean)))).clip(0)))


def _determinants(spreads: np.ndarray) -> np.ndarray:
    return np.asarray((spreads[..., 0, 0] * spreads[..., 1, 1] - spreads[..., 0, 1] ** 2).clip(_TINY))
