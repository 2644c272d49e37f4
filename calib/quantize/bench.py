"""`Bench`: a job's samples and its float model's results, on which searches run and their results are judged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from calib.data.sample import Sample
from calib.errors import option
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.patterns.layers import find_layers
from calib.judge.evaluation import Evaluation
from calib.judge.judge import GOOD, POOR
from calib.progress import begin_stage
from calib.quantize.job import Job
from calib.quantize.plan.speed import Costs
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.product import Content, Found, Product
from calib.quantize.reference import Reference
from calib.quantize.result import Outcome
from calib.quantize.samples import Split
from calib.quantize.scorer import Scorer
from calib.quantize.search import Search
from calib.quantize.steps.measuring import count_values, is_padded
from calib.quantize.steps.step import Candidate, Context, Step, Target
from calib.runtime.batches import Batches
from calib.stats.checks import FEW_SAMPLES
from calib.stats.histogram import Histogram
from calib.stats.statistics import Statistics
from calib.text import counted

VERDICT_STAGE = "verdict"
_EXAMPLES = 3
# With this SQNR in every output as it is, a result is not refused on the word of samples that are mostly copies.
_SOUND_DB = 20
_SAMPLES_TO_RECOUNT = 256


class Bench:
    """It reads and runs nothing until it is first asked to measure."""

    def __init__(self, job: Job, statistics: Statistics) -> None:
        self.job, self.statistics = job, statistics
        self._costs: dict[Model, Costs] = {}
        self._passed: WeakKeyDictionary[Candidate, bool] = WeakKeyDictionary()

    @cached_property
    def split(self) -> Split:
        return self.job.split(self.statistics)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.job.model, self._choosing.examples(_EXAMPLES, self.job.device))

    def costs(self, model: Model) -> Costs:
        if model not in self._costs:
            self._costs[model] = Costs(model, self.reference.examples[0])
        return self._costs[model]

    def unpadded_statistics(self) -> Statistics:
        """A text model's padding has activations of its own, which would only widen a Q/DQ model's ranges."""
        job, statistics = self.job, self.statistics
        if not self._is_padded:
            return statistics
        names = [tensor.name for tensor in statistics.tensors]
        histograms = count_values(job.device, job.model, names, self._all_data.first(_SAMPLES_TO_RECOUNT))
        return replace(statistics, halves=(histograms, dict.fromkeys(names, Histogram())))

    def search(
        self, target: Target, tables: Mapping[str, Mapping[str, float]], then: Sequence[Step] = ()
    ) -> Found:
        context = self._context(target)
        search = Search(context, self.job.goal, self.reference, self._meets_gates)
        trial = search.best(tables, then)
        context.tidy()
        return Found(trial, search.steps(trial))

    def evaluate(self, model: Model, found: Found | None = None) -> Evaluation:
        """On the held-out samples. Those are random, so only the search's may hold the rare inputs that matter."""
        begin_stage(VERDICT_STAGE)
        (evaluation,) = self._judge.evaluate([model], detailed=True)
        if found and _shows_more(found.trial.score.evaluation, evaluation):
            (evaluation,) = self._scorer.evaluate([model], detailed=True)
        return evaluation

    def judged(
        self,
        content: Content,
        outcome: Outcome,
        remedy: str,
        found: Found | None = None,
        *,
        is_plain: bool = False,
    ) -> Product[Content]:
        """With its verdict, which has the `remedy` if it falls short.

        A poor result is refused, unless the user asked for just that: a plain method's, or one with no float layers.
        """
        goal, evaluation = self.job.goal, outcome.evaluation
        assert evaluation is not None
        # Judges weigh noise against what differs between samples, which among near copies is next to nothing.
        is_in_doubt = self._has_little_variety and all(
            each.sqnr_db > _SOUND_DB for each in evaluation.outputs
        )
        # Of a model whose products are all Einsum or LSTM nodes, TensorRT may quantize more than is simulated.
        is_idle = outcome.quantizes_nothing and any(
            each.inputs for each in find_layers(self.job.model.ir.graph)
        )
        is_useless = is_idle or (is_poor(evaluation) and not is_in_doubt)
        is_refused = is_useless and goal.max_float != 0 and not is_plain
        if is_refused:
            remedy = f"It is not written. {remedy} To have it anyway, set {option('max_float')} to 0."
        falls_short = evaluation.grade != GOOD or goal.gates.missed(evaluation)
        outcome = outcome.judged(goal.gates, remedy if falls_short else None)
        return Product(
            content, outcome, found, list(self._findings(evaluation)), is_refused, len(self.split.held_out)
        )

    @property
    def _has_little_variety(self) -> bool:
        return self.split.count < min(self.split.copies, FEW_SAMPLES)

    def _context(self, target: Target) -> Context:
        split, histograms = self.split, self.statistics.histograms
        # A target that fits nothing to the samples can choose on all of them.
        choosing = data = all_data = self._choosing
        if target.last_steps:
            choosing = choosing.first(len(split.extremes) + len(split.choosing))
            all_data = self._all_data
            data = all_data.first(max(1, len(split.extremes) + len(split.fitting)))
            histograms = {} if self._is_padded else histograms
        return Context(
            device=self.job.device,
            target=target,
            scorer=self._scorer,
            costs=self.costs(target.model),
            histograms=histograms,
            choosing=choosing,
            probed=self._batches(split.probed, 0),
            data=data,
            all_data=all_data,
        )

    def _meets_gates(self, candidate: Candidate) -> bool:
        if candidate not in self._passed:
            (evaluation,) = self._judge.evaluate([simulated(candidate.model, candidate.plan)], detailed=True)
            self._passed[candidate] = not self.job.goal.gates.missed(evaluation)
        return self._passed[candidate]

    def _findings(self, evaluation: Evaluation) -> Iterator[Finding]:
        """What the samples could not measure."""
        if evaluation.blank:
            message = f"The accuracy could not be measured. {evaluation.blank}"
            yield Finding("not-measured", "warning", None, message, "Check the data and the preprocessing.")
        split, remedy = self.split, "Calibrate on a few hundred varied samples."
        if self._has_little_variety:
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
    def _is_padded(self) -> bool:
        return is_padded(self.job.model, self._choosing)

    @cached_property
    def _choosing(self) -> Batches:
        return self._batches(self.split.compared, self.job.device.memory.samples // 2)

    @cached_property
    def _all_data(self) -> Batches:
        split = self.split
        return self._batches(
            [*split.extremes, *split.fitting, *split.choosing], self.job.device.memory.samples
        )

    @cached_property
    def _scorer(self) -> Scorer:
        """Labels would add only time and chance to the choices."""
        job, unlabelled = self.job, replace(self.job.rules, box_labels=None, mask_folder=None)
        return Scorer(job.device, job.model, self._choosing, unlabelled, job.device.memory.outputs)

    @cached_property
    def _judge(self) -> Scorer:
        """Without gates it runs only once or twice, so it keeps no more than spares it a second session."""
        job, held_out, memory = self.job, self.split.held_out, self.job.device.memory
        inputs, outputs = memory.samples // 4, memory.outputs
        if not job.goal.gates:
            inputs, outputs = 0, min(outputs, job.model.weight_bytes)
        samples = self._batches(held_out, inputs) if held_out else self._choosing
        return Scorer(job.device, job.model, samples, job.rules, outputs)

    def _batches(self, samples: Sequence[Sample], memory: int) -> Batches:
        return Batches(self.job.device, self.job.model, self.job.dataset, samples, memory)


def is_poor(evaluation: Evaluation) -> bool:
    """A blank evaluation has that grade too, but it speaks against the data and not against the result."""
    return evaluation.grade == POOR and not evaluation.blank


def _shows_more(searched: Evaluation, held_out: Evaluation) -> bool:
    return not searched.blank if held_out.blank else is_poor(searched) and not is_poor(held_out)
