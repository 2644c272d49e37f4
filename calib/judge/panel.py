"""The judges of one model, and the scorecard on which they tally one quantized version of it."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.data.batching import Batch
from calib.errors import CalibError, option
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.patterns.head import before_head, reordered
from calib.graph.queries import name_of, reads
from calib.judge.evaluation import Evaluation, OutputNoise
from calib.judge.judge import Change, Check, Hearing, Judge, Judgement, Limits
from calib.judge.kinds.classes import classes
from calib.judge.kinds.detections import detections
from calib.judge.kinds.embeddings import embeddings
from calib.judge.kinds.images import images
from calib.judge.kinds.metric import metric
from calib.judge.kinds.numbers import numbers
from calib.judge.kinds.positions import positions
from calib.judge.noise import Noise, decibels
from calib.judge.pair import Pair, pairs_of, shapes_of
from calib.judge.rules import Rules
from calib.text import counted, some

# In this order, each is offered the outputs of which none before it was sure. The last takes any.
KINDS: list[Callable[[Hearing], Iterable[Judge]]] = [
    metric,
    detections,
    images,
    classes,
    positions,
    embeddings,
    numbers,
]
_CHANGES_KEPT = 12


def judged_tensors(model: Model, rules: Rules) -> tuple[list[str], list[str]]:
    """The outputs, and the tensors before a head. Where a plugin hides every output, those stand in for them."""
    inner = [name for name in before_head(model.ir.graph) if name not in model.blocked]
    outputs = [name for name in model.outputs if name not in model.blocked] or inner or _before_plugins(model)
    return outputs, inner if rules.may_detect and set(inner) != set(outputs) else []


@dataclass(frozen=True, eq=False)
class Panel:
    """`notes` tell the user what was guessed, or left out. `expects_labels` is true if any came with the data."""

    judges: Sequence[Judge]
    rules: Rules
    outputs: Sequence[str]
    inner: Sequence[str]
    reordered: frozenset[str]
    notes: Sequence[str]
    expects_labels: bool
    integers: Sequence[str]

    @classmethod
    def seat(cls, model: Model, rules: Rules, examples: Iterable[tuple[Batch, Feeds]]) -> "Panel":
        """`examples` are a few batches, each with the float model's `judged_tensors`."""
        (outputs, inner), unordered = judged_tensors(model, rules), reordered(model.ir.graph)
        pairs = [pair for batch, fp32 in examples for pair in pairs_of(batch, fp32, fp32, unordered)]
        for pair in pairs:
            _check_float(pair, outputs)
        judges: list[Judge] = []
        open_outputs = outputs
        for kind in KINDS:
            judges += kind(Hearing(model, rules, pairs, open_outputs, inner)) if open_outputs else ()
            taken = {name for judge in judges if judge.is_sure for name in judge.outputs}
            open_outputs = [name for name in outputs if name not in taken]
        expects_labels = bool(rules.box_labels or rules.mask_folder) or any(
            pair.sample.label is not None for pair in pairs
        )
        notes = list(_notes(model, rules, judges, outputs, pairs[0]))
        inner = inner if any(judge.reads_inner for judge in judges) else []
        integers = [name for name in outputs if pairs[0].fp32[name].dtype.kind in "biu"]
        return cls(judges, rules, outputs, inner, unordered, notes, expects_labels, integers)

    @property
    def tensors(self) -> list[str]:
        """What a runner is to give."""
        return list(dict.fromkeys([*self.outputs, *self.inner]))

    @property
    def task(self) -> str:
        return next((judge.task for judge in self.quoted if judge.task != "none"), "none")

    @property
    def quoted(self) -> list[Judge]:
        """Every judge grades, but where two read one output, the figures at the top of a result are the likelier's."""
        chosen: list[Judge] = []
        for judge in self.judges:
            if judge.is_likely and not any(
                {*judge.outputs} <= {*each.outputs} for each in chosen if judge.outputs
            ):
                chosen.append(judge)
        return chosen

    def energies(self, batch: Batch, fp32: Feeds, quantized: Feeds) -> np.ndarray:
        """[parts, 2]: the noise and the signal of each part of a smooth loss. Any number of threads may call it."""
        rows = []
        for pair in self.pairs(batch, fp32, quantized):
            parts = [part for judge in self.judges for part in judge.energies(pair)]
            rows.append([*parts, (math.inf if any(map(pair.is_broken, self.outputs)) else 0.0, 1.0)])
        return np.asarray(np.sum(rows, axis=0, dtype=np.float64))

    @staticmethod
    def losses(energies: Sequence[np.ndarray]) -> np.ndarray:
        """Each batch's share of the worst part's loss. Where `good` ends, their sum is of the order of 1."""
        noise, signal = np.moveaxis(np.array(energies), -1, 0)
        if not (heard := signal.sum(0) > 0).any():
            return np.zeros(len(noise))
        shares = np.nan_to_num(noise[:, heard] / signal.sum(0)[heard], nan=np.inf, posinf=np.inf)
        return np.asarray(shares[:, shares.sum(0).argmax()])

    def scorecard(self, *, detailed: bool = False) -> "Scorecard":
        """A `detailed` one adds breakdowns, the samples that changed most, and the noise in each output."""
        return Scorecard(self, detailed)

    def pairs(self, batch: Batch, fp32: Feeds, quantized: Feeds) -> Iterator[Pair]:
        sides = ({name: side[name] for name in self.tensors if name in side} for side in (fp32, quantized))
        return pairs_of(batch, *sides, self.reordered)  # type: ignore[call-arg,arg-type]


class Scorecard:
    """Add every batch, then ask for the evaluation."""

    def __init__(self, panel: Panel, detailed: bool) -> None:
        self._panel, self._detailed = panel, detailed
        self._judges = [replace(judge) for judge in panel.judges]  # type: ignore[type-var]
        # For each judge, a heap of the samples that changed most.
        self._changes: list[list[tuple[float, int, Change]]] = [[] for _ in self._judges]
        self._noise: dict[str, Noise] = defaultdict(Noise)
        self._distances: dict[str, float] = defaultdict(float)
        self._broken: Counter[str] = Counter()
        self._samples = 0
        self._has_signal = False

    def add(self, batch: Batch, fp32: Feeds, quantized: Feeds) -> None:
        outputs = self._panel.outputs
        for pair in self._panel.pairs(batch, fp32, quantized):
            _check_float(pair, outputs)
            self._samples += 1
            self._broken.update(filter(pair.is_broken, outputs))
            self._has_signal = self._has_signal or any(pair.both(name)[0].any() for name in outputs)
            for judge, worst in zip(self._judges, self._changes, strict=True):
                amount, is_full = judge.add(pair), len(worst) == _CHANGES_KEPT
                if self._detailed and amount > (worst[0][0] if is_full else 0):
                    entry = amount, -self._samples, judge.change(pair)
                    (heapq.heappushpop if is_full else heapq.heappush)(worst, entry)
            for name in outputs if self._detailed else ():
                if pair.fp32[name].dtype.kind in "biuf":
                    self._noise[name].add(*pair.both(name))
                    self._distances[name] += _minkowski(*pair.both(name), self._panel.rules.p)

    def evaluation(self) -> Evaluation:
        panel = self._panel
        quoted = panel.quoted
        judgements = [
            replace(self._judgement(judge, worst), is_quoted=any(each is seated for each in quoted))
            for seated, judge, worst in zip(panel.judges, self._judges, self._changes, strict=True)
        ]
        blank = next((each.blank for each in judgements if each.blank), None)
        if not self._has_signal and not any(each.accuracy for each in judgements):
            blank = blank or "The float model's outputs are zero or empty on every sample."
        unfit = None
        if panel.expects_labels and not any(each.accuracy for each in judgements):
            reasons = (each.unfit_labels for each in judgements if each.unfit_labels)
            unfit = next(
                reasons, f"No output was read as what they label. Set {option('task')} or {option('metric')}."
            )
        outputs = [
            OutputNoise(
                name,
                -math.inf if self._broken[name] else decibels(noise.ratio),
                noise.cosine,
                self._distances[name] / self._samples,
            )
            for name, noise in self._noise.items()
        ]
        return Evaluation(
            judgements, panel.task, self._samples, outputs, blank, unfit, panel.notes, panel.integers
        )

    def _judgement(self, judge: Judge, worst: list[tuple[float, int, Change]]) -> Judgement:
        changes = [change for *_, change in sorted(worst, reverse=True)]
        found = judge.judgement(self._detailed)
        found = replace(found, kind=judge.kind, outputs=judge.outputs, changes=changes)
        if not (name := next((name for name in judge.outputs if self._broken[name]), None)):
            return found
        evidence = f"It gives NaN or infinity in '{name}' for {counted(self._broken[name], 'sample')}."
        figures = [
            replace(each, value=-math.inf) if each.key == "sqnr_db" else each for each in found.figures
        ]
        return replace(
            found, checks=[Check(math.inf, Limits(1, 1), evidence), *found.checks], figures=figures
        )


def _before_plugins(model: Model) -> list[str]:
    """The last tensors that can be computed. With none, the outputs, so that running them names the plugin."""
    hidden = (node for node in model.ir.graph if not model.blocked.isdisjoint(map(name_of, node.outputs)))
    read = {name_of(value) for node in hidden for value in reads(node) if value.producer()}
    usable = read - model.blocked - model.shape_tensors
    return [name for name in model.activations if name in usable] or list(model.outputs)


def _notes(
    model: Model, rules: Rules, judges: Sequence[Judge], outputs: Sequence[str], example: Pair
) -> Iterator[str]:
    if blocked := [name for name in model.outputs if name not in outputs]:
        instead = (
            "" if set(outputs) <= set(model.outputs) else f", so the model is judged at {some(outputs, 3)}"
        )
        yield f"A plugin node hides {some(blocked, 3)}{instead}. Give a NumPy reference for it to judge all."
    if rules.task != "auto":
        return
    if doubtful := [name for judge in judges if not judge.is_sure for name in judge.outputs]:
        yield (
            f"It is not certain that {some(doubtful, 3)} holds scores for classes, so it is also judged as what else "
            f"it may be. If it does, give labels or set {option('task')} to classify."
        )
    elif all(judge.task == "none" for judge in judges) and not rules.metric and _may_detect(example, outputs):
        shapes = shapes_of({name: example.fp32[name] for name in outputs[:3]})
        yield (
            f"The outputs ({shapes}) are of no kind that calib knows, so they are judged as numbers. For a detector "
            f"give {option('decode')}, and for a score of your own {option('metric')}."
        )


def _may_detect(example: Pair, outputs: Sequence[str]) -> bool:
    """Otherwise numbers are just what the user expects them to be judged as."""
    has_rows = any(example.fp32[name].squeeze().ndim > 1 for name in outputs)
    return has_rows and example.takes_image


def _check_float(pair: Pair, outputs: Sequence[str]) -> None:
    for name in outputs:
        array = pair.fp32[name]
        if array.dtype.kind == "f" and array.size and np.isnan(array.flat[0]) and np.isnan(array).all():
            raise CalibError(
                f"{pair.sample.name}: the float model gives NaN in '{name}'. Check the preprocessing."
            )


def _minkowski(fp32: np.ndarray, quantized: np.ndarray, p: float) -> float:
    gaps = np.abs(np.subtract(fp32, quantized, dtype=np.float64))
    # In units of the largest gap, so that a large p neither overflows nor underflows.
    largest = gaps.max(initial=0)
    return float(largest and largest * ((gaps / largest) ** p).sum() ** (1 / p))
