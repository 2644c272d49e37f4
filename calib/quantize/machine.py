"""Where forward passes run: a device, and the threads that feed it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from calib.engine.collect import collect
from calib.engine.cpu import Cpu
from calib.engine.device import Device, Forward, choose_device
from calib.engine.resources import usable_cores
from calib.model.model import Model
from calib.stats.statistics import Statistics

Tensors = dict[str, np.ndarray]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Machine:
    """Runs variants of `model`, through its plugin references."""

    model: Model
    device: Device
    threads: int

    @classmethod
    def open(cls, model: Model, device: str, threads: int | None) -> "Machine":
        chosen = choose_device(device, threads)
        # One sample a core is faster than all cores on one sample, and no thread count changes its result.
        return cls(model, Cpu(1) if isinstance(chosen, Cpu) else chosen, threads or usable_cores())

    def collect(self, batches: Iterable[Tensors]) -> Statistics:
        device = "cpu" if isinstance(self.device, Cpu) else "cuda"
        return collect(self.model, batches, device=device, threads=self.threads)

    def runner(self, variant: ir.Model, outputs: Sequence[str] | None = None) -> Forward:
        model = self.model.with_graph(variant)
        return self.device.runner(model, model.outputs if outputs is None else outputs)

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

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """One for all the short maps of a search, so a mapped function must not map. Its threads end with it."""
        return ThreadPoolExecutor(self.threads, "calib")
