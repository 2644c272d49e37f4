"""The user's own model on a few inputs, to which every rewrite that should keep its function is held."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError
from calib.graph.inputs import Feeds, InputSpec
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.ort_runner import OrtRunner
from calib.graph.patterns.head import before_head
from calib.graph.queries import downstream, label, name_of, reads, writes
from calib.runtime.resources import usable_cores
from calib.table.scale import is_usable, range_of

# The error allowed, as a share of a tensor's root mean square. Quantizing makes at least as much as the second.
TOLERANCE, FLOAT16_TOLERANCE = 2e-3, 0.05
# Sizes to try for a free dimension. The first suits the strides of image models, and is a short sentence.
_FREE_SIZES = (64, 224, 8, 1)
_NODES_A_STAGE = 50


@dataclass(frozen=True)
class Mismatch:
    """The first node whose output is no longer what it was."""

    node: ir.Node
    how: str

    def __str__(self) -> str:
        return f"the output of {label(self.node)} {self.how}"


class Reference:
    """With no `examples`, nothing can be checked and nothing fails."""

    def __init__(self, model: Model, examples: Sequence[Feeds]) -> None:
        self.model, self.examples = model, examples

    @classmethod
    def on_generated_inputs(cls, model: Model, scales: Mapping[str, float]) -> "Reference":
        """`scales` are a table's, which say how large the inputs are."""
        for size in _FREE_SIZES:
            reference = cls(model, [{spec.name: _generated(spec, size, scales) for spec in model.inputs}])
            try:
                _ = reference._expected
            except CalibError:
                continue
            return reference
        return cls(model, [])

    def mismatch(self, rewritten: Model, tolerance: float = TOLERANCE) -> Mismatch | None:
        if self.model.has_float16:
            tolerance = FLOAT16_TOLERANCE
        run = _runner(rewritten, self._ends)
        for feeds, expected in zip(self.examples, self._expected, strict=True):
            found = run(feeds)
            for name in expected:
                if _fault(expected[name], found[name], tolerance):
                    return self._first_mismatch(rewritten, feeds, name, tolerance)
        return None

    def observe(self, model: Model, tensors: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Those tensors of `model` on each example in turn, a few at a time."""
        run = _runner(model, [name for name in tensors if name not in model.blocked], staged=True)
        for feeds in self.examples:
            yield from ((name, array) for name, array in run.each(feeds) if isinstance(array, np.ndarray))

    @cached_property
    def _ends(self) -> list[str]:
        """The last tensors that can be compared: none past a plugin, a random draw or a pick among near ties."""
        graph = self.model.ir.graph
        loose = [
            node
            for node in graph
            if has_trait(node, Trait.RANDOM)
            or (has_trait(node, Trait.PICKS) and node.outputs[0].name not in self.model.shape_tensors)
        ]
        beyond = {
            *self.model.blocked,
            *map(name_of, downstream(graph, (each for node in loose for each in writes(node)))),
        }
        read = (
            name_of(value)
            for node in graph
            if not beyond.isdisjoint(map(name_of, node.outputs))
            for value in reads(node)
        )
        names = dict.fromkeys([*before_head(graph), *self.model.outputs, *read])
        return [name for name in names if name not in beyond and name not in self.model.constants]

    @cached_property
    def _expected(self) -> list[Feeds]:
        return list(map(_runner(self.model, self._ends), self.examples))

    def _first_mismatch(self, rewritten: Model, feeds: Feeds, end: str, tolerance: float) -> Mismatch:
        """Searches back from `end` for a wrong tensor whose sources are right."""
        makers = {name: node for name, value in self.model.values.items() if (node := value.producer())}
        names = [name for name in makers if name in rewritten.values and name not in self.model.blocked]
        expected = _runner(self.model, names)(feeds)
        faults = {
            name: _fault(expected[name], found, tolerance)
            for name, found in _runner(rewritten, names, staged=True).each(feeds)
        }
        while source := next((each for each in map(name_of, reads(makers[end])) if faults.get(each)), None):
            end = source
        return Mismatch(makers[end], faults[end] or "differs")


def _runner(model: Model, tensors: Sequence[str], *, staged: bool = False) -> OrtRunner:
    cuts = set(list(model.ir.graph)[::_NODES_A_STAGE]) if staged else set()
    return OrtRunner(model, tensors, usable_cores(), cuts=cuts, optimise=False)


def _fault(expected: np.ndarray, found: np.ndarray, tolerance: float) -> str | None:
    if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "biuf":
        return None
    if expected.shape != found.shape:
        return f"has the shape {list(found.shape)} instead of {list(expected.shape)}"
    # Masks are left out: any value that is low enough will do.
    ordinary = np.abs(expected.astype(np.float64)) < 1e9
    right, given = expected[ordinary].astype(np.float64), found[ordinary].astype(np.float64)
    if not np.isfinite(given).all():
        return "is no longer finite"
    error, size = np.linalg.norm(given - right), np.linalg.norm(right)
    return f"changes by {error / (size or error):.1%}" if error > tolerance * size + 1e-30 else None


def _generated(spec: InputSpec, free_size: int, scales: Mapping[str, float]) -> np.ndarray:
    """Ones are valid as indices, masks and counts alike."""
    stated = spec.shape if spec.shape is not None else (None, 3, None, None)
    shape = [size or (free_size if axis else 1) for axis, size in enumerate(stated)]
    if spec.dtype.kind != "f":
        return np.ones(shape, spec.dtype)
    reach = range_of(scales[spec.name]) if is_usable(scales.get(spec.name, 0)) else 1
    return np.asarray(np.random.default_rng(0).uniform(-reach / 2, reach, shape), spec.dtype)
