"""Finds the batch size of a model that claims to take any, but has one baked into a Reshape."""

import numpy as np

from calib.errors import CalibError
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.queries import dimensions

# Stands in for the other free dimensions. It suits the strides of image models, and is a short sentence.
_FREE_SIZE = 64
_LARGEST_BATCH = 256


def baked_batch(model: Model) -> int | None:
    """A constant in a Reshape is only a suspect, so each is tried by running the model."""
    suspects = _suspects(model) if model.batch is None else {}
    if not suspects:
        return None
    outputs = [name for name in model.outputs if name not in model.blocked] or list(suspects.values())
    runner = OrtRunner(model, outputs, optimise=False)

    def leading_sizes(batch: int) -> list[tuple[int, ...]] | None:
        feeds = {
            spec.name: np.zeros([batch, *(size or _FREE_SIZE for size in (spec.shape or ())[1:])], spec.dtype)
            for spec in model.inputs
        }
        try:
            return [np.shape(array)[:1] for array in runner(feeds).values()]
        except CalibError:
            return None

    one, two = leading_sizes(1), leading_sizes(2)
    if one is not None and two is not None and one != two:
        return None
    for size in sorted(suspects):
        found = leading_sizes(size)
        if found is not None and (one is None or two is None or (size,) in found):
            return size
    return None


def _suspects(model: Model) -> dict[int, str]:
    """Leading sizes that a Reshape forces on a tensor whose own is free, each with that Reshape's output."""
    suspects = {}
    for node in model.ir.graph:
        if operator(node) != "Reshape" or len(node.inputs) < 2:
            continue
        data, target = node.inputs[:2]
        if data is None or target is None or target.const_value is None or not target.const_value.size:
            continue
        name, size = node.outputs[0].name or "", int(target.const_value.numpy().flat[0])
        is_free = (dimensions(data) or (None,))[0] is None
        if (
            is_free
            and 1 <= size <= _LARGEST_BATCH
            and name not in model.shape_tensors
            and name not in model.blocked
        ):
            suspects[size] = name
    return suspects
