"""ONNX Runtime beside the GPU: it checks each kind of node on the user's own data, and runs those that PyTorch cannot.

A check gives both the one node on the same inputs, so a rounding that tips a QuantizeLinear or a TopK cannot cascade.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import onnxruntime as ort
from torch import Tensor

from calib.errors import notify
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.plugins import call_reference
from calib.graph.queries import label, name_of, outside_inputs
from calib.graph.session import explained, open_session, session_options, size_remedy
from calib.runtime.cuda.context import as_tensor
from calib.runtime.cuda.steps import Step

# Every such node has a pool of its own, so each is kept small.
_THREADS = 2

# The error allowed, as a share of the tensor's root mean square.
_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 2e-2
# A tensor that should cancel to zero has no size of its own to be judged by.
_NOISE = 1e-5
# The squares of smaller values add up within float32.
_EXTREME = 1e14


class Fallback:
    """One step on the CPU: in ONNX Runtime, or through a plugin's reference."""

    def __init__(self, model: Model, step: Step) -> None:
        self._model, self._step = model, step
        self._outputs = [name for name in step.outputs if name]
        self._fed = [name_of(value) for value in outside_inputs(step.nodes) if not value.is_initializer()]
        self._session: ort.InferenceSession | None = None

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """One forward pass's outputs, by position."""
        results = self._run({name: inputs[name].contiguous().cpu().numpy() for name in self._fed})
        return [as_tensor(np.asarray(results[name] if name else 0)) for name in self._step.outputs]

    def _run(self, feeds: Feeds) -> Feeds:
        model, node = self._model, self._step.nodes[-1]
        if reference := model.references.get(node.op_type):
            weights = {
                name_of(x): x.const_value.numpy() for x in node.inputs if x and x.const_value is not None
            }
            arrays = [(weights | feeds)[name_of(value)] if value else None for value in node.inputs]
            return dict(zip(map(name_of, node.outputs), call_reference(reference, node, arrays), strict=True))
        with explained(model.name, "run", size_remedy()):
            if self._session is None:
                options = session_options(_THREADS)
                # The decoders need the cores between this node's turns.
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                self._session = open_session(model.ir, self._step.nodes, self._outputs, options, feeds)
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))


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
