"""A layout of the user's own, read by the function that `--decode` names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.errors import CalibError
from calib.graph.inputs import Feeds
from calib.judge.boxes import Boxes, candidates, ranked
from calib.judge.layouts.layout import Anchors, Example, Layout, Size
from calib.usercode import FAILURES, describe_failure

Decode = Callable[[Feeds, Size], Sequence[Any]]

_CONTRACT = (
    "It is called as decode(outputs, (height, width)), and returns corners [K, 4] in the input's pixels, "
    "then either scores [K, classes], or scores [K] and classes [K]."
)


@dataclass(frozen=True)
class UserLayout(Layout):
    function: Decode
    needs_nms: bool
    name: str = "--decode"

    def read(self, outputs: Feeds, size: Size, confidence: float) -> Boxes:
        corners, scores, *classes = _call(self.function, outputs, size)
        if classes:
            return ranked(corners, classes[0], scores, confidence)
        return candidates(corners, scores, confidence)

    def anchors(self, outputs: Feeds, size: Size) -> Anchors | None:
        corners, scores, *classes = _call(self.function, outputs, size)
        return None if classes else (corners, scores)


def decoded_by(function: Decode, example: Example) -> UserLayout:
    return UserLayout(function, needs_nms=len(_call(function, *example)) == 2)


def _call(function: Decode, outputs: Feeds, size: Size) -> list[np.ndarray]:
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
