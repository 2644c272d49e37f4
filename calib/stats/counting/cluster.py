"""The same counting on Dask Distributed. Workers are sent where samples lie, and return histograms."""

import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from calib.data.feeder import Feeder
from calib.data.sample import Sample
from calib.errors import CalibError, notify, option, require
from calib.graph.load import load_model
from calib.graph.plugins import Reference
from calib.progress import Advance
from calib.runtime.choice import DEVICES, choose_device
from calib.runtime.device import Device
from calib.runtime.resources import usable_cores, usable_memory
from calib.stats.counting.counter import counter_on
from calib.stats.counting.job import Counter, CountingJob, Tally, groups
from calib.version import __version__

# Tasks start small, so that little data still spreads, and grow, so that adding up results costs little.
_FIRST_TASK, _LARGEST_TASK = 8, 256
_TASKS_AHEAD = 2
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class _Orders:
    """A `CountingJob` without the model, which each worker reads for itself."""

    token: str
    version: str
    path: Path
    sha256: str
    references: tuple[Reference, ...]
    tensors: tuple[str, ...]
    feeder: Feeder
    skip_bad: bool
    memory: int | None
    batch_size: int | None
    device: str


@contextmanager
def cluster_counter(
    job: CountingJob, scheduler: str, device: str, threads: int | None, platforms: set[str]
) -> Iterator[Counter]:
    """`scheduler` is an address, or "local" for `threads` processes on this machine."""
    distributed = require("distributed", extra="dask", purpose=option("scheduler"))
    model, memory = job.model, job.memory
    if model.path is None:
        raise CalibError(
            "Workers read the model for themselves, so a scheduler needs its path. Save it first."
        )
    if device not in DEVICES:
        choose_device(device)
    with ExitStack() as stack:
        address = scheduler
        if scheduler == "local":
            workers = threads or usable_cores()
            memory = (memory or usable_memory() // 2) // workers
            device = "cpu" if device == "auto" else device  # One card cannot serve a process a core.
            address = stack.enter_context(_local_cluster(distributed, workers))
        try:
            client = stack.enter_context(
                distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise CalibError(
                f"No Dask scheduler answers at {scheduler} ({error}). "
                f"Check the address, or give 'local' as {option('scheduler')}."
            ) from error
        references = tuple(model.references.values())
        orders = _Orders(
            os.urandom(8).hex(),
            __version__,
            model.path,
            model.sha256,
            references,
            job.tensors,
            job.feeder,
            job.skip_bad,
            memory,
            job.batch_size,
            device,
        )
        yield _ClusterCounter(distributed, client, job, orders, platforms)


def _local_cluster(distributed: Any, workers: int) -> Any:
    """Ctrl-C reaches the workers too. They start with it ignored, so that they can finish their tasks."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN) if is_main else None
    try:
        return distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
    finally:
        if is_main:
            signal.signal(signal.SIGINT, previous)


class _ClusterCounter:
    """Dask runs a lost task again, and each task's result is taken once, so nothing is lost or counted twice."""

    def __init__(
        self, distributed: Any, client: Any, job: CountingJob, orders: _Orders, platforms: set[str]
    ) -> None:
        self._distributed, self._client, self._job = distributed, client, job
        self._orders, self._platforms = orders, platforms
        self._submitted = 0
        if not client.nthreads():
            notify("The scheduler has no workers yet; waiting for one.")

    def count(
        self, samples: Iterable[Sample], advance: Advance, anchors: Mapping[str, float] | None = None
    ) -> Tally:
        total, remaining = Tally(), groups(samples, self._job.model)
        running = self._distributed.as_completed(loop=self._client.loop)
        while True:
            slots = max(1, sum(self._client.nthreads().values()))
            while running.count() < _TASKS_AHEAD * slots and (task := self._next_task(remaining, slots)):
                running.add(
                    self._client.submit(_count_on_worker, self._orders, _Lot(task), anchors, pure=False)
                )
            if running.is_empty():
                return total
            tally, platform = self._result(next(running))
            total.absorb(tally)
            self._platforms.add(platform)
            advance(tally.samples + len(tally.skipped))

    def _next_task(self, remaining: Iterator[list[Sample]], slots: int) -> list[Sample]:
        size = min(_LARGEST_TASK, max(_FIRST_TASK, self._submitted // (4 * slots)))
        task = list(chain.from_iterable(islice(remaining, -(-size // (self._job.model.batch or 1)))))
        self._submitted += len(task)
        return task

    def _result(self, future: Any) -> tuple[Tally, str]:
        try:
            result = future.result()
        except Exception as error:
            raise CalibError(
                f"The cluster failed ({type(error).__name__}: {error}). Check that its workers have calib "
                f"{__version__} and enough memory, then continue with {option('resume')}."
            ) from error
        if isinstance(result, str):
            raise CalibError(
                f"A worker failed: {result} Workers need the model and the data at the same paths."
            )
        return result


class _Lot:
    """Hides samples from Dask, which would search a plain list for tasks, item by item."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


# A worker keeps its latest job's sessions from task to task.
_opened: dict[str, tuple[Device, Counter]] = {}
# A task spreads over all of its worker's threads by itself, so tasks take turns.
_turn = threading.Lock()


def _count_on_worker(
    orders: _Orders, lot: _Lot, anchors: Mapping[str, float] | None
) -> tuple[Tally, str] | str:
    """The tally and the device's name, or else an error's message: the error itself may not pickle."""
    try:
        with _turn:
            if orders.token not in _opened:
                _opened.clear()
                _opened[orders.token] = _open_on_worker(orders)
            device, counter = _opened[orders.token]
            return counter.count(lot.samples, lambda _: None, anchors), device.name
    except CalibError as error:
        return str(error)


def _open_on_worker(orders: _Orders) -> tuple[Device, Counter]:
    from distributed import get_worker

    if orders.version != __version__:
        raise CalibError(
            f"The worker has calib {__version__}, not {orders.version}. Install the same version everywhere."
        )
    model = load_model(orders.path, orders.references)
    if model.sha256 != orders.sha256:
        raise CalibError(f"The worker's {orders.path} is a different model. Copy the same file there.")
    job = CountingJob(model, orders.tensors, orders.feeder, orders.skip_bad, orders.memory, orders.batch_size)
    device = choose_device(orders.device, get_worker().state.nthreads)
    return device, counter_on(device, job)
