"""A pass over the data in progress: what has been counted, and the statistics that this makes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from calib.data.dataset import Dataset
from calib.data.sample import Sample
from calib.errors import CalibError, option
from calib.graph.model import Model
from calib.graph.plugins import stock_references
from calib.progress import Advance
from calib.stats.counting.derivation import Derivations
from calib.stats.counting.job import Counter, Tally
from calib.stats.histogram import Histogram
from calib.stats.methods.entropy import Replay
from calib.stats.records import REFERENCE, Part, Provenance
from calib.stats.statistics import Statistics
from calib.stats.summaries import Summaries, joined, turns_of
from calib.usercode import describe_function


class Kept:
    """Samples that `collect` holds on to, for data that cannot be read again, such as a pipe or a generator.

    `samples` has them by position: those of `Statistics.extremes`, and `spread` others from all over the data.
    """

    def __init__(self, spread: int = 0) -> None:
        self.spread = spread
        self.samples: dict[int, Sample] = {}

    def thin(self, summaries: Summaries) -> None:
        positions = list(self.samples)
        spread = [positions[index] for index in turns_of(positions).argsort()[: self.spread]]
        wanted = {*spread, *summaries.holders.ravel().tolist()}
        self.samples = {position: sample for position, sample in self.samples.items() if position in wanted}


class Collection:
    """`position` samples are behind it, each of them counted or skipped."""

    def __init__(
        self, derivations: Derivations, dataset: Dataset, *, replay: bool, kept: Kept | None
    ) -> None:
        self._derivations, self._dataset, self._is_replay = derivations, dataset, replay
        self._remaining = dataset.samples()
        self._tally, self._kept = Tally(), kept
        self._has_all_summaries = True
        self._replays: dict[str, Replay] = {}
        self._input_ranges: dict[str, tuple[float, float]] = {}
        self.platforms: set[str] = set()
        self._references = _described_references(derivations.model)
        self._latest: Sample | None = None
        self.position = 0
        self.is_finished = False

    @property
    def samples(self) -> int:
        return self._tally.samples

    def take(self, fetch: Callable[[Iterator[Sample], None], Sample | None] = next) -> Iterator[Sample]:
        """The samples that are left. Whatever is taken must then be counted."""
        while (sample := fetch(self._remaining, None)) is not None:
            self.position, self._latest = self.position + 1, sample
            if self._kept is not None:
                self._kept.samples[sample.position] = sample
            yield sample
        self.is_finished = True

    def count(self, counter: Counter, samples: Iterable[Sample], advance: Advance) -> None:
        tally = (
            self._replayed(counter, samples, advance) if self._is_replay else counter.count(samples, advance)
        )
        self._tally.absorb(tally)
        if self._kept is not None and self._tally.summaries:
            self._kept.thin(joined(self._tally.summaries))

    def restore(self, saved: Statistics) -> None:
        for _ in islice(self.take(), saved.provenance.parts[0].resume_at if saved.provenance.parts else 0):
            if self._kept is not None and saved.summaries:
                self._kept.thin(saved.summaries)
        first, second = (
            {name: half[name] for name in self._derivations.measured if name in half} for half in saved.halves
        )
        self._tally = Tally((first, second), saved.samples, list(saved.provenance.skipped))
        if saved.summaries and saved.summaries.tensors == self._derivations.measured:
            self._tally.note(saved.summaries)
        else:
            self._has_all_summaries = False
        self._replays = dict(saved.replays)
        self._input_ranges = saved.provenance.input_ranges
        self.platforms.update(saved.provenance.devices)

    def provenance(self, *, resumable: bool = False) -> Provenance:
        model, dataset = self._derivations.model, self._dataset
        identity = dataset.source.identity(self._latest if resumable else None)
        resume_at = self.position if resumable else None
        part = Part(
            dataset.source.name, identity, self.samples, *dataset.selection, *dataset.shard, resume_at
        )
        ranges = dict(self._input_ranges)
        for spec in model.inputs:
            for half in self._tally.halves:
                if (seen := half.get(spec.name)) and seen.total:
                    low, high = ranges.get(spec.name, (seen.minimum, seen.maximum))
                    ranges[spec.name] = min(low, seen.minimum), max(high, seen.maximum)
        return Provenance(
            model=model.name,
            model_sha256=model.sha256,
            preprocessing=dataset.preprocessing,
            parts=(part,),
            platforms=tuple(sorted({*self.platforms, *self._references})),
            input_ranges=ranges,
            skipped=tuple(sorted({*dataset.source.skipped, *self._tally.skipped})),
            left_out=model.left_out,
            replay_batch_size=dataset.batch_size if self._is_replay else None,
        )

    def statistics(self, *, resumable: bool = False) -> Statistics:
        provenance = self.provenance(resumable=resumable)
        if not self.samples:
            remedy = f"Check the data, and any {option('first_batch')} or {option('shard')}."
            if provenance.skipped:
                remedy = f"Every sample was skipped; the first: {provenance.skipped[0]}"
            raise CalibError(f"{self._dataset.source.name} has no samples to calibrate on. {remedy}")
        counted = dict.fromkeys(self._tally.halves[0] | self._tally.halves[1], Histogram())
        halves = [self._derivations.completed(counted | half) for half in self._tally.halves]
        tensors = self._derivations.tensors(halves[0])
        if not tensors:
            raise CalibError(
                f"{provenance.model} has no float tensor to calibrate. Check that it is the right model."
            )
        first, second = ({tensor.name: half[tensor.name] for tensor in tensors} for half in halves)
        replays = {name: self._replays[name] for name in first if self._is_replay}
        summaries = joined(self._tally.summaries) if self._has_all_summaries else None
        return Statistics(tensors, (first, second), provenance, replays, summaries)

    def _replayed(self, counter: Counter, samples: Iterable[Sample], advance: Advance) -> Tally:
        """One batch runs twice: for its peaks, which set TensorRT's ranges, and then to be counted in them."""
        batch = list(samples)
        tally = counter.count(batch, lambda _: None)
        for name, histogram in tally.whole().items():
            self._replays[name] = self._replays.get(name, Replay()).grown(histogram.peak)
        anchors = {name: self._replays.get(name, Replay()).anchor for name in self._derivations.measured}
        for name, histogram in counter.count(batch, advance, anchors).whole().items():
            self._replays[name] = self._replays[name].added(histogram)
        return tally


def _described_references(model: Model) -> list[str]:
    """Those of the user's that the model uses, as they are before the run changes any state of theirs."""
    used = {node.op_type for node in model.ir.graph} & model.references.keys()
    return [
        f"{REFERENCE}{operator}: {describe_function(model.references[operator])}"
        for operator in used
        if model.references[operator] is not stock_references().get(operator)
    ]
