"""`Job`: the model, the data, the device and the goal of one command, checked before any work starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from calib.data.batch_stream import BatchStream
from calib.data.sample import Sample
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.graph.model import Model
from calib.judge.rules import Labels, Rules, labelled
from calib.outputs import Kind, check_outputs
from calib.progress import begin_stage
from calib.quantize.samples import Split, draw, extreme_positions, samples_wanted, split
from calib.quantize.scorer import Scorer
from calib.quantize.search import Goal
from calib.runtime.choice import Workload, choose_device
from calib.runtime.device import Device
from calib.stats.counting.collect import collect
from calib.stats.counting.collection import Kept
from calib.stats.statistics import Statistics

STATISTICS_STAGE = "statistics"


@dataclass(frozen=True, eq=False)
class Job:
    """`to_fit` is how many samples the steps that change weights may have, beside those that any search takes."""

    model: Model
    stream: BatchStream
    rules: Rules
    goal: Goal
    device: Device
    to_fit: int
    # What is kept of a pipe, which cannot be read again.
    _kept: Kept = field(default_factory=Kept)

    @classmethod
    def open(
        cls,
        model: Model,
        stream: BatchStream,
        labels: Labels | None,
        rules: Rules,
        goal: Goal,
        *,
        outputs: Sequence[tuple[PathLike | None, Kind]],
        passes: int,
        to_fit: int = 0,
        **where: Any,
    ) -> "Job":
        """Refuses outputs that would destroy a file, and gates that cannot be measured.

        The job runs the model about `passes` times for each sample, and `where` is as for `choose_device`.
        """
        goal.gates.check_limits(has_metric=rules.metric is not None)
        check_outputs(outputs, inputs=chain([model.path], model.weight_files, stream.source.files))
        stream, rules = labelled(model, stream, labels, rules)
        device = choose_device(**where, workload=Workload(model, stream, passes))
        if goal.gates and stream.count is not None:
            Scorer(device, model, stream, rules).check(goal.gates)
        return cls(model, stream, rules, goal, device, to_fit)

    def count(self, *, keep_samples: bool = True, **options: Any) -> Statistics:
        """The pass over the data. `options` are those of `collect`."""
        begin_stage(STATISTICS_STAGE)
        self._kept.spread = self._wanted
        keep = self._kept if keep_samples and self.stream.count is None else None
        return collect(self.model, self.stream, keep=keep, **{"device": self.device, **options})

    def check_fits(self, statistics: Statistics) -> None:
        """For statistics that stand in for the pass."""
        provenance, remedy = statistics.provenance, f"Leave out {option('from_stats')} to count again."
        if provenance.model_sha256 != self.model.sha256:
            raise CalibError(
                f"The statistics are of another model than {self.model.name}, or other weights. {remedy}"
            )
        if provenance.preprocessing != self.stream.preprocessing:
            raise CalibError(
                f"The statistics were made with the preprocessing '{provenance.preprocessing}', but this run's is "
                f"'{self.stream.preprocessing}'. {remedy}"
            )

    def split(self, statistics: Statistics) -> Split:
        positions, extremes = extreme_positions(statistics), {}

        def noting_extremes() -> Iterator[Sample]:
            for sample in self._kept.samples.values() or self.stream.samples():
                if sample.position in positions:
                    extremes[sample.position] = sample
                yield sample

        drawn = draw(noting_extremes(), self._wanted)
        return split(
            drawn,
            [extremes[position] for position in positions if position in extremes],
            self.stream,
            self.device,
            to_fit=self.to_fit,
            for_gates=bool(self.goal.gates),
        )

    @property
    def _wanted(self) -> int:
        return samples_wanted(self.to_fit, for_gates=bool(self.goal.gates))
