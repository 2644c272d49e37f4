"""One output that joins each anchor's box and scores: the YOLO family, and Ultralytics' RT-DETR."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.errors import CalibError, option
from calib.graph.inputs import Feeds
from calib.judge.detection import layout
from calib.judge.detection.boxes import from_centres
from calib.judge.detection.layout import Anchors, Example, ScoredRows, Size, in_pixels, matrix, rows_of, stack

_CONFIDENT = 0.25


@dataclass(frozen=True)
class Joined(ScoredRows):
    """A row is a box, perhaps an objectness, class scores up to column `end`, and perhaps masks or keypoints.

    `coding` is centres, corners, or offsets from the anchor's cell with the logarithm of the size.
    """

    name: str
    output: str
    transposed: bool
    end: int
    has_objectness: bool
    coding: str
    in_fractions: bool
    needs_nms: bool

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.output,)

    def extras(self, outputs: Feeds) -> np.ndarray | None:
        return rows_of(outputs[self.output], transposed=self.transposed)[:, self.end :]

    def rows(self, outputs: Feeds, size: Size) -> Anchors:
        rows = rows_of(outputs[self.output], transposed=self.transposed)
        boxes = _decoded(rows[:, :4], size) if self.coding == "offsets" else rows[:, :4]
        corners = boxes if self.coding == "corners" else from_centres(boxes)
        scores = rows[:, 4:5] * rows[:, 5 : self.end] if self.has_objectness else rows[:, 4 : self.end]
        return in_pixels(corners, size) if self.in_fractions else corners, scores


def recognise(examples: Sequence[Example]) -> Joined | None:
    outputs, size = examples[0]
    for name, array in outputs.items():
        first = matrix(array)
        if first is None or min(first.shape) < 5 or first.shape == size:
            continue
        # Anchors outnumber classes, except on a small input.
        is_wide = first.shape[0] < first.shape[1]
        for transposed in (
            (is_wide, not is_wide) if layout.anchors_per_cell(size, min(first.shape)) else (is_wide,)
        ):
            if found := _recognise(name, transposed, examples):
                return found
    return None


def _recognise(output: str, transposed: bool, examples: Sequence[Example]) -> Joined | None:
    samples = [rows_of(each[output], transposed=transposed) for each, _ in examples]
    first, size = samples[0], examples[0][1]
    per_cell = layout.anchors_per_cell(size, len(first))
    if any(each.shape[1] != first.shape[1] for each in samples):
        return None
    rows = stack(samples)
    # Mask coefficients and keypoints follow the scores, and do not stay between 0 and 1.
    end = 4 + int(np.append(layout.are_probabilities(rows[:, 4:]), False).argmin())
    if end == 4 or not len(rows):
        return None
    boxes, scores = rows[:, :4], rows[:, 4:end]
    if per_cell == 1 and _are_offsets(first[:, :4], size):
        return Joined("YOLOX", output, transposed, end, end > 5, "offsets", False, True)
    coding = "corners" if per_cell and boxes[:, :2].std(0).all() and layout.are_corners(boxes) else "centres"
    if coding == "centres" and not layout.are_sizes(boxes):
        return None
    in_fractions = layout.are_fractions(boxes)
    # Nearly all of a detector's scores are low. With no anchors to go by either, these are just numbers from 0 to 1.
    if in_fractions and (_are_all_scores(rows) or (not per_cell and np.median(scores) > _CONFIDENT)):
        return None
    if (
        not (per_cell or transposed)
        and in_fractions
        and len(first) <= layout.MAX_QUERIES
        and not _follow_objectness(scores)
    ):
        return Joined("RT-DETR", output, transposed, end, False, coding, True, False)
    if per_cell == 1:
        objectness = end > 5 and (
            _high_on_background(scores) or (not transposed and _follow_objectness(scores))
        )
    else:  # Where the rows fit no pyramid, only their orientation tells the family.
        objectness = end > 5 and (per_cell > 1 or not transposed)
    name = "YOLOv5" if objectness else "YOLOv8"
    return Joined(name, output, transposed, end, objectness, coding, in_fractions, True)


def _are_offsets(boxes: np.ndarray, size: Size) -> bool:
    """Offsets are too small for pixels, and unlike fractions they do not follow their cells across the input."""
    cells = layout.grid(size, len(boxes))
    assert cells is not None
    places = (cells[:, :2] + 0.5) * cells[:, 2:] / size[::-1]
    return bool(
        np.abs(boxes).max() <= max(8, min(size) / 4)
        and not layout.are_probabilities(boxes).all()
        and np.median(np.abs(boxes[:, :2] - places)) > 0.1
    )


def _are_all_scores(rows: np.ndarray) -> bool:
    """Whether the first four columns are probabilities like the rest, as for each step of a text or a sound."""
    used = rows[rows[:, :4].any(1)]
    return bool(np.median(used[:, :2]) < 0.1) or np.allclose(used.sum(1), 1, atol=1e-2)


def _high_on_background(scores: np.ndarray) -> bool:
    """Whether class scores are high on the background, as they are only when an objectness precedes them."""
    background = np.median(scores[:, 1:].max(1))
    return bool(background > max(0.01, 10 * np.median(scores[:, 0])))


def _follow_objectness(scores: np.ndarray) -> bool:
    """Whether another score is high wherever the first is, as it would not be if the first were a class's."""
    others = scores[scores[:, 0] >= _CONFIDENT, 1:]
    is_constant = bool((scores[:, 0] == 1).all())  # YOLOv6 writes ones in the objectness's place.
    return bool(others.size) and (is_constant or bool((others.max(1) >= _CONFIDENT).mean() > 0.75))


def _decoded(offsets: np.ndarray, size: Size) -> np.ndarray:
    cells = layout.grid(size, len(offsets))
    if cells is None:
        raise CalibError(
            f"{len(offsets):,} anchors fit no known strides on an input of {size[0]}x{size[1]}. "
            f"Read the outputs with {option('decode')}."
        )
    # The clip keeps a badly quantized model's sizes from overflowing.
    return np.hstack([offsets[:, :2] + cells[:, :2], np.exp(offsets[:, 2:].clip(max=20))]) * cells[:, 2:]
