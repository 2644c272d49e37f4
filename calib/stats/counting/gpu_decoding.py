"""Decodes samples on all cores, in order, a little ahead of the GPU.

Threads alone would compete with the launching thread for the GIL, so where it pays, each thread
hands its samples to a worker process. This module is all that a worker imports: it must not import PyTorch.
"""

import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, cast

import numpy as np

from calib.data.feeder import Decoded, Feeder
from calib.data.preprocess import Preprocess
from calib.data.sample import Held, Sample, failing
from calib.errors import CalibError
from calib.graph.inputs import Feeds

# Stands in for the input's name where the value is 8-bit pixels, still to be normalised on the GPU.
PIXELS = ""
_CHUNK_BYTES, _CHUNK_SAMPLES = 2**21, 256
# For fewer samples, workers take longer to start than they save.
_MIN_SAMPLES_FOR_WORKERS = 200
_WORKER_CODE = (
    "import sys; sys.path[:] = sys.argv[1:]; from calib.stats.counting.gpu_decoding import serve; serve()"
)
_LENGTH = struct.Struct("Q")


def decode(feeder: Feeder, sample: Sample) -> Feeds:
    content = sample.load()
    loaded = replace(sample, load=Held(content))
    if isinstance(content, np.ndarray) and content.dtype == np.uint8 and _gpu_can_normalise(feeder):
        return {PIXELS: np.ascontiguousarray(feeder.pixels(loaded))[np.newaxis]}
    return feeder.feeds(loaded)


def _gpu_can_normalise(feeder: Feeder) -> bool:
    return isinstance(feeder.preprocess, Preprocess) and len(feeder.inputs) == 1 and "N" in feeder.image.axes


def uniformly_normalised(group: list[Sample], feeder: Feeder) -> list[Sample]:
    """Decoded samples that can share a pass: if one was normalised on the host, all must be."""
    if len(group) == 1:
        return group
    feeds = [cast(Feeds, sample.load.content) if isinstance(sample.load, Held) else {} for sample in group]
    if all(PIXELS in each or not each for each in feeds):
        return group
    return [
        replace(sample, load=Held(feeder.normalised(each[PIXELS][0]))) if PIXELS in each else sample
        for sample, each in zip(group, feeds, strict=True)
    ]


class AlreadyDecoded(Feeder):
    """The feeder for the samples that a `Decoder` yields."""

    def decode(self, sample: Sample) -> Decoded:
        return Decoded(sample, cast(Feeds, sample.load()))


class Decoder:
    def __init__(self, feeder: Feeder, threads: int) -> None:
        self._feeder, self._threads = feeder, threads
        # A user's function may not pickle, and arrays have nothing to decode.
        self._can_use_workers = os.name == "posix" and isinstance(feeder.preprocess, Preprocess)
        self._workers: dict[int, _Worker] = {}
        self._pool = ThreadPoolExecutor(threads, "calib-decode")
        self._chunk, self._taken = 1, 0

    def decoded(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """The same samples, whose `load` now returns their feeds at once, or raises what decoding raised."""
        remaining = iter(samples)
        pending: deque[Future[list[Sample]]] = deque()
        while True:
            while len(pending) < 2 * self._threads and (chunk := list(islice(remaining, self._chunk))):
                self._taken += len(chunk)
                pending.append(self._pool.submit(self._decode_chunk, chunk))
            if not pending:
                return
            yield from pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._can_use_workers = False
        for worker in list(self._workers.values()):
            worker.close()

    def _decode_chunk(self, samples: Sequence[Sample]) -> list[Sample]:
        results, size = [], 0
        for sample, feeds in zip(samples, self._by_worker(samples), strict=True):
            try:
                feeds = feeds or decode(self._feeder, sample)
            except CalibError as error:
                results.append(replace(sample, load=failing(str(error))))
            else:
                results.append(replace(sample, load=Held(feeds)))
                size += sum(array.nbytes for array in feeds.values())
        self._chunk = min(max(_CHUNK_BYTES * len(samples) // (size or _CHUNK_BYTES), 1), _CHUNK_SAMPLES)
        return results

    def _by_worker(self, samples: Sequence[Sample]) -> Sequence[Feeds | None]:
        """None for what a worker did not decode. The thread then tries itself, and so raises or warns."""
        if self._can_use_workers and self._taken > _MIN_SAMPLES_FOR_WORKERS:
            try:
                if threading.get_ident() not in self._workers:
                    self._workers[threading.get_ident()] = _Worker()
                if (worker := self._workers[threading.get_ident()]).is_ready():
                    _send(worker.connection, (self._feeder, samples))
                    return _receive(worker.connection)
            except (OSError, EOFError):
                self._can_use_workers = False
        return [None] * len(samples)


class _Worker:
    """A fresh interpreter: `multiprocessing` would fork a process that holds a GPU, or rerun its script."""

    def __init__(self) -> None:
        self._has_started = False
        self.connection, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_CODE, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def is_ready(self) -> bool:
        """Never waits, so the thread can decode while its worker starts."""
        if not self._has_started:
            with suppress(BlockingIOError):
                self.connection.recv(1, socket.MSG_DONTWAIT)
                self._has_started = True
        return self._has_started

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


def serve() -> None:
    """A worker's main loop, which ends when its connection closes."""
    warnings.simplefilter("error")
    os.nice(5)  # The thread that launches kernels must never wait for a core.
    connection = socket.socket(fileno=sys.stdin.fileno())
    connection.send(b"!")
    while True:
        feeder, samples = _receive(connection)
        results: list[Feeds | None] = [None] * len(samples)
        for index, sample in enumerate(samples):
            with suppress(Exception):
                results[index] = decode(feeder, sample)
        _send(connection, results)


def _send(connection: socket.socket, message: object) -> None:
    """Arrays travel beside the pickle, so that the receiver never copies them while it holds the lock."""
    arrays: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    views = [array.raw() for array in arrays]
    head = pickle.dumps((body, [len(view) for view in views]))
    connection.sendall(b"".join([_LENGTH.pack(len(head)), head, *views]))


def _receive(connection: socket.socket) -> Any:
    body, sizes = pickle.loads(_read(connection, *_LENGTH.unpack(_read(connection, _LENGTH.size))))
    block = _read(connection, sum(sizes))
    ends = accumulate(sizes)
    return pickle.loads(
        body, buffers=[block[end - size : end] for end, size in zip(ends, sizes, strict=True)]
    )


def _read(connection: socket.socket, size: int) -> memoryview:
    block, filled = np.empty(size, np.uint8).data, 0
    while filled < size:
        if not (received := connection.recv_into(block[filled:], 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += received
    return block
