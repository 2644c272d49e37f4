"""A list of detections, each with one class: what NMS, a top-k or an argmax in the model leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from calib.graph.inputs import Feeds
from calib.judge.detection import layout
from calib.judge.detection.boxes import Boxes, from_centres, ranked
from calib.judge.detection.layout import Example, Layout, Size, in_pixels, matrix, stack

# Where the box begins, and the columns of the score and the class, by the width of a row. In rows of seven the
# first column numbers the image. Other widths are read as six, with masks or keypoints after them.
_COLUMNS = {
    6: ((0, 4, 5), (0, 5, 4), (2, 1, 0)),
    7: ((3, 2, 1), (1, 6, 5), (1, 5, 6), (0, 4, 5)),
}


@dataclass(frozen=True)
class Listed(Layout):
    """`widths` names the outputs that, side by side, make the rows. `count` is one that says how many are real."""

    name: str
    widths: dict[str, int]
    columns: tuple[int, int, int]
    count: str | None
    has_corners: bool
    needs_nms: bool

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.widths, self.count) if self.count else tuple(self.widths)

    def read(self, outputs: Feeds, size: Size, confidence: float) -> Boxes:
        rows, (box, score, label) = _rows(outputs, self.widths, self.count), self.columns
        rows = rows[rows[:, label] > -0.5]
        corners = rows[:, box : box + 4] if self.has_corners else from_centres(rows[:, box : box + 4])
        corners = in_pixels(corners, size) if layout.are_fractions(corners) else corners
        extras = rows[:, max(box + 3, score, label) + 1 :]
        return ranked(corners, rows[:, label].round().clip(max=2**30), rows[:, score], confidence, extras)


def recognise(examples: Sequence[Example]) -> Listed | None:
    outputs, size = max(examples, key=lambda example: sum(array.size for array in example[0].values()))
    counts = [name for name in outputs if all(each[name].size == 1 for each, _ in examples)]
    for main, array in outputs.items():
        if (first := matrix(array)) is None or first.shape[1] < 4:
            continue
        length, width = first.shape
        # A score or a class that the rows lack is an output of its own, with one number per row.
        others = [name for name in outputs if name != main and outputs[name].size == length]
        per_cell = layout.anchors_per_cell(size, length)
        if per_cell > 1 and width > 5:  # YOLOv5 with one class, whose score for it may be exactly 1.
            continue
        for parts in permutations(others, max(0, 6 - width)):
            widths = {main: width} | dict.fromkeys(parts, 1)
            count = next((name for name in counts if name not in widths), None) if parts else None
            if found := _recognise(
                examples, widths, count, needs_nms=bool(per_cell) or length > layout.MAX_QUERIES
            ):
                return found
    return None


def _recognise(
    examples: Sequence[Example], widths: dict[str, int], count: str | None, *, needs_nms: bool
) -> Listed | None:
    try:
        rows = stack([_rows(outputs, widths, count) for outputs, _ in examples])
    except ValueError:  # The outputs' sizes agreed in one sample by chance.
        return None
    # A classifier's probabilities may underflow to columns of whole numbers.
    if len(rows) and np.allclose(rows.sum(1), 1, atol=1e-2):
        return None
    is_integer, is_score = (rows == rows.round()).all(0), layout.are_probabilities(rows.clip(0))
    for box, score, label in _COLUMNS.get(rows.shape[1], _COLUMNS[6][:1]):
        boxes = rows[rows[:, score] > 0, box : box + 4]
        if not (is_integer[label] and is_score[score] and rows[:, score].min(initial=0) >= -1):
            continue
        # One class, numbered 1, could pass for a score, and padding that is all zero for a class.
        if len(boxes) and is_integer[score] and not is_integer.all():
            continue
        # As RT-DETR's are, and rotated boxes. But a row for every anchor may end in a class that never scores.
        may_be_centres = len(widths) > 1 or (not needs_nms and box == 0 and score == 4)
        if (has_corners := layout.are_corners(boxes)) or (may_be_centres and layout.are_sizes(boxes)):
            name = "EfficientNMS" if count else "end-to-end"
            return Listed(name, widths, (box, score, label), count, has_corners, needs_nms)
    return None


def _rows(outputs: Feeds, widths: dict[str, int], count: str | None) -> np.ndarray:
    rows = np.hstack([outputs[name].reshape(-1, width) for name, width in widths.items()], dtype=np.float32)
    return rows if count is None else rows[np.arange(len(rows)) < outputs[count].item()]
