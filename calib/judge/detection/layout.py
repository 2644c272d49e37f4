"""How a detector lays out its outputs, the checks by which layouts are recognised, and the user's own layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from calib.errors import CalibError, option
from calib.graph.inputs import Feeds
from calib.judge.detection.boxes import Boxes, candidates, ranked
from calib.usercode import FAILURES, describe_failure

# Height and width, in pixels.
Size = tuple[int, int]
# One sample's float outputs, and the size of its input.
Example = tuple[Feeds, Size]
# Corners [anchors, 4] in the input's pixels, and scores [anchors, classes].
Anchors = tuple[np.ndarray, np.ndarray]
Decode = Callable[[Feeds, Size], Sequence[Any]]

# A head with more rows than this has one for each anchor, not for each query or detection.
MAX_QUERIES = 1000
# The usual three levels first; then with P6, with P2, with both, with P7, and the two of tiny models.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (8, 16, 32, 64, 128), (16, 32))
_SLACK = 1e-3
_CONTRACT = (
    "It is called as decode(outputs, (height, width)), and returns corners [K, 4] in the input's pixels, "
    "then either scores [K, classes], or scores [K] and classes [K]."
)


class Layout(ABC):
    """`name` is shown in reports. `needs_nms` is false where the model has removed its duplicates itself."""

    name: str
    needs_nms: bool

    @property
    @abstractmethod
    def reads(self) -> tuple[str, ...]:
        """The outputs that it accounts for."""

    @abstractmethod
    def read(self, outputs: Feeds, size: Size, confidence: float) -> Boxes:
        """One sample's boxes from `confidence` up, in the input's pixels and before any NMS of calib's."""

    def anchors(self, outputs: Feeds, size: Size) -> Anchors | None:
        """Every anchor's box and scores. None where a row is not the same anchor in two models."""
        return None


class ScoredRows(Layout):
    """A layout with a score for every class of every row."""

    @abstractmethod
    def rows(self, outputs: Feeds, size: Size) -> Anchors: ...

    def read(self, outputs: Feeds, size: Size, confidence: float) -> Boxes:
        return candidates(*self.rows(outputs, size), confidence, self.extras(outputs))

    def extras(self, outputs: Feeds) -> np.ndarray | None:
        return None

    def anchors(self, outputs: Feeds, size: Size) -> Anchors | None:
        return self.rows(outputs, size) if self.needs_nms else None


@dataclass(frozen=True)
class UserLayout(Layout):
    """`outputs` are those that the function is given."""

    function: Decode
    outputs: tuple[str, ...]
    needs_nms: bool
    name: str

    @classmethod
    def of(cls, function: Decode, example: Example) -> "UserLayout":
        return cls(
            function,
            tuple(example[0]),
            needs_nms=len(_decoded(function, *example)) == 2,
            name=option("decode"),
        )

    @property
    def reads(self) -> tuple[str, ...]:
        return self.outputs

    def read(self, outputs: Feeds, size: Size, confidence: float) -> Boxes:
        corners, scores, *classes = _decoded(
            self.function, {name: outputs[name] for name in self.outputs}, size
        )
        if classes:
            return ranked(corners, classes[0], scores, confidence)
        return candidates(corners, scores, confidence)


def matrix(array: np.ndarray) -> np.ndarray | None:
    """One sample's output as rows and columns, if it has no third axis that is longer than 1."""
    while array.ndim > 2 and 1 in array.shape:
        array = array.squeeze(array.shape.index(1))
    return array.astype(np.float32, copy=False) if array.ndim == 2 and array.dtype.kind == "f" else None


def rows_of(array: np.ndarray, *, transposed: bool) -> np.ndarray:
    rows = matrix(array)
    assert rows is not None
    return rows.T if transposed else rows


def stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The finite rows of several samples."""
    rows = np.concatenate(arrays)
    return rows[np.isfinite(rows).all(1)]


@lru_cache(maxsize=16)
def grid(size: Size, anchors: int) -> np.ndarray | None:
    """The column, row and stride of each cell, if some feature pyramid over `size` has that many cells."""
    for strides in _STRIDES:
        shapes = [(math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in strides]
        if sum(map(math.prod, shapes)) == anchors:
            levels = [
                np.column_stack([*np.indices(shape).reshape(2, -1)[::-1], np.full(math.prod(shape), stride)])
                for shape, stride in zip(shapes, strides, strict=True)
            ]
            return np.concatenate(levels).astype(np.float32)
    return None


def anchors_per_cell(size: Size, anchors: int) -> int:
    """1 for an anchor-free head, 3 for YOLOv5's, and 0 where no pyramid fits."""
    return next((n for n in (1, 3, 2, 4) if not anchors % n and grid(size, anchors // n) is not None), 0)


def are_probabilities(values: np.ndarray) -> np.ndarray:
    """For each column, whether it stays between 0 and 1."""
    return np.asarray(((values >= -_SLACK) & (values <= 1 + _SLACK)).all(0))


def are_corners(boxes: np.ndarray) -> bool:
    """Whether the second point lies past the first. A size has no reason to exceed its centre so often."""
    used = boxes[boxes.any(1)]
    return not len(used) or bool((used[:, 2:] >= used[:, :2]).all(1).mean() >= 0.95)


def are_sizes(boxes: np.ndarray) -> bool:
    """Whether the last two columns can be a width and a height, unlike offsets that are yet to be decoded."""
    return bool((boxes[:, 2:] >= -_SLACK).all(1).mean() >= 0.95)


def are_fractions(boxes: np.ndarray) -> bool:
    """Whether boxes are in fractions of the input, and not in pixels."""
    used = boxes[boxes.any(1)]
    return bool(len(used)) and bool(np.median(np.abs(used).max(1)) <= 2)


def in_pixels(fractions: np.ndarray, size: Size) -> np.ndarray:
    return fractions * np.array(size[::-1] * 2, np.float32)


def _decoded(function: Decode, outputs: Feeds, size: Size) -> list[np.ndarray]:
    try:
        # Copies, since decoding in place is common, and the float outputs are read again.
        returned = function({name: array.copy() for name, array in outputs.items()}, size)
        arrays = [np.asarray(each, np.float32) for each in returned]
    except FAILURES as error:
        raise CalibError(f"The decode function failed: {describe_failure(error)}. {_CONTRACT}") from error
    if arrays and not arrays[0].size:
        arrays[0] = arrays[0].reshape(0, 4)
    match [each.shape for each in arrays]:
        case [(boxes, 4), (rows, _)] if boxes == rows:
            return arrays
        case [(boxes, 4), (scores,), (classes,)] if boxes == scores == classes:
            return arrays
        case shapes:
            given = ", ".join(str(list(shape)) for shape in shapes[:4]) or "nothing"
            raise CalibError(f"The decode function returned {given}. {_CONTRACT}")
