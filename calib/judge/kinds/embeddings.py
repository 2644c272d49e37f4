"""An encoder's vectors: their cosine with the float ones, and whether a sample keeps its nearest neighbour."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError
from calib.graph.operators import Trait, has_trait, operator
from calib.judge.judge import Change, Check, Figure, Hearing, Judge, Judgement, Limits
from calib.judge.noise import Spread, decibels
from calib.judge.pair import Pair, shapes_of

_COSINE_DISTANCE = Limits(0.01, 0.05)
# Some encoders give any two inputs a high cosine, so the noise is also set against how much the vectors differ.
_NOISE = Limits(0.04, 0.2)
# Embedding widths are usually multiples of 64, and class counts seldom are.
USUAL_WIDTHS = range(128, 8193, 64)
_MIN_WIDTH = 16
_MAX_NEIGHBOURS = 5000
_BLOCK = 500


def embeddings(hearing: Hearing) -> Iterator[Judge]:
    task = hearing.rules.task
    names = [name for name in hearing.outputs if task != "none" and _is_embedding(name, hearing)]
    if names:
        # A pooled vector if the model gives one other than BERT's, and else the mean of the tokens.
        pooled = min(
            reversed(names),
            key=lambda name: (_is_pooler(hearing.model.values[name]), len(_rows(hearing.arrays(name)[0]))),
        )
        yield Embeddings(
            tuple(names), pooled, {name: Spread(map(_rows, hearing.arrays(name))) for name in names}
        )
    elif task == "embed":
        raise CalibError(
            "The task embed needs an output of [batch, width] or [batch, tokens, width], but the model gives "
            f"{shapes_of(hearing.examples[0].fp32)}. Choose another task."
        )


def ends_in_norm(output: ir.Value) -> bool:
    """Whether a normalisation comes after the last layer, as it never does in a classifier."""
    node = output.producer()
    while node is not None and not has_trait(node, Trait.LAYER | Trait.SOFTMAX | Trait.SQUASHES):
        computed = [value.producer() for value in node.inputs if value is not None and value.producer()]
        if has_trait(node, Trait.NORMALISES) or (operator(node) == "Div" and len(computed) == 2):
            return True
        node = computed[0] if computed else None
    return False


@dataclass
class Embeddings(Judge):
    """Each figure is that of the worst output. Neighbours are found by the one that is `pooled`."""

    outputs: tuple[str, ...]
    pooled: str
    usual: Mapping[str, Spread]
    kind = "embeddings"
    task = "embed"
    _cosines: dict[str, list[float]] = field(init=False, default_factory=lambda: defaultdict(list))
    _spreads: dict[str, Spread] = field(init=False, default_factory=lambda: defaultdict(Spread))
    _vectors: list[np.ndarray] = field(init=False, default_factory=list)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        parts = []
        for name, usual in self.usual.items():
            noise, signal = usual.energies(*map(_rows, pair.both(name)))
            parts += [
                (1 - _cosine(pair, name), _COSINE_DISTANCE.good),
                (noise.sum(), signal.sum() * _NOISE.good),
            ]
        return parts

    def add(self, pair: Pair) -> float:
        for name in self.outputs:
            self._cosines[name].append(_cosine(pair, name))
            self._spreads[name].add(*map(_rows, pair.both(name)))
        if len(self._vectors) < _MAX_NEIGHBOURS:
            self._vectors.append(_unit(np.stack([_rows(each).mean(0) for each in pair.both(self.pooled)])))
        return 1 - min(each[-1] for each in self._cosines.values())

    def change(self, pair: Pair) -> Change:
        return Change(pair.sample, f"Cosine {min(_cosine(pair, name) for name in self.outputs):.4f}")

    def judgement(self, detailed: bool) -> Judgement:
        cosines = min(self._cosines.values(), key=np.mean)
        cosine, ratio = float(np.mean(cosines)), max(each.ratio for each in self._spreads.values())
        checks = [
            Check(
                1 - cosine, _COSINE_DISTANCE, f"The mean cosine with the float embeddings is {cosine:.4f}."
            ),
            Check(
                ratio,
                _NOISE,
                f"Less what they share, the embeddings have an SQNR of {decibels(ratio):.1f} dB.",
            ),
        ]
        figures = [
            Figure("sqnr_db", "SQNR", decibels(ratio), "decibels"),
            Figure("cosine", "Mean cosine", cosine, "cosine"),
            Figure("cosine_min", "Worst sample's cosine", min(cosines), "cosine"),
        ]
        if len(self._vectors) > 2 and len({each.shape for each in self._vectors}) == 1:
            figures.append(
                Figure.share("agreement", "Neighbours kept", self._neighbours(), len(self._vectors))
            )
        return Judgement(checks, figures)

    def _neighbours(self) -> int:
        """The quantized model's nearest must be as near in float as the float one's, so duplicates may trade places."""
        sides, agreed = np.stack(self._vectors, axis=1), 0
        for start in range(0, len(self._vectors), _BLOCK):
            fp32, quantized = similarities = sides[:, start : start + _BLOCK] @ sides.transpose(0, 2, 1)
            rows = np.arange(len(fp32))
            similarities[:, rows, start + rows] = -np.inf
            agreed += int((fp32[rows, quantized.argmax(1)] >= fp32.max(1) - 1e-6).sum())
        return agreed


def _is_embedding(name: str, hearing: Hearing) -> bool:
    arrays = hearing.arrays(name)
    if not all(map(_holds_vectors, arrays)):
        return False
    if hearing.rules.task == "embed":
        return True
    # A depth map or a matte has the shape of a row of tokens.
    if arrays[0].shape[1:] == hearing.examples[0].geometry.canvas and any(
        each.ndim == 4 for each in hearing.examples[0].feeds.values()
    ):
        return False
    width = _rows(arrays[0]).shape[1]
    return width in USUAL_WIDTHS or (width >= _MIN_WIDTH and ends_in_norm(hearing.model.values[name]))


def _holds_vectors(array: np.ndarray) -> bool:
    """Whether one sample's output is one vector, or one for each token."""
    if array.dtype.kind != "f" or array.ndim < 2 or array.size < 2:
        return False
    return array.size == max(array.shape[1:]) or (array.ndim == 3 and len(array) == 1 and array.shape[2] > 1)


def _is_pooler(output: ir.Value) -> bool:
    """Whether it ends in a Tanh, as does BERT's pooler, which sentence encoders export but neither train nor use."""
    node = output.producer()
    return node is not None and operator(node) == "Tanh"


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(1, -1) if array.size == max(array.shape[1:]) else array.reshape(-1, array.shape[-1])


def _cosine(pair: Pair, name: str) -> float:
    """The mean over a sample's vectors."""
    both = np.stack([_rows(each) for each in pair.both(name)]).astype(np.float64)
    return float(np.where((both[0] == both[1]).all(1), 1, _unit(both).prod(0).sum(1).clip(-1, 1)).mean())


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors. One that is zero stays so."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.divide(vectors, norms, out=np.zeros_like(vectors), where=np.isfinite(norms) & (norms > 0))
