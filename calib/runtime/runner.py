"""What every way of running a model has in common."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from calib.graph.inputs import Feeds


class Runner(Protocol):
    """Takes a model's inputs by name, and gives the tensors that it was made for. Any number of threads may call it."""

    def __call__(self, feeds: Feeds) -> Feeds: ...

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        """The results of a call for each pass, sooner where the device can run them at once."""


def stacked_by_shape(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Neighbours of one shape along a new first axis, so that one call reduces them all. One alone is not copied."""
    for _, group in groupby(arrays, lambda array: array.shape):
        first, *rest = group
        yield np.stack([first, *rest]) if rest else first[np.newaxis]
