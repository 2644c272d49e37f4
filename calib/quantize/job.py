"""`Job`: the model, the data, the device and the goal of one command, checked before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from calib.data.dataset import Dataset
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.graph.model import Model
from calib.judge.rules import Labels, Rules, labelled
from calib.outputs import Kind, check_outputs
from calib.progress import begin_stage
from calib.quantize.samples import Quota, Split, split
from calib.quantize.scorer import Scorer
from calib.quantize.search import Goal
from calib.runtime.choice import Workload, choose_device
from calib.runtime.device import Device
from calib.stats.counting.collect import collect
from calib.stats.counting.collection import Kept
from calib.stats.merge import warn_if_incomplete
from calib.stats.statistics import Statistics, as_statistics
from calib.usercode import are_alike

STATISTICS_STAGE = "statistics"


@dataclass(frozen=True, eq=False)
class Job:
    model: Model
    dataset: Dataset
    rules: Rules
    goal: Goal
    device: Device
    quota: Quota
    # What is kept of a pipe, which cannot be read again.
    _kept: Kept

    @classmethod
    def open(
        cls,
        model: Model,
        dataset: Dataset,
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

        The job runs the model about `passes` times for each sample, and fits weights on up to `to_fit` samples.
        `where` is as for `choose_device`.
        """
        goal.gates.check_limits(has_metric=rules.metric is not None)
        check_outputs(outputs, inputs=chain([model.path], model.weight_files, dataset.source.files))
        dataset, rules = labelled(model, dataset, labels, rules)
        device = choose_device(**where, workload=Workload(model, dataset, passes))
        if goal.gates and dataset.count is not None:
            Scorer(device, model, dataset, rules).check(goal.gates)
        quota = Quota(to_fit, has_gates=bool(goal.gates))
        return cls(model, dataset, rules, goal, device, quota, Kept(quota.total))

    def count(self, *, keep_samples: bool = True, **options: Any) -> Statistics:
        """The pass over the data. `options` are those of `collect`."""
        begin_stage(STATISTICS_STAGE)
        keep = self._kept if keep_samples and self.dataset.count is None else None
        return collect(self.model, self.dataset, keep=keep, **{"device": self.device, **options})

    def adopt(self, given: Statistics | PathLike, *, match_tensorrt: bool = False) -> Statistics:
        """Statistics that stand in for the pass, if they are of this job."""
        statistics = as_statistics(given)
        provenance, remedy = statistics.provenance, f"Leave out {option('from_stats')} to count again."
        if provenance.model_sha256 != self.model.sha256:
            raise CalibError(
                f"The statistics are of another model than {self.model.name}, or other weights. {remedy}"
            )
        if not are_alike(provenance.preprocessing, self.dataset.preprocessing):
            raise CalibError(
                f"The statistics were made with the preprocessing '{provenance.preprocessing}', but this run's is "
                f"'{self.dataset.preprocessing}'. {remedy}"
            )
        if match_tensorrt and not statistics.replays:
            raise CalibError(f"The statistics were made without {option('match_tensorrt')}. {remedy}")
        warn_if_incomplete(provenance)
        return statistics

    def split(self, statistics: Statistics) -> Split:
        samples = self._kept.samples.values() or self.dataset.samples()
        return split(samples, statistics, self.quota, self.dataset, self.device)
