"""The GPU as a `Device`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from calib.engine.cpu import Cpu
from calib.engine.cuda.card import Card
from calib.engine.cuda.check import Checks
from calib.engine.cuda.counter import CudaCounter
from calib.engine.cuda.fallback import as_tensor
from calib.engine.cuda.runner import DEEPEST, CudaRunner
from calib.engine.cuda.steps import is_held
from calib.engine.device import Forward
from calib.engine.job import Job
from calib.errors import notify
from calib.model.model import Model
from calib.model.runner import Runner

# The host is done with fewer values than this before the card, busy with a forward pass, would start on them.
_WORTH_UPLOADING = 2**15


class Gpu:
    batch = DEEPEST

    def __init__(self, card: Card, threads: int) -> None:
        self._card, self._threads, self._checks = card, threads, Checks(threads)
        self.name = f"cuda ({card.name}, PyTorch {torch.__version__})"
        # PyTorch keeps cuDNN's plans per thread, so each new caller would have to make them all again.
        self._launcher = ThreadPoolExecutor(1)

    def runner(self, model: Model, outputs: Sequence[str]) -> Forward:
        if not model.ir.graph.inputs:  # A stretch of constants has nothing to stack.
            return Runner(model, outputs)
        ends = [*model.ir.graph.inputs, *(model.values[name] for name in outputs)]
        if model.blocked.isdisjoint(outputs) and all(map(is_held, ends)):
            return CudaRunner(self._card, self._launcher, self._checks, model, outputs, self._threads)
        on_cpu = Runner(model, outputs, self._threads)  # It refuses a blocked output, and says why.
        notify(f"{model.name}: PyTorch cannot hold one of its inputs or outputs, so it runs on the CPU.")
        return on_cpu

    def minkowski(self, a: NDArray[Any], b: NDArray[Any], p: float) -> NDArray[np.float64]:
        if a.size < _WORTH_UPLOADING:
            return Cpu(1).minkowski(a, b, p)
        if not (a.dtype == b.dtype == np.float32 and a.shape == b.shape):
            # Rounding each side first could wipe out a small difference.
            a = np.subtract(a, b, dtype=np.float64).astype(np.float32)
            b = np.zeros_like(a)
        with self._card.active():
            left, right = (as_tensor(np.ascontiguousarray(side)).to(self._card.device) for side in (a, b))
            return self._card.kernels.minkowski(left, right, p).cpu().numpy()

    def counter(self, job: Job) -> CudaCounter:
        return CudaCounter(self._card, self._checks, job, self._threads)
