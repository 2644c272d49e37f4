"""`Bench`: a job's samples and its float model's results, on which searches run and their results are judged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from calib.data.sample import Sample
from calib.errors import warn
from calib.findings import Finding, one_per_rule
from calib.graph.model import Model
from calib.judge.evaluation import Evaluation
from calib.judge.judge import GOOD, POOR
from calib.progress import begin_stage
from calib.quantize.evaluate import tell_of
from calib.quantize.job import Job
from calib.quantize.plan.speed import Costs
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.reference import Reference
from calib.quantize.result import StepRow
from calib.quantize.samples import TO_CHOOSE_ON
from calib.quantize.scorer import Scorer
from calib.quantize.search import Search
from calib.quantize.steps.measuring import count_values, is_padded
from calib.quantize.steps.probe import PROBE_SAMPLES
from calib.quantize.steps.step import Candidate, Context, Step, Target, Trial
from calib.runtime.batches import Batches
from calib.stats.checks import FEW_SAMPLES
from calib.stats.histogram import Histogram
from calib.stats.statistics import Statistics
from calib.text import counted

VERDICT_STAGE = "verdict"
_EXAMPLES = 3
_SAMPLES_TO_RECOUNT = 256


@dataclass(frozen=True)
class Found:
    """What a search ended with, and all that it tried."""

    trial: Trial
    steps: Sequence[StepRow]

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate

    @property
    def method(self) -> str:
        return self.trial.lineage[0].step


class Bench:
    def __init__(self, job: Job, statistics: Statistics) -> None:
        self.job, self.statistics, self.split = job, statistics, job.split(statistics)
        split, half = self.split, PROBE_SAMPLES // 2
        # Methods are first tried on a few samples, of which not too many should be extreme.
        ordinary = [*split.choosing[: 3 * half], *split.extremes[half:], *split.choosing[3 * half :]]
        choosing = [*split.extremes[:half], *ordinary, *split.fitting][:TO_CHOOSE_ON]
        self._choosing = self._batches(choosing, job.device.memory.samples // 2)
        self._probed = self._batches(choosing[:half] + choosing[half:][-half:], 0)
        self.reference = Reference(job.model, self._choosing.examples(_EXAMPLES, job.device))
        self._costs: dict[Model, Costs] = {}
        # Labels would add only time and chance to the choices.
        rules = replace(job.rules, box_labels=None, mask_folder=None)
        self._scorer = Scorer(job.device, job.model, self._choosing, rules)

    def costs(self, model: Model) -> Costs:
        if model not in self._costs:
            self._costs[model] = Costs(model, self.reference.examples[0])
        return self._costs[model]

    def unpadded_statistics(self) -> Statistics:
        """A text model's padding has activations of its own, which would only widen a Q/DQ model's ranges."""
        job, statistics = self.job, self.statistics
        if not is_padded(job.model, self._choosing):
            return statistics
        names = [tensor.name for tensor in statistics.tensors]
        histograms = count_values(job.device, job.model, names, self._all_data.first(_SAMPLES_TO_RECOUNT))
        return replace(statistics, halves=(histograms, dict.fromkeys(names, Histogram())))

    def search(
        self, target: Target, tables: Mapping[str, Mapping[str, float]], then: Sequence[Step] = ()
    ) -> Found:
        job, split = self.job, self.split
        # A target that fits nothing to the samples can choose on all of them.
        choosing = data = everything = self._choosing
        if target.last_steps:
            choosing = choosing.first(len(split.extremes) + len(split.choosing))
            everything = self._all_data
            data = everything.first(len(split.extremes) + len(split.fitting))
        histograms = (
            {} if target.last_steps and is_padded(job.model, self._choosing) else self.statistics.histograms
        )
        context = Context(
            job.device,
            target,
            self._scorer,
            self.costs(target.model),
            histograms,
            choosing,
            self._probed,
            data,
            everything,
        )

        def passes(candidate: Candidate) -> bool:
            if candidate not in verdicts:
                (evaluation,) = self._judge.evaluate(
                    [simulated(candidate.model, candidate.plan)], detailed=True
                )
                verdicts[candidate] = not job.goal.gates.missed(evaluation)
            return verdicts[candidate]

        verdicts: WeakKeyDictionary[Candidate, bool] = WeakKeyDictionary()
        search = Search(context, job.goal, self.reference, passes)
        trial = search.best(tables, then)
        context.tidy()
        return Found(trial, search.steps(trial))

    def evaluate(self, model: Model, found: Found | None = None) -> Evaluation:
        """On the held-out samples. Those are random, so only the search's may show that rare inputs are ruined."""
        begin_stage(VERDICT_STAGE)
        (evaluation,) = self._judge.evaluate([model], detailed=True)
        if found and evaluation.grade == GOOD and found.trial.score.evaluation.grade == POOR:
            (evaluation,) = self._scorer.evaluate([model], detailed=True)
        tell_of(evaluation)
        return evaluation

    def refuses(self, evaluation: Evaluation) -> bool:
        """A poor result is not written, unless it was asked for with no float layers."""
        return evaluation.grade == POOR and not evaluation.blank and self.job.goal.max_float != 0

    def findings(self) -> Iterator[Finding]:
        """What the samples were too few to measure."""
        split, remedy = self.split, "Calibrate on a few hundred varied samples."
        if split.copies > split.count and split.count < FEW_SAMPLES:
            message = (
                f"Most samples repeat others, so the result was measured on only {split.count:,} of them."
            )
            yield Finding("repeated-samples", "warning", None, message, remedy)
        if not split.held_out:
            message = (
                f"With {counted(split.count, 'sample')} none can be held out, so the verdict is too hopeful."
            )
            yield Finding("none-held-out", "warning", None, message, remedy)

    @cached_property
    def _all_data(self) -> Batches:
        split = self.split
        return self._batches(
            [*split.extremes, *split.fitting, *split.choosing], self.job.device.memory.samples
        )

    @cached_property
    def _judge(self) -> Scorer:
        job = self.job
        samples = (
            self._batches(self.split.held_out, job.device.memory.samples // 4)
            if self.split.held_out
            else self._choosing
        )
        return Scorer(job.device, job.model, samples, job.rules)

    def _batches(self, samples: Sequence[Sample], memory: int) -> Batches:
        return Batches(self.job.device, self.job.model, self.job.stream, samples, memory)


def tell_findings(findings: Sequence[Finding]) -> None:
    for each in one_per_rule(findings):
        warn(f"{each.message} {each.remedy}")
