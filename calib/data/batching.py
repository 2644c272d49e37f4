"""The batcher: decodes samples, stacks them into batches, and takes a batch's outputs apart again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TypeVar

import numpy as np

from calib.data.feeder import Decoded, Feeder
from calib.data.resize import Geometry
from calib.data.sample import Sample
from calib.errors import CalibError
from calib.graph.inputs import Feeds, shape_text

_Item = TypeVar("_Item")
Skip = Callable[[CalibError], None]


@dataclass(frozen=True)
class Batch:
    """`feeds` has `size` rows: one per sample, then copies that fill a fixed batch size."""

    samples: tuple[Sample, ...]
    feeds: Feeds
    size: int
    geometries: tuple[Geometry | None, ...]

    def split(self, outputs: Feeds) -> list[Feeds]:
        """Each sample's rows of the outputs. An output with no batch axis is given whole to every sample."""
        arrays = {
            name: np.atleast_1d(array) for name, array in outputs.items() if not isinstance(array, list)
        }
        parts = {
            name: [array] * self.size if len(array) % self.size else np.split(array, self.size)
            for name, array in arrays.items()
        }
        return [{name: each[row] for name, each in parts.items()} for row in range(len(self.samples))]

    def apart(self) -> list["Batch"]:
        """A batch for each sample, filled with its copies."""
        if len(self.samples) == 1:
            return [self]
        rows = (
            {name: array[row : row + 1] for name, array in self.feeds.items()} for row in range(self.size)
        )
        return [
            stacked([Decoded(*each)], self.size)
            for each in zip(self.samples, rows, self.geometries, strict=False)
        ]

    def trimmed(self, tensors: Feeds) -> Feeds:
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


def decoded(samples: Iterable[Sample], feeder: Feeder, skip: Skip | None) -> Iterator[Decoded]:
    """Decode each sample. An error is passed to `skip` if there is one, and otherwise raised."""
    for sample in samples:
        try:
            row = feeder.decode(sample)
        except CalibError as error:
            if skip is None:
                raise
            skip(error)
        else:
            yield row


def alone(row: Decoded) -> Batch:
    return Batch((row.sample,), row.feeds, 1, (row.geometry,))


def stacked(rows: Sequence[Decoded], size: int | None = None) -> Batch:
    """One batch of `rows`, which repeat to fill `size`: zeros would be counted as data."""
    first, size = rows[0], size or len(rows)
    for row in rows:
        for name, array in first.feeds.items():
            if name not in row.feeds or row.feeds[name].shape != array.shape:
                found = shape_text(row.feeds[name].shape) if name in row.feeds else f"without '{name}'"
                raise CalibError(
                    f"{row.sample.name} is {found}, but {first.sample.name} in its batch is "
                    f"{shape_text(array.shape)}. Give the preprocessing a size, or use batches of 1."
                )
    filled = list(islice(cycle(rows), size))
    feeds = {
        name: array if size == 1 else np.concatenate([np.atleast_1d(row.feeds[name]) for row in filled])
        for name, array in first.feeds.items()
    }
    return Batch(tuple(row.sample for row in rows), feeds, size, tuple(row.geometry for row in rows))


def batched(rows: Iterable[Decoded], size: int) -> list[Batch]:
    """Up to `size` rows as batches: one for each shape, and one for each sample that is a whole input."""
    alike: dict[tuple[tuple[int, ...], ...], list[Decoded]] = {}
    whole = []
    for row in rows:
        if row.is_one_row:
            alike.setdefault(tuple(array.shape for array in row.feeds.values()), []).append(row)
        else:
            whole.append(alone(row))
    return whole + [stacked(each, size) for each in alike.values()]


def attempted(run: Callable[[Batch], _Item], batch: Batch, skip: Skip | None) -> list[tuple[Batch, _Item]]:
    """Run a batch. If the model fails and `skip` is given, retry each sample and keep those that run."""
    try:
        return [(batch, run(batch))]
    except CalibError as error:
        from calib.graph.session import LoadRefusal  # Here, so that batching alone needs no runtime.

        if isinstance(error, LoadRefusal):
            raise
        if skip is None:
            raise CalibError(f"{error} The sample was {batch.samples[0].name}.") from error
        if len(batch.samples) == 1:
            skip(CalibError(f"{batch.samples[0].name}: {error}"))
            return []
    return [result for each in batch.apart() for result in attempted(run, each, skip)]
