"""The GPU's counterpart of `calib.graph.ort_runner.OrtRunner`: arrays in, chosen tensors out."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calib.graph.inputs import Feeds
from calib.graph.session import RuntimeRefusal
from calib.runtime.cuda.array import GpuArray
from calib.runtime.cuda.context import CudaContext, as_tensor, is_out_of_memory, out_of_memory_error
from calib.runtime.cuda.program import Observed, Program, RaggedError

MAX_DEPTH = 64
# The values that one stack may upload. Beyond this, the GPU's own time outweighs that of the launches.
_MAX_VALUES = 2**24
# A longer vector is not taken for a shape.
_MAX_RANK = 8
# Capturing a CUDA graph costs about two plain runs, so it waits until this many in a row have had the same shapes.
_RUNS_BEFORE_CAPTURE = 3

_Results = dict[str, Observed]


class CudaRunner:
    """Passes that are given together, and have the same shapes, run as one stack. No pass is ever split.

    `make_program` is told of the inputs that are the same in every pass. If the runner is `resident`,
    the tensors that depend on the samples stay on the GPU. Any runner takes those as its inputs.
    """

    def __init__(
        self,
        cuda: CudaContext,
        make_program: Callable[..., Program],
        outputs: Sequence[str],
        *,
        resident: bool = False,
    ) -> None:
        self._cuda, self._make_program, self._outputs = cuda, make_program, dict.fromkeys(outputs)
        self._resident, self._max_depth = resident, MAX_DEPTH
        self._program: Program | None = None
        self._last_kind: Hashable = None
        self._repeats = 0
        self._replay: Callable[[Mapping[str, Tensor]], _Results] | None = None

    def __call__(self, feeds: Feeds) -> Feeds:
        return self.together([feeds])[0]

    def together(self, passes: Sequence[Feeds]) -> list[Feeds]:
        results: dict[int, Feeds] = {}
        with self._cuda.active():
            groups: dict[Hashable, list[int]] = defaultdict(list)
            for index, feeds in enumerate(passes):
                groups[self._kind_of(feeds)].append(index)
            for indices in groups.values():
                while indices := [index for index in indices if index not in results]:
                    stack = indices[: self._depth_for(passes[indices[0]])]
                    results.update(zip(stack, self._try([passes[index] for index in stack]), strict=False))
        return [results[index] for index in range(len(passes))]

    def _program_for(self, feeds: Feeds) -> Program:
        """Part of a graph may take shapes as inputs. They stay on the host, as those that it computes do."""
        if self._program is None:
            self._program = self._make_program(
                shared=[name for name in feeds if _may_be_a_shape(feeds[name])]
            )
        return self._program

    def _kind_of(self, feeds: Feeds) -> Hashable:
        stacked = self._program_for(feeds).schedule.stacked
        return frozenset(
            (name, x.shape, name in stacked or np.asarray(x).tobytes()) for name, x in feeds.items()
        )

    def _depth_for(self, feeds: Feeds) -> int:
        uploaded = sum(x.size for x in feeds.values() if not isinstance(x, GpuArray))
        return max(min(_MAX_VALUES // (uploaded or 1), self._max_depth), 1)

    def _try(self, passes: Sequence[Feeds]) -> list[Feeds]:
        """A stack that fails gives no results, and makes the next one smaller. A single pass raises."""
        program = self._program_for(passes[0])
        try:
            return self._run(program, passes)
        except (RaggedError, RuntimeError, RuntimeRefusal) as error:
            if len(passes) > 1:
                self._max_depth = len(passes) // 2 if is_out_of_memory(error) else 1
                return []
            if is_out_of_memory(error):
                raise out_of_memory_error(self._cuda, program.model.name) from error
            raise

    def _run(self, program: Program, passes: Sequence[Feeds]) -> list[Feeds]:
        stacked = program.schedule.stacked
        feeds = {
            name: self._stacked([each[name] for each in passes])
            if name in stacked
            else as_tensor(np.asarray(first))
            for name, first in passes[0].items()
        }
        if (kind := (self._kind_of(passes[0]), len(passes))) != self._last_kind:
            self._last_kind, self._repeats, self._replay = kind, 0, None
        if self._repeats == _RUNS_BEFORE_CAPTURE and program.never_waits:
            self._replay = _captured(self._cuda, partial(_results, program, self._outputs), feeds)
        self._repeats += 1
        kept = self._replay(feeds) if self._replay else _results(program, self._outputs, feeds)
        rows = {name: self._rows(kept[name], len(passes)) for name in self._outputs}
        return [{name: each[index] for name, each in rows.items()} for index in range(len(passes))]

    def _stacked(self, arrays: Sequence[Any]) -> Tensor:
        if all(isinstance(each, GpuArray) for each in arrays):
            return torch.stack([each.tensor for each in arrays])
        return self._cuda.upload(arrays)

    def _rows(self, tensor: Observed, passes: int) -> Sequence[Any]:
        if tensor.stacked and self._resident:
            return [GpuArray(self._cuda, row) for row in tensor.values.unbind()]
        array = tensor.values.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
        return [array[index, ...] if tensor.stacked else array for index in range(passes)]


def _results(program: Program, outputs: Container[str], feeds: Mapping[str, Tensor]) -> _Results:
    kept = {}

    def keep(tensor: Observed) -> Tensor:
        if tensor.name in outputs:
            kept[tensor.name] = tensor
        return tensor.values

    program.run(feeds, keep)
    return kept


def _captured(
    cuda: CudaContext, run: Callable[[Mapping[str, Tensor]], _Results], example: Mapping[str, Tensor]
) -> Callable[[Mapping[str, Tensor]], _Results]:
    """`run` as a CUDA graph, for feeds with the shapes of `example`."""
    inputs = {name: values.clone() for name, values in example.items()}
    graph = cuda.capture(partial(run, inputs))

    def replay(feeds: Mapping[str, Tensor]) -> _Results:
        for name, values in feeds.items():
            inputs[name].copy_(values)
        return {name: each._replace(values=each.values.clone()) for name, each in graph().items()}

    return replay


def _may_be_a_shape(array: Any) -> bool:
    return (
        isinstance(array, np.ndarray)
        and array.dtype == np.int64
        and array.ndim < 2
        and array.size <= _MAX_RANK
    )
