"""What a model takes. It imports no ONNX, for which the processes that decode for the GPU must not wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]
# What an input's first axis counts.
# "batch": its rows are samples. "mixed": its rows affect each other, or its name says that they are parts.
# "pooled": they do, and no output has a row for each.
FirstAxis = Literal["batch", "mixed", "pooled", "unknown"]


@dataclass(frozen=True)
class InputSpec:
    """One input. A free dimension is None, and so is a shape that the model does not state.

    `metadata` is the model's, where an exporter may have noted how the input is prepared.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    first_axis: FirstAxis = field(default="unknown", compare=False)
    metadata: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return f"'{self.name}' ({self.dtype}, {shape_text(self.shape)})"

    def accepts(self, shape: Sequence[int], *, from_axis: int = 0) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape[from_axis:], shape[from_axis:], strict=False)
        return len(shape) == len(self.shape) and all(wanted in (None, size) for wanted, size in pairs)


def fixed_batch(inputs: Sequence[InputSpec]) -> int | None:
    """The number of samples that the inputs insist on, or None where any number will do."""
    leading = {spec.shape[0] if spec.shape else 1 for spec in inputs if spec.shape is not None} - {None}
    if len(leading) > 1:
        return 1  # The first axes disagree, so they are no batch axis, and samples go in one at a time.
    return leading.pop() if leading else None


def shape_text(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return "any shape"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
