"""The CPU: each core decodes, runs and counts samples of its own.

A sample always runs alone and on one thread, so no batch size or thread count can change a bit of it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import chain
from queue import Empty, Full, Queue
from threading import Event, Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from calib.data.batching import Batch, attempted
from calib.data.sample import Sample
from calib.graph.inputs import Feeds
from calib.progress import Advance
from calib.runtime.resources import Budget, trim_heap
from calib.stats.counting.job import CountingJob, Pass, Tally, groups, passes
from calib.stats.counting.kernel import Counters, kernel
from calib.stats.counting.watcher import Watcher
from calib.stats.histogram import Histogram
from calib.stats.summaries import LEVELS, Summaries, tones_of

_Named = tuple[str, NDArray[Any]]

_Item = TypeVar("_Item")

_PATIENCE_SECONDS = 0.1
_ITEMS_AHEAD = 2


class CpuCounter:
    def __init__(self, job: CountingJob, threads: int) -> None:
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


def share_out(items: Iterable[_Item], work: Callable[[Iterator[_Item]], None], threads: int) -> None:
    """Run `work` on each thread, over the items that it gets to first, so that a slow item holds up no other.

    A failure stops them all, and that of the earliest item is raised. The calling thread does the iterating, so
    that Ctrl-C can interrupt a read from a pipe, and a user's generator stays on the thread that made it.
    """
    waiting: Queue[tuple[int, _Item] | None] = Queue(_ITEMS_AHEAD * threads)
    stopped = Event()
    in_hand = [-1] * threads

    def own_items(thread: int) -> Iterator[_Item]:
        while not stopped.is_set():
            with suppress(Empty):
                if (entry := waiting.get(timeout=_PATIENCE_SECONDS)) is None:
                    return
                in_hand[thread], item = entry
                yield item

    def run(thread: int) -> None:
        try:
            work(own_items(thread))
        except BaseException:
            stopped.set()
            raise

    def hand_over(entry: tuple[int, _Item] | None) -> bool:
        while not stopped.is_set():
            with suppress(Full):
                waiting.put(entry, timeout=_PATIENCE_SECONDS)
                return True
        return False

    with ThreadPoolExecutor(threads, "calib") as pool:
        try:
            futures = [pool.submit(run, thread) for thread in range(threads)]
            for entry in chain(enumerate(items), [None] * threads):
                if not hand_over(entry):
                    break
            wait(futures)
        finally:
            stopped.set()
    for thread in sorted(range(threads), key=in_hand.__getitem__):
        futures[thread].result()
