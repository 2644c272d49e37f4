"""One output of boxes and another of every class's scores: SSD, DETR and similar models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import scipy

from calib.graph.inputs import Feeds
from calib.judge.detection import layout
from calib.judge.detection.boxes import from_centres
from calib.judge.detection.layout import Anchors, Example, ScoredRows, Size, in_pixels, matrix, rows_of, stack


@dataclass(frozen=True)
class Paired(ScoredRows):
    """`activation` is the one that the scores still need, if any. `background` is its column: 0, -1 or None."""

    name: str
    outputs: tuple[str, str]
    transposed: tuple[bool, bool]
    activation: str | None
    background: int | None
    has_corners: bool
    in_fractions: bool
    needs_nms: bool

    @property
    def reads(self) -> tuple[str, ...]:
        return self.outputs

    def rows(self, outputs: Feeds, size: Size) -> Anchors:
        boxes, scores = (
            rows_of(outputs[name], transposed=transposed)
            for name, transposed in zip(self.outputs, self.transposed, strict=True)
        )
        if self.activation:
            is_softmax = self.activation == "softmax"
            scores = scipy.special.softmax(scores, axis=1) if is_softmax else scipy.special.expit(scores)
        if self.background is not None:
            scores = np.delete(scores, self.background, axis=1)
        corners = boxes if self.has_corners else from_centres(boxes)
        return in_pixels(corners, size) if self.in_fractions else corners, scores


def recognise(examples: Sequence[Example]) -> Paired | None:
    """With four classes either output could be the boxes, and corners are the surer sign."""
    if _has_levels(examples[0][0]):
        return None
    found = filter(None, (_recognise(pair, examples) for pair in permutations(examples[0][0], 2)))
    return max(found, key=lambda paired: (paired.has_corners, paired.background is not None), default=None)


def recognise_ssd(examples: Sequence[Example]) -> Paired | None:
    """Under `--task ssd`, the first of several classes is the background even if it never scores."""
    paired = recognise(examples)
    if paired and paired.needs_nms and paired.rows(*examples[0])[1].shape[1] > 1:
        return replace(paired, background=paired.background or 0)
    return paired


def _has_levels(outputs: Feeds) -> bool:
    """Whether each stride has boxes and scores of its own, as in SCRFD and YuNet. Those are not yet decoded."""
    shapes = [rows.shape for rows in map(matrix, outputs.values()) if rows is not None]
    counts = {count for count, width in shapes if width == 4 and sum(count == each[0] for each in shapes) > 1}
    return any(4 * count in counts for count in counts)


def _recognise(pair: tuple[str, str], examples: Sequence[Example]) -> Paired | None:
    first, second = (matrix(examples[0][0][name]) for name in pair)
    if first is None or second is None or 4 not in first.shape:
        return None
    count = first.size // 4
    if count < 2 or count not in second.shape:
        return None
    transposed = first.shape[1] != 4, len(second) != count
    samples = [
        [rows_of(outputs[name], transposed=each) for name, each in zip(pair, transposed, strict=True)]
        for outputs, _ in examples
    ]
    if any(a.shape[1] != 4 or b.shape != (len(a), second.size // count) for a, b in samples):
        return None
    rows = stack([np.hstack(each) for each in samples])
    if not len(rows):
        return None
    boxes, scores = rows[:, :4], rows[:, 4:]
    has_corners, in_fractions = layout.are_corners(boxes), layout.are_fractions(boxes)
    are_logits = not layout.are_probabilities(scores).all()
    if not (has_corners or (layout.are_sizes(boxes) and (in_fractions or not are_logits))):
        return None
    background = _background(scores, least=0 if are_logits else 0.5)
    activation = None if not are_logits else "sigmoid" if background is None else "softmax"
    is_detr = not has_corners and in_fractions and count <= layout.MAX_QUERIES
    name = "DETR" if is_detr else "SSD"
    return Paired(name, pair, transposed, activation, background, has_corners, in_fractions, not is_detr)


def _background(scores: np.ndarray, least: float) -> int | None:
    """Most rows hold no object, so a column for that wins in most of them."""
    winners = scores.argmax(1)
    for column in (0, -1) if scores.shape[1] > 1 else ():
        if (winners == column % scores.shape[1]).mean() > 0.5 and np.median(scores[:, column]) > least:
            return column
    return None
