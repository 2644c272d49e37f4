"""What a device is asked to count, what it returns, and how samples make up forward passes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

from calib.data.batching import Batch, Skip, alone, batched, decoded, stacked
from calib.data.feeder import Feeder
from calib.data.sample import Sample
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.progress import Advance
from calib.stats.histogram import Histogram
from calib.stats.summaries import Summaries, joined

_SUMMARIES_BEFORE_JOINING = 128


@dataclass(frozen=True)
class CountingJob:
    """Count `tensors`. A model's input is counted whatever its type; any other only if it proves to be float."""

    model: Model
    tensors: tuple[str, ...]
    feeder: Feeder
    skip_bad: bool = False
    memory: int | None = None
    batch_size: int | None = None

    def skipping_to(self, skipped: list[str]) -> Skip | None:
        return (lambda error: skipped.append(str(error))) if self.skip_bad else None


@dataclass
class Tally:
    """Histograms for each half of the samples. `skipped` says what was wrong with each sample left out."""

    halves: tuple[dict[str, Histogram], dict[str, Histogram]] = field(default_factory=lambda: ({}, {}))
    samples: int = 0
    skipped: list[str] = field(default_factory=list)
    summaries: list[Summaries] = field(default_factory=list)

    def note(self, *summaries: Summaries) -> None:
        self.summaries += summaries
        if len(self.summaries) > _SUMMARIES_BEFORE_JOINING:
            self.summaries = [joined(self.summaries)]

    def add(self, half: int, name: str, histogram: Histogram) -> None:
        self.halves[half][name] = self.halves[half].get(name, Histogram()) + histogram

    def absorb(self, other: "Tally") -> None:
        for half, histograms in enumerate(other.halves):
            for name, histogram in histograms.items():
                self.add(half, name, histogram)
        self.samples += other.samples
        self.skipped += other.skipped
        if other.summaries:
            self.summaries = [joined(self.summaries + other.summaries)]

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


@dataclass(frozen=True)
class Pass:
    """One forward pass. Where it holds `copies` of one sample, its histograms must be divided by that."""

    batch: Batch
    half: int

    @property
    def feeds(self) -> Feeds:
        return self.batch.feeds

    @property
    def name(self) -> str:
        return self.batch.samples[0].name

    @property
    def samples(self) -> int:
        return len(self.batch.samples)

    @property
    def positions(self) -> list[int]:
        return [sample.position for sample in self.batch.samples]

    @property
    def copies(self) -> int:
        return self.batch.size // self.samples


def half_of(number: int) -> int:
    """The parity of the bits: even-handed for sorted data and for any shard, as odd and even would not be."""
    return number.bit_count() % 2


def groups(samples: Iterable[Sample], model: Model) -> Iterator[list[Sample]]:
    """Samples that share a forward pass: one each, unless the model's batch size is fixed."""
    batch = model.batch or 1
    if batch == 1:
        return ([sample] for sample in samples)
    return (list(group) for _, group in groupby(samples, lambda sample: sample.index // batch))


def passes(group: list[Sample], job: CountingJob, skipped: list[str]) -> list[Pass]:
    """Decode a group. What cannot be decoded goes to `skipped`, if the job allows it."""
    size = job.model.batch or 1
    half = half_of(group[0].index // size)
    rows = list(decoded(group, job.feeder, job.skipping_to(skipped)))
    if size == 1:
        return [Pass(alone(row), half) for row in rows]
    if len(batches := batched(rows, size)) == 1 and len(batches[0].samples) == size:
        return [Pass(batches[0], half)]
    # Padding could not be sliced off again where a Reshape mixes the batch axis, but copies divide out.
    return [
        Pass(stacked([row], size), half) if row.is_one_row else Pass(alone(row), half_of(row.sample.index))
        for row in rows
    ]
