"""Runs on the CPU a step that PyTorch cannot: in ONNX Runtime, or through a plugin's reference."""

from collections.abc import Mapping

import numpy as np
import onnxruntime as ort
from torch import Tensor

from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.plugins import call_reference
from calib.graph.queries import name_of, outside_inputs
from calib.graph.session import explained, open_session, session_options
from calib.runtime.cuda.conversion import as_tensor
from calib.runtime.cuda.steps import Step

# Every such node has a pool of its own, so each is kept small.
_THREADS = 2


class Fallback:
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
        with explained(model.name, "run", "Check that the samples have a size that the model takes."):
            if self._session is None:
                options = session_options(_THREADS)
                # The decoders need the cores between this node's turns.
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                self._session = open_session(model.ir, self._step.nodes, self._outputs, options, feeds)
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
