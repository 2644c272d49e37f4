"""The GPU as a `Device`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from calib.data.batching import grouped
from calib.errors import notify
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.ort_runner import OrtRunner
from calib.graph.weights import DerivedWeight
from calib.runtime.cuda.array import GpuArray, tensor_of
from calib.runtime.cuda.context import CudaContext
from calib.runtime.cuda.fallback import Checks
from calib.runtime.cuda.program import Program
from calib.runtime.cuda.runner import MAX_DEPTH, CudaRunner
from calib.runtime.cuda.steps import torch_can_hold
from calib.runtime.device import Device, Runner
from calib.runtime.resources import Budget

_Result = TypeVar("_Result")

# Allowed for the tensors of each pass in a stack.
_BYTES_PER_PASS = 2**28


class _GpuBudget(Budget):
    @property
    def samples(self) -> int:
        """Decoding a sample again takes longer than the GPU's pass over it, so more are kept."""
        return min(self.total // 4, 2**31)


class _HostRunner(OrtRunner):
    """ONNX Runtime, for inputs that may be on the GPU."""

    def __call__(self, feeds: Feeds) -> Feeds:
        return super().__call__(
            {name: np.asarray(x) if isinstance(x, GpuArray) else x for name, x in feeds.items()}
        )


class Gpu(Device):
    """Runs passes in stacks, and keeps its arrays as `GpuArray`s. `Device` documents the methods."""

    def __init__(self, cuda: CudaContext, threads: int, memory: Budget | None = None) -> None:
        super().__init__(threads, _GpuBudget(memory.stated if memory else None))
        self.cuda, self.checks = cuda, Checks()
        self._weights: WeakKeyDictionary[ir.TensorProtocol, Tensor] = WeakKeyDictionary()
        with cuda.active():
            fitting = min(cuda.free_bytes(), self.memory.total) // _BYTES_PER_PASS
        # A power of two, so that a little more or less free memory seldom changes the stacks.
        self.stack_depth = min(2 ** (max(fitting, 1).bit_length() - 1), MAX_DEPTH)

    @property
    def name(self) -> str:
        return f"cuda ({self.cuda.name}, PyTorch {torch.__version__})"

    def runner(
        self, model: Model, outputs: Sequence[str], *, resident: bool = False, is_segment: bool = False
    ) -> Runner:
        if not model.ir.graph.inputs:  # A segment of constants has nothing to stack.
            return OrtRunner(model, outputs)
        ends = [*model.ir.graph.inputs, *(model.values[name] for name in outputs)]
        if model.blocked.isdisjoint(outputs) and all(map(torch_can_hold, ends)):
            program = partial(
                Program, model, dict.fromkeys(outputs), self.cuda.device, self.checks, self._upload
            )
            return CudaRunner(self.cuda, program, outputs, resident=resident)
        on_cpu = _HostRunner(model, outputs, self.threads)  # It refuses a blocked output, and says why.
        notify(f"PyTorch cannot hold an input or output of {model.name}, so the model runs on the CPU.")
        return on_cpu

    def _upload(self, weight: ir.TensorProtocol) -> Tensor:
        """All variants of a model share one copy, for as long as any of them has this weight."""
        if weight not in self._weights:
            if isinstance(weight, DerivedWeight):
                source: Any = GpuArray(self.cuda, self._upload(weight.source))
                self._weights[weight] = tensor_of(self.cuda, weight.function(source))
            else:
                self._weights[weight] = tensor_of(self.cuda, weight.numpy())
        return self._weights[weight]

    def map_stacks(
        self,
        function: Callable[[list[Any]], Iterable[_Result]],
        items: Iterable[Any],
        load: Callable[[Any], Any] | None = None,
    ) -> Iterator[_Result]:
        """`function` runs on the caller's thread, since PyTorch keeps cuDNN's plans for each thread."""
        for stack in grouped(self.map(load, items) if load else items, self.stack_depth):
            with self.cuda.active():
                results = list(function(stack))
            yield from results

    def empty(self, shape: tuple[int, ...]) -> Any:
        with self.cuda.active():
            return GpuArray(self.cuda, torch.empty(shape, dtype=torch.float32, device=self.cuda.device))

    def blas_for(self, multiply_adds: float) -> AbstractContextManager[Any]:
        return super().blas_for(0)  # The host gets only the smallest products.

    def cholesky(self, matrices: Any) -> Any:
        return matrices.apply(torch.linalg.cholesky, matrices)

    def cholesky_solve(self, factors: Any, rows: Any) -> Any:
        return factors.apply(torch.cholesky_solve, rows.swapaxes(1, 2), factors).swapaxes(1, 2)
