"""TensorRT's three plugins for non-maximum suppression. Each function's keywords are its plugin's fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import calib

Array = NDArray[Any]

# The plugin's source sets this, though its README says 4,096.
EFFICIENT_CANDIDATES = 5000
CORNER, CENTER_SIZE, CORNER_SIZE, TF_CENTER = range(4)


@calib.plugin("EfficientNMS_TRT")
def efficient_nms(
    boxes: Array,
    scores: Array,
    anchors: Array | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
    **_: object,
) -> tuple[Array, Array, Array, Array]:
    """Count, boxes, scores and classes of each image's best detections, padded with zeros."""
    dtype = scores.dtype
    scores = scores.reshape(scores.shape[:3]).astype(np.float32)
    scores = _sigmoid(scores) if score_activation else scores
    boxes = boxes.reshape(*scores.shape[:2], -1, 4).astype(np.float32)
    if anchors is not None:
        anchors = anchors.reshape(len(anchors), -1, 1, 4)
        boxes = _moved(anchors, boxes) if box_coding else _ordered(anchors) + _ordered(boxes)
    boxes = _to_corners(boxes) if box_coding else boxes

    def best(image: int) -> Detections:
        passing = scores[image] >= np.float32(score_threshold)
        found = _candidates(boxes[image], scores[image], passing, background_class)[:EFFICIENT_CANDIDATES]
        return _suppress(
            found,
            lambda a, b: _iou(a, b) >= iou_threshold,
            max_output_boxes,
            across_classes=bool(class_agnostic),
        )

    count, *floats, classes = _padded([best(image) for image in range(len(scores))], max_output_boxes, 0)
    return count, floats[0].astype(dtype), floats[1].astype(dtype), classes


@calib.plugin("BatchedNMS_TRT")
def static_batched_nms(boxes: Array, scores: Array, **fields: Any) -> tuple[Array, ...]:
    """The same as the dynamic plugin, but its count is [batch], not [batch, 1]."""
    count, *detections = batched_nms(boxes, scores, **fields)
    return count[:, 0], *detections


@calib.plugin("BatchedNMSDynamic_TRT")
def batched_nms(
    boxes: Array,
    scores: Array,
    *,
    numClasses: int,
    topK: int,
    keepTopK: int,
    scoreThreshold: float,
    iouThreshold: float,
    shareLocation: int = 1,
    backgroundLabelId: int = -1,
    isNormalized: int = 1,
    clipBoxes: int = 1,
    caffeSemantics: int = 1,
    **_: object,
) -> tuple[Array, Array, Array, Array]:
    """Count, boxes, scores and classes (as floats) of each image's best detections. Padding has class -1."""
    dtype = scores.dtype
    scores = scores.reshape(len(scores), -1, numClasses).astype(np.float32)
    boxes = boxes.reshape(*scores.shape[:2], 1 if shareLocation else numClasses, 4).astype(np.float32)
    # Boxes in pixels include their last row and column; their overlaps do so only with caffeSemantics.
    box_edge = 0 if isNormalized else 1
    overlap_edge = box_edge if caffeSemantics else 0

    def best(image: int) -> Detections:
        passing = scores[image] > np.float32(scoreThreshold)
        found = _candidates(boxes[image], scores[image], passing, backgroundLabelId)
        found = found[_rank_in_class(found.classes) < topK]
        return _suppress(found, lambda a, b: _iou(a, b, box_edge, overlap_edge) > iouThreshold, keepTopK)

    count, corners, best_scores, classes = _padded(
        [best(image) for image in range(len(scores))], keepTopK, -1
    )
    corners = corners.clip(0, 1) if clipBoxes else corners
    return count, corners.astype(dtype), best_scores.astype(dtype), classes.astype(dtype)


@calib.plugin("NMS_TRT")
@calib.plugin("NMSDynamic_TRT")
def detection_output(
    *inputs: Array,
    numClasses: int,
    topK: int,
    keepTopK: int,
    confidenceThreshold: float,
    nmsThreshold: float,
    shareLocation: int = 1,
    varianceEncodedInTarget: int = 0,
    backgroundLabelId: int = -1,
    inputOrder: Sequence[int] = (0, 2, 1),
    confSigmoid: int = 0,
    isNormalized: int = 1,
    codeType: int = TF_CENTER,
    isBatchAgnostic: int = 1,
    **_: object,
) -> tuple[Array, Array]:
    """SSD's last step: [batch, 1, keepTopK, (image, class, score, x1, y1, x2, y2)], and the counts."""
    offsets, scores, priors = (inputs[position] for position in inputOrder)
    batch = len(offsets)
    offsets = offsets.reshape(batch, -1, 1 if shareLocation else numClasses, 4)
    priors = priors.reshape(-1, 2, offsets.shape[1], 1, 4)[: 1 if isBatchAgnostic else batch]
    variances = np.ones(4, np.float32) if varianceEncodedInTarget and codeType != TF_CENTER else priors[:, 1]
    count, corners, best_scores, classes = batched_nms(
        _decoded(offsets, priors[:, 0], variances, codeType),
        _sigmoid(scores) if confSigmoid else scores,
        numClasses=numClasses,
        topK=topK,
        keepTopK=keepTopK,
        scoreThreshold=confidenceThreshold,
        iouThreshold=nmsThreshold,
        shareLocation=shareLocation,
        backgroundLabelId=backgroundLabelId,
        isNormalized=isNormalized,
    )
    images = np.broadcast_to(np.arange(batch, dtype=scores.dtype)[:, None], classes.shape)
    rows = np.dstack([images, classes, best_scores, corners])
    # The plugin declares the count as float32, and writes int32 into it.
    return rows[:, None], count.reshape(batch, 1, 1, 1).view(np.float32)


@dataclass(frozen=True)
class Detections:
    """One image's boxes, best score first."""

    boxes: Array
    scores: Array
    classes: Array

    def __getitem__(self, chosen: Any) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


def _candidates(boxes: Array, scores: Array, passing: Array, background: int) -> Detections:
    """The passing pairs of box and class. `boxes` is [box, class or 1, 4], and `scores` [box, class]."""
    rows, classes = np.nonzero(passing & (np.arange(scores.shape[1]) != background))
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    found = Detections(boxes[rows, classes], scores[rows, classes], classes)
    return found[np.argsort(-found.scores, kind="stable")]


def _rank_in_class(classes: Array) -> Array:
    order = np.argsort(classes, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return ranks


def _suppress(
    found: Detections, overlaps: Callable[[Array, Array], Array], most: int, *, across_classes: bool = False
) -> Detections:
    """Keep the best box, drop its rivals that overlap it, and repeat."""
    boxes = _ordered(found.boxes)
    waiting = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < most and waiting.any():
        kept.append(best := int(waiting.argmax()))
        waiting[best] = False
        rivals = np.flatnonzero(
            waiting if across_classes else waiting & (found.classes == found.classes[best])
        )
        waiting[rivals[overlaps(boxes[best], boxes[rivals])]] = False
    return found[kept]


def _iou(box: Array, others: Array, box_edge: int = 0, overlap_edge: int = 0) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    overlap = np.where(sides >= 0, sides + overlap_edge, 0).prod(axis=1)
    areas = (box[2:] - box[:2] + box_edge).prod() + (others[:, 2:] - others[:, :2] + box_edge).prod(axis=1)
    return np.divide(overlap, areas - overlap, out=np.zeros_like(overlap), where=overlap > 0)


def _padded(images: Sequence[Detections], length: int, no_class: int) -> tuple[Array, Array, Array, Array]:
    counts = np.array([[len(found.scores)] for found in images], np.int32)
    boxes = np.zeros((len(images), length, 4), np.float32)
    scores = np.zeros((len(images), length), np.float32)
    classes = np.full((len(images), length), no_class, np.int32)
    for image, found in enumerate(images):
        filled = (image, slice(len(found.scores)))
        boxes[filled], scores[filled], classes[filled] = found.boxes, found.scores, found.classes
    return counts, boxes, scores, classes


def _decoded(offsets: Array, priors: Array, variances: Array, code_type: int) -> Array:
    """The corners of the boxes that `offsets` describe relative to the corners of `priors`."""
    if code_type == TF_CENTER:
        offsets = offsets[..., [1, 0, 3, 2]]
    offsets = offsets * variances
    sizes = priors[..., 2:] - priors[..., :2]
    if code_type == CORNER:
        return priors + offsets
    if code_type == CORNER_SIZE:
        return priors + offsets * np.tile(sizes, 2)
    if code_type in (CENTER_SIZE, TF_CENTER):
        return _to_corners(_moved(_joined(priors[..., :2] + sizes / 2, sizes), offsets))
    raise ValueError(f"codeType is {code_type}, and must be from 0 to 3")


def _moved(anchors: Array, offsets: Array) -> Array:
    """Anchors given as centre and size, shifted by a share of their size and scaled by an exponential."""
    centres, sizes = anchors[..., :2], anchors[..., 2:]
    return _joined(centres + offsets[..., :2] * sizes, np.exp(offsets[..., 2:]) * sizes)


def _to_corners(boxes: Array) -> Array:
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    return _joined(centres - sizes / 2, centres + sizes / 2)


def _ordered(boxes: Array) -> Array:
    """Any two opposite corners, as the low one and then the high one."""
    return _joined(np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:]))


def _joined(first: Array, second: Array) -> Array:
    return np.concatenate([first, second], axis=-1)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))
