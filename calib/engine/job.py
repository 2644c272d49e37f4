"""What a device is asked to count, what it returns, and how samples make up forward passes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Protocol

import numpy as np

from calib.errors import CalibError
from calib.histogram import Histogram
from calib.model.inputs import Feeds
from calib.model.model import Model
from calib.progress import Advance
from calib.stream.feeder import Feeder
from calib.stream.sample import Sample


@dataclass(frozen=True)
class Job:
    """Count `tensors`. A model's input is counted whatever its type; any other only if it proves to be float."""

    model: Model
    tensors: tuple[str, ...]
    feeder: Feeder
    skip_bad: bool = False
    memory: int | None = None
    batch_size: int | None = None


@dataclass
class Tally:
    """Histograms for each half of the samples. `skipped` says what was wrong with each sample left out."""

    halves: tuple[dict[str, Histogram], dict[str, Histogram]] = field(default_factory=lambda: ({}, {}))
    samples: int = 0
    skipped: list[str] = field(default_factory=list)

    def add(self, half: int, name: str, histogram: Histogram) -> None:
        self.halves[half][name] = self.halves[half].get(name, Histogram()) + histogram

    def absorb(self, other: "Tally") -> None:
        for half, histograms in enumerate(other.halves):
            for name, histogram in histograms.items():
                self.add(half, name, histogram)
        self.samples += other.samples
        self.skipped += other.skipped

    def divided(self, copies: int) -> "Tally":
        first, second = ({name: each.divided(copies) for name, each in half.items()} for half in self.halves)
        return Tally((first, second), self.samples, self.skipped)

    def whole(self) -> dict[str, Histogram]:
        first, second = self.halves
        return {name: first.get(name, Histogram()) + second.get(name, Histogram()) for name in first | second}


class Counter(Protocol):
    def count(
        self, samples: Iterable[Sample], advance: Advance, anchors: Mapping[str, float] | None = None
    ) -> Tally:
        """Count these samples, and only these; it may be called again with more.

        With `anchors`, each tensor is first divided by its own, in float32. `advance` is told of each
        sample that is done or skipped.
        """


class DeviceCounter(Counter, Protocol):
    def close(self) -> None:
        """End its processes now: after a failure, the traceback keeps it alive for as long as it is held."""


@dataclass(frozen=True)
class Pass:
    """One forward pass. Where it holds `copies` of one sample, its histograms must be divided by that."""

    feeds: Feeds
    name: str
    half: int
    samples: int = 1
    copies: int = 1


def half_of(number: int) -> int:
    """The parity of the bits: even-handed for sorted data and for any shard, as odd and even would not be."""
    return number.bit_count() % 2


def groups(samples: Iterable[Sample], model: Model) -> Iterator[list[Sample]]:
    """Samples that share a forward pass: one each, unless the model's batch size is fixed."""
    batch = model.batch or 1
    if batch == 1:
        return ([sample] for sample in samples)
    return (list(group) for _, group in groupby(samples, lambda sample: sample.index // batch))


def passes(group: list[Sample], job: Job, skipped: list[str]) -> list[Pass]:
    """Decode a group. What cannot be decoded goes to `skipped`, if the job allows it."""
    batch = job.model.batch or 1
    half = half_of(group[0].index // batch)
    decoded = []
    for sample in group:
        try:
            each = Pass(job.feeder.feeds(sample), sample.name, half)
            decoded.append(each if _is_one_row(each) else replace(each, half=half_of(sample.index)))
        except CalibError as error:
            if not job.skip_bad:
                raise
            skipped.append(str(error))
    if batch == 1:
        return decoded

    shapes = {tuple(array.shape for array in each.feeds.values()) for each in decoded}
    if len(decoded) == batch and len(shapes) == 1 and _is_one_row(decoded[0]):
        return [Pass(_joined(decoded), decoded[0].name, half, samples=batch)]
    # Padding could not be sliced off again where a Reshape mixes the batch axis, but copies divide out.
    return [
        Pass(_joined([each] * batch), each.name, half, copies=batch) if _is_one_row(each) else each
        for each in decoded
    ]


def _is_one_row(each: Pass) -> bool:
    return all(array.shape[:1] == (1,) for array in each.feeds.values())


def _joined(rows: list[Pass]) -> Feeds:
    return {name: np.concatenate([row.feeds[name] for row in rows]) for name in rows[0].feeds}
