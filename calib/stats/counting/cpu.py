"""The CPU: each core decodes, runs and counts samples of its own.

A sample always runs alone and on one thread, so no batch size or thread count can change a bit of it.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.batching import Batch, attempted
from calib.data.sample import Sample
from calib.graph.inputs import Feeds
from calib.heap import trim_heap
from calib.progress import Advance
from calib.runtime.memory import Budget
from calib.stats.counting.counters import Counters
from calib.stats.counting.job import Job, Pass, Tally, groups, passes
from calib.stats.counting.kernel import kernel
from calib.stats.counting.threads import share_out
from calib.stats.counting.watcher import Watcher
from calib.stats.histogram import Histogram
from calib.stats.summaries import LEVELS, Summaries, tones_of

_Named = tuple[str, NDArray[Any]]


class CpuCounter:
    def __init__(self, job: Job, threads: int) -> None:
        self._job, self._threads = job, threads
        self._inputs = {spec.name for spec in job.model.inputs}
        self._columns = {name: column for column, name in enumerate(job.tensors)}
        self._room = Budget(job.memory).total // (2 * threads)
        self._watcher = Watcher(job.model, job.tensors, threads, Budget(job.memory).total)
        kernel()  # Compiled once here, and not by each thread.

    def close(self) -> None:
        """Its threads end with each count."""

    def count(
        self, samples: Iterable[Sample], advance: Advance, anchors: Mapping[str, float] | None = None
    ) -> Tally:
        # By a pass's copies, its half and the tensor. A thread borrows counters for one array at a time, so a
        # second set is made only where two threads meet, and memory hardly grows with their number.
        idle: dict[tuple[int, int, str], list[Counters]] = {}
        whole, tallying = Tally(), Lock()
        skip = self._job.skipping_to(whole.skipped)

        def count_pass(half: int, batch: Batch) -> None:
            each = Pass(batch, half)
            copies, size = each.copies, batch.size
            levels = np.zeros((size, len(self._columns), len(LEVELS)), np.float32)
            for name, array in self._float_tensors(each.feeds, anchors):
                pool = idle.setdefault((copies, half, name), [])
                try:
                    counters = pool.pop()
                except IndexError:
                    counters = Counters()
                if size > 1 and array.shape[:1] == (size,):
                    for row in range(size):
                        levels[row, self._columns[name]] = counters.add(array[row, ...])
                else:
                    levels[:, self._columns[name]] = counters.add(array)
                pool.append(counters)
                del array
            summaries = Summaries.of(self._job.tensors, each.positions, levels[: each.samples], _tones(each))
            with tallying:
                whole.samples += each.samples
                whole.note(summaries)

        def work(own_groups: Iterator[list[Sample]]) -> None:
            for group in own_groups:
                for each in passes(group, self._job, whole.skipped):
                    attempted(partial(count_pass, each.half), each.batch, skip)
                advance(len(group))

        share_out(groups(samples, self._job.model), work, self._threads)
        trim_heap()
        while idle:
            (copies, half, name), pool = idle.popitem()
            total = sum((counters.histogram() for counters in pool), Histogram())
            whole.add(half, name, total.divided(copies))
        return whole

    def _float_tensors(self, feeds: Feeds, anchors: Mapping[str, float] | None) -> Iterator[_Named]:
        for name, array in self._all_or_none(feeds) if self._job.skip_bad else self._watcher.tensors(feeds):
            if isinstance(array, np.ndarray) and (array.dtype.kind == "f" or name in self._inputs):
                yield name, array if anchors is None else array.astype(np.float32) / np.float32(anchors[name])
            del array

    def _all_or_none(self, feeds: Feeds) -> Iterable[_Named]:
        """A pass that fails halfway must leave no count. One whose tensors are too many to hold runs twice."""
        held, room = [], self._room
        for name, array in self._watcher.tensors(feeds):
            room -= getattr(array, "nbytes", 0)
            held.append((name, array))
            if room < 0:
                held.clear()
        return held if room >= 0 else self._watcher.tensors(feeds)


def _tones(each: Pass) -> NDArray[Any] | None:
    with np.errstate(invalid="ignore", over="ignore"):
        tones = tones_of(array[: each.samples] for array in each.feeds.values() if array.ndim)
    return np.stack(tones, axis=-1) if tones else None
