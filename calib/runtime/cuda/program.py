"""Runs a graph in PyTorch, and shows each tensor to an observer as it appears.

Feeds are stacks: their first axis runs over forward passes, each with the very shapes that ONNX Runtime
gets on the CPU. A stack's passes run together. So a model that is fixed at batch 1 still
fills the GPU, and a model that mixes its batch axis still gives the CPU's results.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from calib.errors import CalibError, notify
from calib.graph.model import Model
from calib.graph.queries import label
from calib.runtime.cuda.context import as_tensor, is_gpu_failure
from calib.runtime.cuda.fallback import Checks, Fallback, kind_of
from calib.runtime.cuda.launch import Epilogue
from calib.runtime.cuda.operators.registry import Operator, Scope
from calib.runtime.cuda.steps import Step, schedule_for


class Observed(NamedTuple):
    name: str
    # On the GPU with the stack's axis first if `stacked`; else on the host, and the same in every pass.
    values: Tensor
    stacked: bool
    epilogue: Epilogue | None = None


# Returns the tensor to go on with, which is `values` with its `epilogue` done.
Observer = Callable[[Observed], Tensor]


class Program:
    """`counted` and `shared` are as for `schedule_for`. With `checks`, the first run is compared with ONNX Runtime.

    `upload` gives a weight on the GPU, where several programs share their weights.
    """

    def __init__(
        self,
        model: Model,
        wanted: Collection[str],
        device: torch.device,
        checks: Checks | None = None,
        upload: Callable[[ir.TensorProtocol], Tensor] | None = None,
        *,
        counted: bool = False,
        shared: Collection[str] = (),
    ) -> None:
        self.schedule = schedule_for(model, wanted, counted=counted, shared=shared)
        self.model, self.device, self._checks = model, device, checks
        self._upload = upload or (lambda weight: as_tensor(weight.numpy()).to(device))
        self._weights = dict(self.schedule.weights)
        self._uploaded: dict[str, tuple[Hashable, Tensor]] = {}
        self._fallbacks: dict[Step, Fallback] = {}
        self._steps = []
        for step in self.schedule.steps:
            # Quantized weights, mostly.
            if not step.stacked and all(name in self._weights for name in step.inputs if name):
                results = zip(step.outputs, self._execute(step, {}, 1), strict=False)
                self._weights.update(
                    (name, ir.tensor(values.contiguous().numpy())) for name, values in results if name
                )
            else:
                self._steps.append(step)
        self._wanted_constants = [name for name in wanted if name in self._weights]

    def operators_on_cpu(self) -> list[str]:
        """The operators that ONNX Runtime stands in for. Some show only once the program has run."""
        return sorted({step.op_type for step in self._steps if step.operator is None and step.stacked})

    @property
    def never_waits(self) -> bool:
        """Whether the host can queue a whole run without reading any value from the GPU."""
        return all(
            step.operator
            and step.op_type != "Range"
            and not any(
                i in step.operator.literal and name in self.schedule.stacked
                for i, name in enumerate(step.inputs)
            )
            for step in self._steps
            if not self.schedule.stacked.isdisjoint((*step.inputs, *step.outputs))
        )

    def run(self, feeds: Mapping[str, Tensor], observer: Observer) -> None:
        stacked = self.schedule.stacked
        passes = max((len(values) for name, values in feeds.items() if name in stacked), default=1)
        live = {name: observer(Observed(name, values, name in stacked)) for name, values in feeds.items()}
        for name in self._wanted_constants:
            observer(Observed(name, self._get(name, {}), False))
        for step in self._steps:
            live.update(
                (name, observer(Observed(name, values, step.stacked, self._epilogue(step))))
                for name, values in zip(step.outputs, self._execute(step, live, passes), strict=False)
                if name
            )
            for name in step.frees:
                live.pop(name, None)
        if self._checks:
            self._checks.mention(self.model.name, self.operators_on_cpu())
            self._checks = None

    def _epilogue(self, step: Step) -> Epilogue | None:
        if step.bias is None and step.bounds is None:
            return None
        return Epilogue(self._on_gpu(step.bias, {}) if step.bias else None, *step.bounds or ())

    def _execute(self, step: Step, live: Mapping[str, Tensor], passes: int) -> Sequence[Tensor]:
        failure = None
        if step.operator is not None:
            try:
                if self._is_trusted(step.operator, step, live):
                    return self._in_torch(step.operator, step, live)
            except Exception as error:
                if isinstance(error, RaggedError | CalibError) or is_gpu_failure(error):
                    raise
                failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        # If the data is at fault, ONNX Runtime fails too, with the message that the CPU would give.
        if step not in self._fallbacks:
            self._fallbacks[step] = Fallback(self.model, step)
        results = self._on_cpu(self._fallbacks[step], step, live, range(passes if step.stacked else 1))
        if failure:
            notify(
                f"PyTorch failed on {label(step.nodes[-1])} in {self.model.name}, "
                f"so that node now runs on the CPU. {failure}"
            )
        step.operator = step.bias = None
        return stack_up(results, self.device) if step.stacked else results[0]

    def _is_trusted(self, operator: Operator, step: Step, live: Mapping[str, Tensor]) -> bool:
        """A fused Q/DQ pair is not checked: it has no attributes to get wrong, and may round a tie the other way."""
        if self._checks is None or len(step.nodes) > 1:
            return True
        kind = kind_of(step, pass_of(*self._inputs(operator, step, live), -1))
        if kind not in self._checks.agrees:
            # ONNX Runtime goes first, since on the GPU a bad index would end the CUDA context.
            (expected,) = self._on_cpu(Fallback(self.model, step), step, live, [-1])
            found = self._in_torch(operator, step, live)
            if step.stacked:
                found = [(self._epilogue(step) or Epilogue()).biased(each[-1:])[0] for each in found]
            self._checks.agrees[kind] = self._checks.compare(self.model.name, step, found, expected)
        return self._checks.agrees[kind]

    def _in_torch(self, operator: Operator, step: Step, live: Mapping[str, Tensor]) -> Sequence[Tensor]:
        inputs, stacked = self._inputs(operator, step, live)
        if step.stacked:
            return all_passes(operator, inputs, stacked)
        return one_pass(operator, *pass_of(inputs, stacked, 0))  # A Shape is the same in every pass.

    def _inputs(
        self, operator: Operator, step: Step, live: Mapping[str, Tensor]
    ) -> tuple[list[Tensor | None], list[bool]]:
        """Each input where the step needs it, and whether it is stacked."""
        inputs, stacked = [], []
        for i, name in enumerate(step.inputs[:2] if step.bias else step.inputs):
            fetch = self._on_gpu if step.stacked and i not in operator.literal else self._get
            inputs.append(fetch(name, live) if name else None)
            stacked.append(name in self.schedule.stacked)
        return inputs, stacked

    def _on_cpu(
        self, fallback: Fallback, step: Step, live: Mapping[str, Tensor], passes: Iterable[int]
    ) -> list[list[Tensor]]:
        names = list(filter(None, step.inputs))
        inputs = [self._get(name, live) for name in names]
        stacked = [name in self.schedule.stacked for name in names]
        return [fallback(dict(zip(names, pass_of(inputs, stacked, index), strict=True))) for index in passes]

    def _get(self, name: str, live: Mapping[str, Tensor]) -> Tensor:
        return live[name] if name in live else as_tensor(self._weights[name].numpy())

    def _on_gpu(self, name: str, live: Mapping[str, Tensor]) -> Tensor:
        if name in self.schedule.stacked:
            return live[name]
        # What follows from shapes is uploaded only when it changes, which a CUDA graph relies on.
        version = (live[name].shape, live[name].numpy().tobytes()) if name in live else None
        if name not in self._uploaded or self._uploaded[name][0] != version:
            values = live[name].to(self.device) if name in live else self._upload(self._weights[name])
            self._uploaded[name] = version, values
        return self._uploaded[name][1]


class RaggedError(Exception):
    """A tensor's shape depends on the values, and differs between the passes of one stack."""


def one_pass(operator: Operator, *inputs: Any) -> tuple[Tensor, ...]:
    if operator.literal:
        inputs = tuple(
            x.tolist() if i in operator.literal and x is not None else x for i, x in enumerate(inputs)
        )
    results = operator.function(*inputs)
    return results if isinstance(results, tuple) else (results,)


def pass_of(inputs: Sequence[Any], stacked: Sequence[bool], index: int) -> list[Any]:
    return [x[index] if is_stack else x for x, is_stack in zip(inputs, stacked, strict=True)]


def all_passes(operator: Operator, inputs: Sequence[Any], stacked: Sequence[bool]) -> Sequence[Tensor]:
    """`stacked` says which inputs have the stack's axis. The first two ways only spare vmap's overhead."""
    first = inputs[stacked.index(True)]
    if not any(stacked[i] for i in operator.literal if i < len(stacked)):
        if _broadcasts(operator, inputs, stacked) and _stack_axes_align(inputs, stacked, first.ndim):
            return one_pass(operator, *inputs)
        if operator.scope is Scope.SAMPLE and not any(stacked[1:]):
            (result,) = one_pass(operator, first.flatten(0, 1), *inputs[1:])
            return (result.view(first.shape[:2] + result.shape[1:]),)
    if len(first) > 1:
        try:
            axes = tuple(0 if is_stack else None for is_stack in stacked)
            return torch.vmap(partial(one_pass, operator), axes)(*inputs)
        except RuntimeError as error:  # It may need the values to find its shapes.
            if is_gpu_failure(error):
                raise
    return stack_up(
        [one_pass(operator, *pass_of(inputs, stacked, i)) for i in range(len(first))], first.device
    )


def stack_up(passes: Sequence[Sequence[Tensor]], device: torch.device) -> list[Tensor]:
    if len({tuple(x.shape for x in results) for results in passes}) > 1:
        raise RaggedError
    return [(torch.stack(xs) if len(xs) > 1 else xs[0][None]).to(device) for xs in zip(*passes, strict=True)]


def _broadcasts(operator: Operator, inputs: Sequence[Any], stacked: Sequence[bool]) -> bool:
    """A matrix product broadcasts over its leading axes, unless a pass gives it a vector."""
    if operator.scope is Scope.MATRIX:
        return all(x.ndim - is_stack >= 2 for x, is_stack in zip(inputs, stacked, strict=True))
    return operator.scope is Scope.VALUE


def _stack_axes_align(inputs: Sequence[Any], stacked: Sequence[bool], rank: int) -> bool:
    """Whether broadcasting, which aligns the last axes, would align the stack's axis too."""
    pairs = zip(inputs, stacked, strict=True)
    return all(x.ndim == rank if is_stack else x is None or x.ndim < rank for x, is_stack in pairs)
