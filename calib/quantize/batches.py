"""Groups samples into the batches that a model takes, and takes its outputs apart again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np

from calib.errors import CalibError, warn
from calib.quantize.machine import Machine, Tensors
from calib.quantize.pieces import size_of
from calib.stream.batches import BatchStream
from calib.stream.sample import Held, Sample

_Item = TypeVar("_Item")

_MEMORY = 2**29


@dataclass(frozen=True)
class Batch:
    """`feeds` has `size` rows: one a sample, then copies that fill a fixed batch."""

    samples: tuple[Sample, ...]
    feeds: Tensors
    size: int
    # The height and width of each sample's image before preprocessing, where it is one.
    image_sizes: tuple[tuple[int, ...] | None, ...]

    def split(self, outputs: Tensors) -> list[Tensors]:
        """Each sample's share of the outputs. One that has no batch axis goes whole to every sample."""
        arrays = {
            name: np.atleast_1d(array) for name, array in outputs.items() if not isinstance(array, list)
        }
        parts = {
            name: [array] * self.size if len(array) % self.size else np.split(array, self.size)
            for name, array in arrays.items()
        }
        return [{name: each[row] for name, each in parts.items()} for row in range(len(self.samples))]

    def trimmed(self, tensors: Tensors) -> Tensors:
        """Inputs or outputs, without the rows of the copies."""
        rows = len(self.samples)
        return {
            name: array[: len(array) // self.size * rows]
            if array.ndim and not len(array) % self.size
            else array
            for name, array in tensors.items()
        }


def grouped(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


def decode(stream: BatchStream, group: Sequence[Sample], size: int) -> list[Batch]:
    """One batch, unless the samples' shapes differ or all are skipped."""
    alike: dict[tuple[tuple[int, ...], ...], list[tuple[Sample, Tensors, tuple[int, ...] | None]]] = {}
    batches = []
    for sample in group:
        try:
            content = sample.load()
            feeds = stream.feeder.feeds(replace(sample, load=Held(content)))
        except CalibError as error:
            if not stream.skip_bad:
                raise
            warn(f"Skipped {error}")
            continue
        entry = (sample, feeds, None if isinstance(content, dict) else content.shape[:2])
        if all(array.shape[:1] == (1,) for array in feeds.values()):
            alike.setdefault(tuple(array.shape for array in feeds.values()), []).append(entry)
        else:  # A whole input, with no batch axis to fill.
            batches.append(Batch((sample,), feeds, 1, entry[2:]))
    for entries in alike.values():
        samples, rows, sizes = zip(*entries, strict=True)
        filled = [rows[index % len(rows)] for index in range(size)]
        feeds = (
            rows[0]
            if len(filled) == 1
            else {name: np.concatenate([row[name] for row in filled]) for name in rows[0]}
        )
        batches.append(Batch(samples, feeds, len(filled), sizes))
    return batches


class Batches:
    """Batches for many passes: decoded once while memory lasts, and after that on every use."""

    def __init__(self, machine: Machine, stream: BatchStream, samples: Iterable[Sample]) -> None:
        self._stream, self._size = stream, machine.model.batch or 1
        self._entries: list[Batch | tuple[Sample, ...]] = []
        self.samples, held = 0, 0
        groups = grouped(samples, self._size)
        for batches in machine.map(lambda group: decode(stream, group, self._size), groups):
            for batch in batches:
                held += size_of(batch.feeds)
                self._entries.append(batch if held <= _MEMORY else batch.samples)
                self.samples += len(batch.samples)
        if not self.samples:
            raise no_samples(stream)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Batch:
        entry = self._entries[index]
        return entry if isinstance(entry, Batch) else decode(self._stream, entry, self._size)[0]

    def count_for(self, samples: int) -> int:
        """How many batches hold so many samples, or all."""
        return min(len(self), -(-samples // self._size))


def shuffled(samples: Sequence[Sample]) -> list[Sample]:
    """Always the same order, in which any first few stand for all, even of a set that is sorted by class."""
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]


def no_samples(stream: BatchStream) -> CalibError:
    return CalibError(f"{stream.source.name}: no usable samples are left. Check the data, and --first-batch.")
