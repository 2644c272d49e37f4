"""Samples that are run many times over."""

import copy
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import numpy as np

from calib.data.batching import Batch, attempted, batched, decoded, grouped
from calib.data.dataset import Dataset
from calib.data.sample import Sample
from calib.errors import CalibError, option
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.runtime.device import Device
from calib.runtime.resources import bytes_in


class Batches(Sequence[Batch]):
    """The batches that `model` takes. Each is decoded when it is first used, and kept while `memory` lasts."""

    def __init__(
        self, device: Device, model: Model, dataset: Dataset, samples: Iterable[Sample], memory: int
    ) -> None:
        self._dataset, self._size, self._memory = dataset, model.batch or 1, memory
        self._kept: dict[int, Batch] = {}
        outputs = [name for name in model.outputs if name not in model.blocked]
        run = device.runner(model, outputs) if dataset.skip_bad else None

        def usable(group: Sequence[Sample]) -> list[Sequence[Sample]]:
            """Only decoding shows which samples can share a batch, and only a run on which the model fails."""
            batches = batches_of(dataset, group, self._size)
            if run:
                tried = (attempted(lambda each: run(each.feeds), batch, lambda _: None) for batch in batches)
                batches = [batch for batch, _ in chain.from_iterable(tried)]
            return [batch.samples for batch in batches]

        groups = grouped(samples, self._size)
        self._groups = list(chain(*device.map(usable, groups)) if run or self._size > 1 else groups)
        if not self._groups:
            raise no_samples(dataset)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Batch:  # type: ignore[override]
        group = self._groups[index]
        if (batch := self._kept.get(index)) is None:
            batch = batches_of(self._dataset, group, self._size)[0]
            if (index + 1) * bytes_in(batch.feeds) <= self._memory:
                self._kept[index] = batch
        return batch

    @property
    def samples(self) -> int:
        return sum(map(len, self._groups))

    def first(self, samples: int) -> "Batches":
        """The batches that hold the first so many samples, or all. They share what is kept."""
        some = copy.copy(self)
        some._groups = self._groups[: bisect_left([0, *accumulate(map(len, self._groups))], samples)]
        return some

    def examples(self, count: int, device: Device) -> list[Feeds]:
        """The inputs of the first few batches, and of the largest."""
        is_fixed = all(spec.shape and None not in spec.shape[1:] for spec in self._dataset.feeder.inputs)
        sizes = [0] if is_fixed else list(device.map(lambda at: bytes_in(self[at].feeds), range(len(self))))
        indices = [*range(min(count - 1, len(self))), int(np.argmax(sizes))]
        return [self[index].feeds for index in dict.fromkeys(indices)]


def batches_of(dataset: Dataset, group: Sequence[Sample], size: int) -> list[Batch]:
    return batched(decoded(group, dataset.feeder, dataset.on_bad_sample), size)


def no_samples(dataset: Dataset) -> CalibError:
    return CalibError(
        f"{dataset.source.name} has no usable samples left. Check the data, and any {option('first_batch')}."
    )
