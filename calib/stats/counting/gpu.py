"""Counts a job on the GPU: only pixels are uploaded, and only histograms and summaries downloaded."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calib.data.batching import Batch, attempted
from calib.data.sample import Sample
from calib.errors import CalibError, notify
from calib.graph.ort_runner import OrtRunner
from calib.graph.session import RuntimeRefusal
from calib.graph.shapes import tensor_sizes
from calib.progress import Advance
from calib.runtime.cuda.array import tensor_of
from calib.runtime.cuda.context import CudaContext, is_out_of_memory, out_of_memory_error
from calib.runtime.cuda.gpu import Gpu
from calib.runtime.cuda.histogram import GpuHistogram
from calib.runtime.cuda.program import Observed, Program, RaggedError
from calib.stats.counting.gpu_decoding import PIXELS, AlreadyDecoded, Decoder, uniformly_normalised
from calib.stats.counting.gpu_feeding import Stack, Stacker, Uploader, depth_for, size_of
from calib.stats.counting.job import CountingJob, Pass, Tally, groups, passes
from calib.stats.histogram import Histogram
from calib.stats.summaries import BELOW, LEVELS, Summaries, tones_of
from calib.text import counted

# Any further, and staged copies would pile up, and the progress bar would run ahead of the GPU.
_STACKS_AHEAD = 2


@dataclass
class _Counts:
    """The histograms of one half of the samples, and which of them have been added to."""

    histograms: dict[str, GpuHistogram]
    used: set[str] = field(default_factory=set)


class _Levels:
    """The summaries of one stack's samples, which stay on the GPU until the stack has run."""

    def __init__(self, tensors: tuple[str, ...], stack: Stack, feeds: Mapping[str, Tensor]) -> None:
        self._tensors, self._passes, self._size = tensors, len(stack), stack[0].batch.size
        self._samples = stack[0].samples
        self._positions = [position for each in stack for position in each.positions]
        images = (values[:, : self._samples].flatten(0, 1) for values in feeds.values() if values.ndim > 1)
        tones = tones_of(images)
        self._tones = torch.stack(tones, dim=-1).float() if tones else None
        device = next(iter(feeds.values())).device
        self._levels = torch.zeros((len(tensors), len(LEVELS), self._passes * self._size), device=device)

    def add(self, column: int, values: Tensor) -> None:
        """`values` has the stack's axis first, or an axis of 1 if it is the same in every pass."""
        if not values.numel():
            return
        apart = self._size if values.shape[1:2] == (self._size,) else 1
        rows = values.reshape(len(values), apart, -1).float()
        lowest, highest = torch.aminmax(rows, dim=2)
        mean = torch.linalg.vector_norm(rows, 1, dim=2) / rows.shape[2]
        self._levels[column].view(-1, self._passes, self._size).copy_(torch.stack([highest, lowest, mean]))

    def start_download(self) -> None:
        self._levels = self._levels.to("cpu", non_blocking=True)
        self._tones = None if self._tones is None else self._tones.to("cpu", non_blocking=True)

    def summaries(self) -> Summaries:
        """Only once the GPU has finished the download."""
        levels = self._levels.numpy().reshape(-1, len(LEVELS), self._passes, self._size)[..., : self._samples]
        levels = levels.reshape(len(levels), len(LEVELS), -1).transpose(2, 0, 1).copy()
        levels[..., BELOW] *= -1
        levels = np.where(np.isnan(levels), math.inf, levels.clip(0) + 0.0).astype(np.float32)
        tones = None if self._tones is None else self._tones.numpy()
        return Summaries.of(self._tensors, self._positions, levels, tones)


class GpuCounters:
    """One tensor's running count, as `Counters` keeps it on the CPU."""

    def __init__(self, cuda: CudaContext) -> None:
        self._cuda = cuda
        with cuda.active():
            self._histogram = GpuHistogram(cuda.kernels, cuda.device)

    def add(self, values: Any) -> None:
        with self._cuda.active():
            self._histogram.add(tensor_of(self._cuda, values))

    def histogram(self) -> Histogram:
        with self._cuda.active():
            return Histogram(*self._histogram.download())


class CudaCounter:
    def __init__(self, gpu: Gpu, job: CountingJob) -> None:
        self._cuda, self._job, self._threads = gpu.cuda, job, gpu.threads
        self._inputs = {spec.name for spec in job.model.inputs}
        self._columns = {name: column for column, name in enumerate(job.tensors)}
        self._program = Program(job.model, job.tensors, gpu.cuda.device, gpu.checks, counted=True)
        self._uploader = Uploader(gpu.cuda, job.feeder)
        self._decoder = Decoder(job.feeder, gpu.threads)
        weakref.finalize(self, self._decoder.close)
        self._capacity = 0  # The input values that a stack may hold.
        self._working_shapes: set[tuple[tuple[int, ...], ...]] = set()

    def count(
        self, samples: Iterable[Sample], advance: Advance, anchors: Mapping[str, float] | None = None
    ) -> Tally:
        tally = Tally()
        counts: dict[tuple[int, int], _Counts] = {}
        queued: deque[tuple[list[_Levels], Any]] = deque()

        def finish_oldest() -> None:
            parts, mark = queued.popleft()
            mark.synchronize()
            tally.note(*(levels.summaries() for levels in parts))

        for stack in self._stacks(samples, tally, advance):
            with self._cuda.active():
                if (key := (stack[0].half, stack[0].copies)) not in counts:
                    counts[key] = self._fresh_counts(anchors or {})
                queued.append((self._count_in_parts(stack, counts[key], set()), self._cuda.mark()))
                if len(queued) > _STACKS_AHEAD:
                    finish_oldest()
            tally.samples += (done := sum(each.samples for each in stack))
            advance(done)
        with self._cuda.active():
            while queued:
                finish_oldest()
            for (half, copies), each in counts.items():
                for name in filter(each.used.__contains__, self._job.tensors):
                    tally.add(half, name, Histogram(*each.histograms[name].download()).divided(copies))
        return tally

    def close(self) -> None:
        """End its processes now: after a failure, the traceback keeps it alive for as long as it is held."""
        self._decoder.close()

    def _stacks(self, samples: Iterable[Sample], tally: Tally, advance: Advance) -> Iterator[Stack]:
        job, stacker = replace(self._job, feeder=AlreadyDecoded(None)), Stacker()
        for group in groups(self._decoder.decoded(samples), job.model):
            skipped_before = len(tally.skipped)
            candidates = passes(uniformly_normalised(group, self._job.feeder), job, tally.skipped)
            for each in self._runnable(candidates, tally.skipped):
                if not self._capacity:
                    self._choose_capacity(each)
                if stack := stacker.add(each, self._capacity):
                    yield stack
            if len(tally.skipped) > skipped_before:
                advance(len(tally.skipped) - skipped_before)
        while stack := stacker.take_fullest():
            yield stack

    def _runnable(self, candidates: list[Pass], skipped: list[str]) -> list[Pass]:
        """Passes that may fail are first tried on the CPU: on the GPU, a bad index ends the CUDA context."""
        if not (skip := self._job.skipping_to(skipped)):
            return candidates
        runnable = []
        for each in candidates:
            if self._may_fail(each):
                runnable += [Pass(batch, each.half) for batch, _ in attempted(self._try, each.batch, skip)]
            else:
                runnable.append(each)
        return runnable

    def _may_fail(self, each: Pass) -> bool:
        """On PyTorch's operators, only new shapes and indices can. A plugin's reference can fail on anything."""
        has_indices = any(array.dtype.kind != "f" for name, array in each.feeds.items() if name != PIXELS)
        return (
            has_indices or _shapes(each) not in self._working_shapes or bool(self._program.operators_on_cpu())
        )

    def _try(self, batch: Batch) -> None:
        self._on_cpu(self._uploader.on_host(each := Pass(batch, 0)))
        self._working_shapes.add(_shapes(each))

    @cached_property
    def _on_cpu(self) -> OrtRunner:
        return OrtRunner(self._job.model, self._job.tensors, self._threads)

    def _choose_capacity(self, first: Pass) -> None:
        shapes = {name: array.shape for name, array in self._uploader.on_host(first).items()}
        schedule, sizes = self._program.schedule, tensor_sizes(self._job.model.ir, shapes)
        with self._cuda.active():
            self._capacity = depth_for(self._job, schedule, sizes, self._cuda.free_bytes()) * size_of(first)

    def _fresh_counts(self, anchors: Mapping[str, float]) -> _Counts:
        kernels, device = self._cuda.kernels, self._cuda.device
        try:
            return _Counts(
                {name: GpuHistogram(kernels, device, anchors.get(name)) for name in self._job.tensors}
            )
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise out_of_memory_error(self._cuda, self._job.model.name) from error
            raise

    def _count_in_parts(self, stack: Stack, counts: _Counts, done: set[str]) -> list[_Levels]:
        """After a failure, the parts leave out the tensors in `done`, so that nothing is counted twice."""
        try:
            return [self._count(stack, counts, done)]
        except RuntimeRefusal as error:
            if len(stack) == 1:
                raise CalibError(f"{error} The sample was {stack[0].name}.") from error
            depth = 1
        except RaggedError:
            depth = self._shrink(1, "a tensor's shape depends on the data", stack[0])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(stack) == 1:
                raise out_of_memory_error(self._cuda, self._job.model.name) from error
            depth = self._shrink(len(stack) // 2, f"{self._cuda.name} ran out of memory", stack[0])
        # Out here, because an exception keeps the failed attempt's tensors alive.
        start, parts = 0, []
        while part := stack[start : start + max(min(depth, self._capacity // size_of(stack[0])), 1)]:
            parts += self._count_in_parts(part, counts, set(done))
            start += len(part)
        return parts

    def _shrink(self, depth: int, cause: str, example: Pass) -> int:
        if depth * size_of(example) < self._capacity:
            self._capacity = depth * size_of(example)
            batch = counted(depth * example.samples, "sample")
            notify(f"{self._job.model.name} now runs on {batch} at a time, because {cause}.")
        return depth

    def _count(self, stack: Stack, counts: _Counts, done: set[str]) -> _Levels:
        feeds = self._uploader.on_gpu(stack)
        levels = _Levels(self._job.tensors, stack, feeds)

        def count(seen: Observed) -> Tensor:
            name, values, stacked, epilogue = seen
            is_counted = name in self._columns and (values.is_floating_point() or name in self._inputs)
            on_gpu = (
                values if stacked or not is_counted else values.to(self._cuda.device, non_blocking=True)[None]
            )
            if is_counted:
                levels.add(self._columns[name], epilogue.biased(on_gpu) if epilogue else on_gpu)
            if name in done or not is_counted:
                return epilogue.clamped(epilogue.biased(values)) if epilogue else values
            if stacked:
                values = counts.histograms[name].add(values, epilogue=epilogue)
            else:
                counts.histograms[name].add(on_gpu, weight=len(stack))
            done.add(name)
            counts.used.add(name)
            return values

        self._program.run(feeds, count)
        levels.start_download()
        return levels


def _shapes(each: Pass) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in each.feeds.values())
