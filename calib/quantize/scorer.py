"""The one scoring loop: runs the float model and any number of others on the same samples, and judges them."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from calib.data.batching import Batch, attempted, grouped
from calib.data.dataset import Dataset
from calib.errors import CalibError
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.judge.evaluation import Evaluation
from calib.judge.gates import Gates
from calib.judge.panel import Panel, judged_tensors
from calib.judge.rules import Rules
from calib.progress import progress_bar
from calib.runtime.batches import batches_of, no_samples
from calib.runtime.device import Device, Runner
from calib.runtime.resources import bytes_in, return_freed_memory

# The judges are seated from this many samples whose outputs are not all zero, or from as many as fit in these bytes.
_EXAMPLES, _EXAMPLE_BYTES = 16, 2**27

# The number of a group of samples, and what decodes it.
_Job = tuple[int, Callable[[], list[Batch]]]
# A batch, the float model's tensors, and each candidate's.
Pass = tuple[Batch, Feeds, Sequence[Feeds]]


@dataclass(frozen=True)
class Score:
    """`losses` has each batch's share of the panel's smooth loss, for a paired comparison of two candidates."""

    evaluation: Evaluation
    losses: np.ndarray


class Scorer:
    """A `Dataset` is read once. For a sequence of batches, the float outputs are kept while `memory` lasts.

    `panel` is seated from the first batches, unless one is given in place of the rules.
    """

    def __init__(
        self,
        device: Device,
        model: Model,
        data: Sequence[Batch] | Dataset,
        rules: Rules | Panel,
        memory: int = 0,
    ) -> None:
        self._device, self._model, self._data = device, model, data
        self._skip = data.on_bad_sample if isinstance(data, Dataset) else None
        self._kept: dict[int, list[Feeds]] = {}
        self._memory, self._held = memory, 0
        self._jobs: Iterable[_Job] = _jobs(data, model.batch or 1)
        self._count = data.count if isinstance(data, Dataset) else len(data)
        wanted = rules.tensors if isinstance(rules, Panel) else chain(*judged_tensors(model, rules))
        self._float: Runner | None = device.runner(model, list(dict.fromkeys(wanted)))
        examples = [] if isinstance(rules, Panel) else self._examples()
        self.panel = rules if isinstance(rules, Panel) else Panel.seat(model, rules, examples)
        # The inputs of one batch, if any was run.
        self.example = examples[0][0].feeds if examples else None
        self._seen = examples if isinstance(data, Dataset) else []

    def evaluate(
        self, candidates: Sequence[Model | Runner], count: int | None = None, *, detailed: bool = False
    ) -> list[Evaluation]:
        """On the first `count` batches, or on all."""
        scorecards = [self.panel.scorecard(detailed=detailed) for _ in candidates]
        for batch, fp32, results in self.passes(candidates, count):
            for scorecard, quantized in zip(scorecards, results, strict=True):
                scorecard.add(batch, fp32, quantized)
        return [each.evaluation() for each in scorecards]

    def scores(self, candidate: Model | Runner, counts: Sequence[int]) -> Generator[Score, None, None]:
        """On the first so many batches, for each of the rising `counts`. A caller that has seen enough may stop."""
        scorecard, energies = self.panel.scorecard(), []
        for batch, fp32, (quantized,) in self.passes([candidate], counts[-1]):
            scorecard.add(batch, fp32, quantized)
            energies.append(self.panel.energies(batch, fp32, quantized))
            if len(energies) in counts:
                yield Score(scorecard.evaluation(), self.panel.losses(energies))

    def check(self, gates: Gates, *, needs_labels: bool = False) -> None:
        """Refuse, before any work, a gate that cannot be missed or has nothing to measure.

        The float model is judged against itself: on all the batches of a sequence, or on a dataset's examples.
        """
        if not gates or (isinstance(self._data, Dataset) and not self._seen):
            return
        scorecard = self.panel.scorecard()
        is_dataset = isinstance(self._data, Dataset)
        for batch, fp32, *_ in self._seen if is_dataset else self.passes([]):
            scorecard.add(batch, fp32, fp32)
        baseline = scorecard.evaluation()
        # The rest of a dataset may yet hold something to detect, or labels that fit.
        if not (is_dataset and (baseline.blank or baseline.unfit_labels)):
            gates.check(baseline, needs_labels=needs_labels)

    def passes(self, candidates: Sequence[Model | Runner], count: int | None = None) -> Iterator[Pass]:
        self._retire_float()
        runners = [self._runner(each) if isinstance(each, Model) else each for each in candidates]
        is_dataset, batch = isinstance(self._data, Dataset), None
        with progress_bar(
            "Evaluating", self._count if count is None else min(count, self._count or count)
        ) as advance:
            for _, found in self._run(islice(self._jobs, count), runners):
                for batch, fp32, results in found:
                    yield batch, fp32, results
                    advance(len(batch.samples) if is_dataset else 1)
        if batch is None and isinstance(self._data, Dataset):
            raise no_samples(self._data)

    def _retire_float(self) -> None:
        """Where all its outputs can be kept, the float model runs first, so that its session never meets another."""
        if self._float is None or not self._kept or not isinstance(self._jobs, list):
            return
        rest = [job for job in self._jobs if job[0] not in self._kept]
        all_outputs = self._held / len(self._kept) * len(self._jobs)
        if rest and all_outputs < self._memory:
            with progress_bar("Running the float model", len(rest), unit="batches") as advance:
                for _ in self._run(rest, []):
                    advance(1)
        if len(self._kept) == len(self._jobs):
            self._float = None
            return_freed_memory()

    def _runner(self, model: Model) -> Runner:
        # Another tool may have renamed the inner tensors.
        has_inner = all(name in model.values for name in self.panel.inner)
        return self._device.runner(model, self.panel.tensors if has_inner else self.panel.outputs)

    def _examples(self) -> list[tuple[Batch, Feeds]]:
        """Their float outputs are kept, so that they cost no pass of their own."""
        jobs = self._jobs
        head: list[_Job] = []
        if isinstance(jobs, list) and isinstance(self._data, Dataset):
            # The first few of a set that is sorted by class would all be alike.
            rest = iter([jobs[index] for index in np.random.default_rng(0).permutation(len(jobs))])
        else:
            rest = iter(jobs)
        examples: list[tuple[Batch, Feeds]] = []
        useful = held = 0
        while useful < _EXAMPLES and held < _EXAMPLE_BYTES and (some := list(islice(rest, 4))):
            for index, found in self._run(some, []):
                self._keep(index, found)
                head.append((index, partial(list, [batch for batch, *_ in found])))
                for batch, fp32, _ in found:
                    examples.append((batch, fp32))
                    useful += len(batch.samples) * any(
                        isinstance(each, list) or each.any() for each in fp32.values()
                    )
                    held += bytes_in(batch.feeds) + bytes_in(fp32)
        self._jobs = list((dict(jobs) | dict(head)).items()) if isinstance(jobs, list) else chain(head, rest)
        if not examples and isinstance(self._data, Dataset):
            raise no_samples(self._data)
        return examples

    def _run(self, jobs: Iterable[_Job], runners: Sequence[Runner]) -> Iterator[tuple[int, list[Pass]]]:
        def run(stack: list[tuple[int, list[Batch]]]) -> list[tuple[int, list[Pass]]]:
            if len(stack) > 1:
                with suppress(CalibError):  # Running them one by one finds the sample at fault.
                    return self._together(stack, runners)
            return [(index, self._alone(index, batches, runners)) for index, batches in stack]

        for index, found in self._device.map_stacks(run, jobs, lambda job: (job[0], job[1]())):
            if self._held < self._memory:
                self._keep(index, found)
            yield index, found

    def _keep(self, index: int, found: list[Pass]) -> None:
        if index not in self._kept:
            # Copies, because a result would pin its session's whole arena.
            self._kept[index] = [deepcopy(fp32) for _, fp32, _ in found]
            self._held += sum(map(bytes_in, self._kept[index]))

    def _alone(self, index: int, batches: list[Batch], runners: Sequence[Runner]) -> list[Pass]:
        if index in self._kept:
            done = list(zip(batches, self._kept[index], strict=True))
        else:
            run = self._float
            assert run is not None
            done = [
                each for batch in batches for each in attempted(lambda one: run(one.feeds), batch, self._skip)
            ]
        return [(batch, fp32, [runner(batch.feeds) for runner in runners]) for batch, fp32 in done]

    def _together(
        self, stack: list[tuple[int, list[Batch]]], runners: Sequence[Runner]
    ) -> list[tuple[int, list[Pass]]]:
        missing = [batch.feeds for index, batches in stack if index not in self._kept for batch in batches]
        computed = iter(self._float.together(missing) if self._float and missing else ())
        feeds = [batch.feeds for _, batches in stack for batch in batches]
        results = [iter(runner.together(feeds)) for runner in runners]
        found: list[tuple[int, list[Pass]]] = []
        for index, batches in stack:
            floats = self._kept.get(index) or islice(computed, len(batches))
            both = zip(batches, floats, strict=True)
            found.append((index, [(batch, fp32, [next(each) for each in results]) for batch, fp32 in both]))
        return found


def _jobs(data: Sequence[Batch] | Dataset, size: int) -> Iterable[_Job]:
    """A list, unless the data can be read only once."""
    if not isinstance(data, Dataset):
        return [(index, partial(lambda at: [data[at]], index)) for index in range(len(data))]
    # Samples share a pass only where the model insists: a free first axis does not prove them independent.
    jobs = enumerate(partial(batches_of, data, group, size) for group in grouped(data.samples(), size))
    return jobs if data.count is None else list(jobs)
