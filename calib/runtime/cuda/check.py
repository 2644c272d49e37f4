"""Compares each kind of node with ONNX Runtime, on the user's own model and data, before it is trusted.

Both run the one node on the same inputs, so a rounding that tips a QuantizeLinear or a TopK cannot cascade.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from torch import Tensor

from calib.errors import notify
from calib.graph.queries import label
from calib.runtime.cuda.steps import Step

# The error allowed, as a share of the tensor's root mean square.
_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 2e-2
# A tensor that should cancel to zero has no size of its own to be judged by.
_NOISE = 1e-5
# The squares of smaller values add up within float32.
_EXTREME = 1e14


class Checks:
    """One device's results. They are kept, since a search runs hundreds of variants of one model."""

    def __init__(self) -> None:
        self.agrees: dict[Hashable, bool] = {}
        self._mentioned: set[str] = set()

    def compare(
        self, model_name: str, step: Step, found: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> bool:
        """Whether PyTorch's outputs for one pass are ONNX Runtime's. If not, the user is told."""
        for name, ours, theirs in zip(step.outputs, found, expected, strict=False):
            if name and (difference := _difference(ours.cpu().numpy(), theirs.numpy())):
                notify(
                    f"In {model_name}, the GPU and ONNX Runtime disagree on '{name}', from {label(step.nodes[-1])}: "
                    f"{difference}. That node and those like it run on the CPU, which is slower."
                )
                self._mentioned.add(step.op_type)
                return False
        return True

    def mention(self, model_name: str, operators: Iterable[str]) -> None:
        """Tell the user, once, of operators that run on the CPU."""
        if new := sorted(set(operators) - self._mentioned):
            self._mentioned.update(new)
            notify(
                f"In {model_name}, calib cannot run {', '.join(new)} on the GPU as used here, "
                "so those nodes run on the CPU, which is slower."
            )


def kind_of(step: Step, inputs: Sequence[Tensor | None]) -> Hashable:
    """Steps of one kind run the same code, so one is checked for all. `inputs` are those of one pass."""
    node, literal = step.nodes[-1], step.operator.literal if step.operator else ()
    attributes = str({name: each.value for name, each in node.attributes.items()})
    values = str([x.tolist() for index, x in enumerate(inputs) if index in literal and x is not None])
    operands = [(x.shape, x.dtype) for x in inputs[:2] if x is not None]
    opset = node.graph.opset_imports.get("") if node.graph else None
    return node.op_type, opset, step.stacked, len(node.inputs), attributes, values, *operands


def _difference(found: np.ndarray, right: np.ndarray) -> str | None:
    if (found.shape, found.dtype) != (right.shape, right.dtype):
        return f"it is {found.dtype} {list(found.shape)} instead of {right.dtype} {list(right.shape)}"
    tolerance = _FLOAT16_TOLERANCE if right.dtype == np.float16 else _TOLERANCE
    with np.errstate(all="ignore"):
        found, right = (each.astype(np.float32, copy=False).ravel() for each in (found, right))
        # A mask's -3.4e38 is compared apart, or it would excuse every other error.
        if (extreme := ~(np.abs(right) < _EXTREME)).any():
            if not np.allclose(found[extreme], right[extreme], tolerance, equal_nan=True):
                return "their extreme or non-finite values differ"
            found, right = found[~extreme], right[~extreme]
        error, size = (math.sqrt(np.square(each).sum()) for each in (found - right, right))
    if not math.isfinite(error):
        return "only one of them gives finite values"
    if error <= tolerance * size + _NOISE * math.sqrt(right.size):
        return None
    return f"they differ by {error / size:.2%}" if size else "it should be zero"
