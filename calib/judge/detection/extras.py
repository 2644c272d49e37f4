"""What a detection carries beside its box: a mask, keypoints, an angle, or numbers of unknown meaning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.data.configs.ultralytics import Stated
from calib.graph.inputs import Feeds
from calib.judge.detection.boxes import Boxes
from calib.judge.detection.layout import are_probabilities
from calib.judge.judge import Limits
from calib.judge.pair import Pair

# The scale of COCO's object keypoint similarity for a wrist, which is a joint of middling precision.
_KEYPOINT_SCALE = 0.125
# The turn, in radians, at which an angle is mostly wrong.
_ANGLE_SCALE = 0.25


@dataclass(frozen=True)
class Extras:
    """Numbers of unknown meaning. `limits` are for the mean of `errors`."""

    key = "extras"
    title = "Other columns' similarity"
    limits = Limits(0.01, 0.05)

    @property
    def reads(self) -> tuple[str, ...]:
        return ()

    def placed(self, boxes: Boxes) -> Boxes:
        return boxes

    def errors(self, pair: Pair, fp32: Boxes, quantized: Boxes) -> np.ndarray:
        """From 0 to 1, for each detection that both models made."""
        before, after = _columns(fp32), _columns(quantized)
        return np.asarray(
            np.minimum(np.square(after - before).sum(1) / (np.square(before).sum(1) + 1e-12), 1)
        )


@dataclass(frozen=True)
class Masks(Extras):
    """The columns weigh the `prototypes`, and the sum is cut to the box."""

    prototypes: str
    key = "mask_iou"
    title = "Mask IoU against FP32"
    limits = Limits(0.06, 0.15)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.prototypes,)

    def errors(self, pair: Pair, fp32: Boxes, quantized: Boxes) -> np.ndarray:
        sides = pair.both(self.prototypes)
        rows, columns = sides[0].shape[2:]
        cells = fp32.corners * np.tile(np.divide((columns, rows), pair.geometry.canvas[::-1]), 2)
        windows = (
            np.hstack([np.floor(cells[:, :2]), np.ceil(cells[:, 2:])]).clip(0, max(rows, columns)).astype(int)
        )
        errors = np.zeros(len(fp32))
        for row, (left, top, right, bottom) in enumerate(windows):
            before, after = (
                np.tensordot(_columns(boxes)[row], planes[0, :, top:bottom, left:right], 1) > 0
                for boxes, planes in zip((fp32, quantized), sides, strict=True)
            )
            errors[row] = (before ^ after).sum() / max(1, (before | after).sum())
        return errors


@dataclass(frozen=True)
class Keypoints(Extras):
    """Each has `width` values: an x, a y, and perhaps how likely it is to be visible."""

    width: int
    key = "keypoint_similarity"
    title = "Keypoints' OKS against FP32"
    limits = Limits(0.04, 0.12)

    def errors(self, pair: Pair, fp32: Boxes, quantized: Boxes) -> np.ndarray:
        before, after = (
            _columns(each).reshape(len(each), _columns(each).shape[1] // self.width, self.width)
            for each in (fp32, quantized)
        )
        moves = np.square(after[..., :2] - before[..., :2]).sum(2)
        errors = -np.expm1(-moves / (2 * _KEYPOINT_SCALE**2 * fp32.areas.clip(1)[:, None]))
        if self.width < 3:
            return np.asarray(errors.mean(1))
        seen = before[..., 2].clip(0, 1)
        misses = seen * errors + np.square(after[..., 2] - seen).clip(max=1)
        return np.asarray(np.minimum(misses.sum(1) / seen.sum(1).clip(1), 1))


@dataclass(frozen=True)
class Angles(Extras):
    key = "angle_similarity"
    title = "Angles' similarity to FP32"
    limits = Limits(0.04, 0.12)

    def placed(self, boxes: Boxes) -> Boxes:
        return boxes.turned(_columns(boxes)[:, 0])

    def errors(self, pair: Pair, fp32: Boxes, quantized: Boxes) -> np.ndarray:
        """A quarter turn with the sides swapped is the same box, and the overlap sees one without the swap."""
        turns = np.sin(2 * (_columns(quantized) - _columns(fp32))[:, 0]) / 2
        return np.asarray(-np.expm1(-np.square(turns / _ANGLE_SCALE) / 2))


def recognise(
    found: Sequence[Boxes], outputs: Feeds, stated: Stated | None, task: str | None
) -> Extras | None:
    """From the float model's boxes in a few samples, and the `task` that the model's metadata names."""
    if found[0].extras is None or not (width := found[0].extras.shape[1]):
        return None
    columns = np.concatenate([_columns(each) for each in found])
    if prototypes := _prototypes(outputs, width):
        return Masks(prototypes)
    if width == 1 and (task == "obb" or (task is None and (np.abs(columns) <= np.pi).all())):
        return Angles()
    if stated and stated.kpt_shape and width == stated.kpt_shape[0] * stated.kpt_shape[1]:
        return Keypoints(stated.kpt_shape[1])
    corners = np.concatenate([each.corners for each in found])
    for each in (3, 2):
        if (
            len(columns)
            and not width % each
            and _are_keypoints(columns.reshape(len(columns), -1, each), corners)
        ):
            return Keypoints(each)
    return Extras()


def _prototypes(outputs: Feeds, width: int) -> str | None:
    return next(
        (name for name, array in outputs.items() if array.ndim == 4 and array.shape[1] == width), None
    )


def _are_keypoints(points: np.ndarray, corners: np.ndarray) -> bool:
    """Whether most lie in or near their boxes."""
    reach = (corners[:, 2:] - corners[:, :2])[:, None] / 2
    are_near = (points[..., :2] >= corners[:, None, :2] - reach) & (
        points[..., :2] <= corners[:, None, 2:] + reach
    )
    return bool(are_near.all(2).mean() > 0.75 and are_probabilities(points[..., 2:]).all())


def _columns(boxes: Boxes) -> np.ndarray:
    assert boxes.extras is not None
    return boxes.extras
