"""Samples that are run many times over."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from calib.data.batch_stream import BatchStream
from calib.data.batching import Batch, attempted, batched, decoded, grouped
from calib.data.sample import Sample
from calib.errors import CalibError
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.runtime.device import Device
from calib.runtime.memory import bytes_in


class Dataset(Sequence[Batch]):
    """The batches that `model` takes. They are decoded once while `memory` lasts, and after that on every use."""

    def __init__(
        self, device: Device, model: Model, stream: BatchStream, samples: Iterable[Sample], memory: int
    ) -> None:
        self._stream, self._size = stream, model.batch or 1
        self._entries: list[Batch | tuple[Sample, ...]] = []
        self._sizes: list[int] = []
        self.samples = self.bytes = 0
        run = (
            device.runner(model, [name for name in model.outputs if name not in model.blocked])
            if stream.skip_bad
            else None
        )

        def usable(group: Sequence[Sample]) -> list[Batch]:
            """Only a trial run shows the samples on which the model fails."""
            batches = batches_of(stream, group, self._size)
            if run is None:
                return batches
            tried = (
                attempted(lambda each: run(each.feeds), batch, stream.on_bad_sample) for batch in batches
            )
            return [batch for batch, _ in chain.from_iterable(tried)]

        for batches in device.map(usable, grouped(samples, self._size)):
            for batch in batches:
                fits = self.bytes + (size_of_batch := bytes_in(batch.feeds)) <= memory
                self.bytes += size_of_batch * fits
                self._sizes.append(size_of_batch)
                self._entries.append(batch if fits else batch.samples)
                self.samples += len(batch.samples)
        if not self.samples:
            raise no_samples(stream)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Batch:  # type: ignore[override]
        entry = self._entries[index]
        return entry if isinstance(entry, Batch) else batches_of(self._stream, entry, self._size)[0]

    def examples(self, count: int) -> list[Feeds]:
        """The inputs of the first few batches, and of the largest."""
        indices = [*range(min(count - 1, len(self))), int(np.argmax(self._sizes))]
        return [self[index].feeds for index in dict.fromkeys(indices)]

    def count_for(self, samples: int) -> int:
        """How many batches hold so many samples, or all."""
        return min(len(self), -(-samples // self._size))


def batches_of(stream: BatchStream, group: Sequence[Sample], size: int) -> list[Batch]:
    return batched(decoded(group, stream.feeder, stream.on_bad_sample), size)


def shuffled(samples: Sequence[Sample]) -> list[Sample]:
    """Always the same order, in which any first few stand for all, even of a set that is sorted by class."""
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]


def no_samples(stream: BatchStream) -> CalibError:
    return CalibError(
        f"{stream.source.name} has no usable samples left. Check the data, and any --first-batch."
    )
