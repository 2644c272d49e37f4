"""An encoder's figures: the cosine similarity of its embeddings, and whether a sample keeps its nearest neighbour."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.data.padding import token_mask
from calib.errors import CalibError
from calib.graph.operators import Trait, has_trait, operator
from calib.judge.comparison import Change, Comparison, shapes_of
from calib.judge.intervals import share

_NORMS = frozenset({"LayerNormalization", "RMSNormalization", "LpNormalization"})
# Embedding widths are usually multiples of 64, and class counts seldom are.
_USUAL_WIDTHS = range(128, 8193, 64)
_MIN_WIDTH = 16
_MAX_NEIGHBOURS = 5000
_BLOCK = 500


def ends_in_norm(output: ir.Value) -> bool:
    """Whether a normalisation comes after the last layer, as it never does in a classifier."""
    node = output.producer()
    while node is not None and not (
        has_trait(node, Trait.LAYER) or operator(node) in ("Softmax", "LogSoftmax", "Sigmoid")
    ):
        computed = [value.producer() for value in node.inputs if value is not None and value.producer()]
        if operator(node) in _NORMS or (operator(node) == "Div" and len(computed) == 2):
            return True
        node = computed[0] if computed else None
    return False


def is_pooler(output: ir.Value) -> bool:
    """Whether it ends in a Tanh, as does BERT's pooler, which sentence encoders export but neither train nor use."""
    node = output.producer()
    return node is not None and operator(node) == "Tanh"


def vectors_of(array: np.ndarray) -> np.ndarray | None:
    """One sample's output as [tokens, width], if it is one vector, or one for each token."""
    if array.dtype.kind != "f" or not array.size:
        return None
    if array.ndim > 1 and array.size == max(array.shape[1:]):
        return array.reshape(1, -1)
    return array[0] if array.ndim == 3 and len(array) == 1 else None


def looks_like_embedding(array: np.ndarray, is_normalised: bool) -> bool:
    vectors = vectors_of(array)
    if vectors is None or (vectors.min() >= 0 and np.allclose(vectors.sum(1), 1, atol=1e-2)):
        return False
    return vectors.shape[1] in _USUAL_WIDTHS or (is_normalised and vectors.shape[1] >= _MIN_WIDTH)


def unpadded(pair: Comparison) -> Comparison:
    """Without the tokens that the sample's attention mask hides."""
    if (real := token_mask(pair.feeds)) is None:
        return pair
    fp32, int8 = (
        {
            name: array[real][None] if array.shape[:-1] == real.shape else array
            for name, array in outputs.items()
        }
        for outputs in (pair.fp32, pair.int8)
    )
    return replace(pair, fp32=fp32, int8=int8)


class Embedding:
    """Each embedding output has a mean cosine similarity, and the lowest is reported."""

    def __init__(self, poolers: frozenset[str]) -> None:
        self._poolers = poolers
        self._cosines: dict[str, list[float]] = defaultdict(list)
        self._pooled: list[np.ndarray] = []

    def add(self, pair: Comparison) -> Change:
        found = {name: (vectors_of(array), vectors_of(pair.int8[name])) for name, array in pair.fp32.items()}
        both = {
            name: np.stack([a, b]).astype(np.float64)
            for name, (a, b) in found.items()
            if a is not None and b is not None and a.shape == b.shape and a.shape[1] > 1
        }
        if not both:
            raise CalibError(
                "The task embed needs an output of [batch, width] or [batch, tokens, width], but the model gives "
                f"{shapes_of(pair.fp32)}. Choose another task."
            )
        for name, vectors in both.items():
            self._cosines[name].append(float(_cosines(vectors).mean()))
        if len(self._pooled) < _MAX_NEIGHBOURS:
            # A pooled vector if the model gives one other than BERT's, and else the mean of the tokens.
            fewest = both[min(reversed(both), key=lambda name: (name in self._poolers, both[name].shape[1]))]
            self._pooled.append(_unit(fewest.mean(1)).astype(np.float32))
        cosine = min(self._cosines[name][-1] for name in both)
        return Change(1 - cosine, pair.sample, f"Cosine {cosine:.4f}")

    def figures(self) -> dict[str, Any]:
        worst = min(self._cosines.values(), key=np.mean)
        return {"cosine": float(np.mean(worst)), "cosine_min": min(worst), **self._neighbours()}

    def details(self) -> dict[str, Any]:
        return {}

    def _neighbours(self) -> dict[str, Any]:
        """INT8's nearest neighbour must be as near in float as FP32's own, so that duplicates may trade places."""
        if len(self._pooled) < 3 or len({each.shape for each in self._pooled}) > 1:
            return {}
        sides, agreed = np.stack(self._pooled, axis=1), 0
        for start in range(0, len(self._pooled), _BLOCK):
            reference, quantized = similarities = sides[:, start : start + _BLOCK] @ sides.transpose(0, 2, 1)
            rows = np.arange(len(reference))
            similarities[:, rows, start + rows] = -np.inf
            agreed += int((reference[rows, quantized.argmax(1)] >= reference.max(1) - 1e-6).sum())
        return share("agreement", agreed, len(self._pooled))


def _cosines(both: np.ndarray) -> np.ndarray:
    return np.where((both[0] == both[1]).all(1), 1, _unit(both).prod(0).sum(1).clip(-1, 1))


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors. One that is zero or not finite becomes zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.divide(vectors, norms, out=np.zeros_like(vectors), where=np.isfinite(norms) & (norms > 0))
