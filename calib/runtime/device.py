"""A device: where forward passes run, with the threads that feed it and the memory that it may hold."""

import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol, TypeVar

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.ort_runner import OrtRunner
from calib.runtime.resources import Budget, blas_threads

_MULTIPLY_ADDS_A_THREAD = 2e9

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Runner(Protocol):
    """Takes a model's inputs by name, and gives the tensors that it was made for. Any number of threads may call it."""

    def __call__(self, feeds: Feeds) -> Feeds: ...

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        """The results of a call for each pass, sooner where the device can run them at once."""


class Device:
    """The CPU. The GPU is a subclass, which overrides what it can do faster."""

    # How many passes to give a runner `together`.
    stack_depth = 1

    def __init__(self, threads: int, memory: Budget | None = None) -> None:
        self.threads, self.memory = threads, memory or Budget()

    @property
    def name(self) -> str:
        """Its kind and whatever else decides the last bits of an activation."""
        return f"cpu ({platform.machine()}, ONNX Runtime {ort.__version__})"

    def runner(
        self, model: Model, outputs: Sequence[str], *, resident: bool = False, is_segment: bool = False
    ) -> Runner:
        """The results of a `resident` runner stay on the device, where NumPy's functions work on them.

        A segment is one of many that are open at once, so it holds no memory between passes.
        """
        # One sample a core is faster than all cores on one sample, and no thread count changes its result.
        return OrtRunner(model, outputs, threads=1, is_segment=is_segment)

    def empty(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """An array on the device."""
        return np.empty(shape, np.float32)

    def blas_for(self, multiply_adds: float) -> AbstractContextManager[Any]:
        """Limits BLAS to the threads that so much work keeps busy. Any more would only spin."""
        return blas_threads(min(self.threads, int(multiply_adds / _MULTIPLY_ADDS_A_THREAD)))

    def cholesky(self, matrices: NDArray[np.float32]) -> NDArray[np.float32]:
        """The lower factors, which may overwrite `matrices`. SciPy stays in float32, where NumPy would copy."""
        from scipy.linalg import cholesky

        with blas_threads(self.threads):  # SciPy has a BLAS of its own, which may have loaded only now.
            for matrix in matrices:
                matrix[...] = cholesky(matrix.T, overwrite_a=True, check_finite=False).T
        return matrices

    def cholesky_solve(self, factors: NDArray[np.float32], rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """`rows` times the inverses of the matrices that `factors` came from."""
        from scipy.linalg import cho_solve

        pairs = zip(factors, rows, strict=True)
        with blas_threads(self.threads):
            return np.array([cho_solve((lower.T, False), x.T, check_finite=False).T for lower, x in pairs])

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Results in order. It works only a little ahead, so memory does not grow with the items."""
        pending: deque[Future[_Result]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(function, item))
                if len(pending) > 2 * self.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])

    def map_stacks(
        self,
        function: Callable[[list[Any]], Iterable[_Result]],
        items: Iterable[Any],
        load: Callable[[Any], Any] | None = None,
    ) -> Iterator[_Result]:
        """All that `function` gives for each stack of `items`, which are as many as should run `together`.

        The CPU takes one item a thread. If there is a `load`, such as decoding, each item goes through it first.
        """
        for results in self.map(lambda item: list(function([load(item) if load else item])), items):
            yield from results

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """One for all the short maps of a search, so a mapped function must not map. Its threads end with it."""
        return ThreadPoolExecutor(self.threads, "calib")


def stacked_by_shape(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Neighbours of one shape along a new first axis, so that one call reduces them all. One alone is not copied."""
    for _, group in groupby(arrays, lambda array: array.shape):
        first, *rest = group
        yield np.stack([first, *rest]) if rest else first[np.newaxis]
