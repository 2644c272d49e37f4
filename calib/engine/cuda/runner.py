"""The GPU's counterpart of `calib.model.runner.Runner`: arrays in, chosen tensors out."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from threading import Condition

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from calib.engine.cuda.card import Card, is_out_of_memory, too_large
from calib.engine.cuda.check import Checks
from calib.engine.cuda.feeding import upload_stack
from calib.engine.cuda.program import Program, Sighting
from calib.engine.cuda.stacking import RaggedError
from calib.model.inputs import Feeds
from calib.model.model import Model
from calib.model.session import RuntimeRefusal

# The input values that a stack may hold. Beyond this the card's own time outweighs that of launching.
_ROOM = 2**22
_DEEPEST = 16
_PATIENCE_SECONDS = 0.001


@dataclass(eq=False)
class _Call:
    feeds: Feeds
    results: Feeds | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds.items()}


# The calls that may share a stack of the given depth.
_Company = Callable[[int], Sequence[_Call]]


class CudaRunner:
    """Call it with feeds, from any number of threads. Small calls that wait together run as one stack."""

    def __init__(
        self,
        card: Card,
        launcher: Executor,
        checks: Checks,
        model: Model,
        outputs: Sequence[str],
        threads: int,
    ) -> None:
        self._card, self._launcher, self._checks, self._model = card, launcher, checks, model
        self._outputs = dict.fromkeys(outputs)
        self._program = Program(model, self._outputs, card.device)
        self._divisible = _share_a_batch_axis(
            [*model.ir.graph.inputs, *(model.values[name] for name in outputs)]
        )
        self._deepest, self._checked = min(threads, _DEEPEST), False
        self._turn, self._busy = Condition(), False
        self._waiting: list[_Call] = []

    def __call__(self, feeds: Feeds) -> Feeds:
        call = _Call(feeds)
        with self._turn:
            self._waiting.append(call)
            self._turn.wait_for(lambda: call.results is not None or not self._busy)
            if call.results is not None:
                return call.results
            self._busy = True
        try:
            return self._launcher.submit(self._serve, [call], self._wait_for_others).result()[0]
        finally:
            with self._turn:
                self._waiting = [each for each in self._waiting if each is not call and each.results is None]
                self._busy = False
                self._turn.notify_all()

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        calls = [_Call(feeds) for feeds in passes]
        return self._launcher.submit(self._serve, calls, lambda _depth: calls).result()

    def _serve(self, calls: Sequence[_Call], company: _Company) -> list[Feeds]:
        with self._card.active():
            return [self._served(call, company) for call in calls]

    def _served(self, call: _Call, company: _Company) -> Feeds:
        call.results = call.results or self._with_others(call, company) or self._alone(call.feeds)
        return call.results

    def _with_others(self, call: _Call, company: _Company) -> Feeds | None:
        """None where a stack would not pay, or does not work."""
        depth = min(_ROOM // (sum(array.size for array in call.feeds.values()) or 1), self._deepest)
        takes_a_shape = any(array.ndim < 2 and array.dtype == np.int64 for array in call.feeds.values())
        if depth < 2 or takes_a_shape:
            return None
        try:
            self._check(call.feeds)
            if self._program.operators_on_cpu():
                return None
            unserved = (each for each in company(depth) if each is not call and each.results is None)
            others = [each for each in unserved if each.shapes == call.shapes]
            calls = [call, *others[: depth - 1]]
            for each, results in zip(calls, self._run([each.feeds for each in calls], depth), strict=True):
                each.results = results
        except (RaggedError, RuntimeError, RuntimeRefusal):
            self._deepest = 1  # Alone, each call meets its own fault, if it has one.
        return call.results

    def _wait_for_others(self, depth: int) -> list[_Call]:
        """Threads come in waves, and a stack costs the same however few of them it serves."""
        before = 0
        while before < len(self._waiting) < depth:
            before = len(self._waiting)
            time.sleep(_PATIENCE_SECONDS)
        return self._waiting

    def _alone(self, feeds: Feeds) -> Feeds:
        samples = min(map(len, feeds.values())) if self._divisible else 1
        try:
            self._check(feeds)
            return self._run([feeds], 1)[0]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if samples == 1:
            raise too_large(self._card, self._model.name)
        halves = [
            self._alone(_part(feeds, half)) for half in (slice(samples // 2), slice(samples // 2, None))
        ]
        return {name: np.concatenate([half[name] for half in halves]) for name in self._outputs}

    def _check(self, feeds: Feeds) -> None:
        if not (self._checked or self._checks.passed_before(self._program)):
            first = _part(feeds, slice(1)) if self._divisible else feeds
            expected = self._checks.reference(self._program)(first)
            self._checks.check(self._program, self._upload([first], 1), {0: expected})
        self._checked = True

    def _run(self, passes: Sequence[Feeds], depth: int) -> list[Feeds]:
        kept = {}

        def keep(seen: Sighting) -> Tensor:
            if seen.name in self._outputs:
                values = seen.values if seen.stacked else seen.values.expand(depth, *seen.values.shape)
                kept[seen.name] = values[: len(passes)]
            return seen.values

        self._program.run(self._upload(passes, depth), keep)
        arrays = {name: kept[name].contiguous().to("cpu", copy=True).numpy() for name in self._outputs}
        return [{name: array[index, ...] for name, array in arrays.items()} for index in range(len(passes))]

    def _upload(self, passes: Sequence[Feeds], depth: int) -> dict[str, Tensor]:
        """Copies fill the stack. Its depth picks cuDNN's algorithm, and must not depend on the threads' timing."""
        feeds = {}
        for name in passes[0]:
            stack = upload_stack(self._card, [each[name] for each in passes])
            copies = stack[:1].expand(depth - len(passes), *stack.shape[1:])
            feeds[name] = torch.cat([stack, copies]) if len(copies) else stack
        return feeds


def _share_a_batch_axis(values: Sequence[ir.Value]) -> bool:
    """Whether all begin with one named, free dimension. Part of a graph may take tensors that do not."""
    leading = [value.shape[0] if value.shape else None for value in values]
    names = {size.value if isinstance(size, ir.SymbolicDim) else None for size in leading}
    return len(names) == 1 and None not in names


def _part(feeds: Feeds, samples: slice) -> Feeds:
    return {name: array[samples] for name, array in feeds.items()}
