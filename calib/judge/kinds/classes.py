"""Scores for classes: one row of them for a sample, as a classifier gives, or one for each position."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import scipy

from calib.errors import CalibError
from calib.graph.operators import Trait, has_trait
from calib.judge.intervals import drop_interval, least_mean, share_interval
from calib.judge.judge import (
    Accuracy,
    Breakdown,
    Change,
    Check,
    Figure,
    Hearing,
    Judge,
    Judgement,
    Limits,
    Part,
)
from calib.judge.kinds.embeddings import USUAL_WIDTHS, ends_in_norm
from calib.judge.kinds.numbers import ROWS_FOR_A_SPREAD, holds_labels, source_of, variety
from calib.judge.noise import Spread, decibels, energy, ratio_of
from calib.judge.pair import Pair, shapes_of
from calib.judge.rules import Rules
from calib.text import counted

# The share of the probability that moves, as the squared Hellinger distance. Every sample adds to it, whether or not
# its answer flips, so a few dozen measure it well. A sample that is ruined outright adds 1.
SHIFT = Limits(0.01, 0.04)
# The noise, against how much the scores differ between samples: where they are known to be for classes, and where
# they only look like it. It catches a model that ignores its input, and flat scores whose probabilities barely move.
_NOISE, _NOISE_IF_GUESSED = Limits(0.1, 0.35), Limits(0.04, 0.2)
# Flat scores can change their order while no probability moves. A good classifier changes half as many answers.
_CHANGED = Limits(0.2, 0.4)
_MANY_CLASSES = 100
# No logit lies further from the others than this, as pixels or prices do.
_WIDEST_LOGITS = 100
# No class's logit varies this many times as much as another's, as a regressor's outputs may.
_UNLIKE_UNITS = 5
_DECISIVE = 0.75
_LEVEL = 0.05
_FEW_SAMPLES = 32


@dataclass(frozen=True)
class Reading:
    """How an output is read as scores. It `is_known` to hold them from its graph, its labels or the user's word."""

    axis: int
    are_probabilities: bool
    is_known: bool
    is_sure: bool

    @classmethod
    def of(cls, hearing: Hearing, name: str, axis: int, *, is_stated: bool) -> "Reading | None":
        """None if the values cannot be scores for classes."""
        arrays, value = hearing.arrays(name), hearing.model.values[name]
        if holds_labels(hearing, name) or any(
            each.dtype.kind != "f" or not each.size or each.shape[axis] < 2 for each in arrays
        ):
            return None
        alike = [_some_rows(each, axis) for each in arrays if each.shape[axis] == arrays[0].shape[axis]]
        rows = np.concatenate(alike).astype(np.float64)
        are_probabilities = bool(rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=1e-2))
        are_logarithms = rows.max() <= 0 and np.allclose(np.exp(rows).sum(1), 1, atol=1e-2)
        if is_stated or are_probabilities or are_logarithms:
            return cls(axis, are_probabilities, is_known=True, is_sure=True)
        if ends_in_norm(value) or has_trait(source_of(value).producer(), Trait.BOUNDED):
            return None
        widths = np.ptp(rows, axis=1)
        if np.median(widths) > _WIDEST_LOGITS:
            return None
        if rows.shape[1] >= _MANY_CLASSES:
            stands_out = _one_stands_out(rows)
            return cls(axis, are_probabilities=False, is_known=stands_out, is_sure=stands_out)
        # Heat maps are level but for a few peaks, and which is highest elsewhere is chance.
        if np.median(widths) < _LEVEL * widths.max():
            return None
        # Values that rise and fall together, as a forecast's do, are not rivals.
        if len(rows) > 1 and rows.mean(1).var() > 10 * (rows - rows.mean(1, keepdims=True)).var(0).mean():
            return None
        is_decisive = (
            np.median(scipy.special.softmax(rows, axis=1).max(1)) >= _DECISIVE
            and len(np.unique(rows.argmax(1))) > 1
        )
        spreads = rows.std(0)
        share_a_unit = len(rows) < ROWS_FOR_A_SPREAD or spreads.max() <= _UNLIKE_UNITS * spreads.min()
        is_sure = bool(is_decisive and share_a_unit and rows.min() < 0)
        return cls(axis, are_probabilities=False, is_known=False, is_sure=is_sure)

    def rows(self, array: np.ndarray) -> np.ndarray:
        """A softmax ignores what is added to all of a row's logits, so their mean is taken out."""
        rows = np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])
        return rows if self.are_probabilities else rows - rows.mean(1, keepdims=True)

    def roots(self, rows: np.ndarray, temperature: float = 1) -> np.ndarray:
        """The square roots of the probabilities."""
        if not self.are_probabilities:
            roots = np.exp((rows - rows.max(1, keepdims=True)) / (2 * temperature))
        elif temperature == 1:
            # As they are, since rounding that loses probability is harm too.
            return np.sqrt(rows.clip(0))
        else:
            roots = rows.clip(np.finfo(rows.dtype).tiny) ** (0.5 / temperature)
        return np.asarray(roots / np.sqrt(np.einsum("rc,rc->r", roots, roots))[:, None])


@dataclass
class Scores(Judge):
    """What is the same for one row of scores and for many."""

    outputs: tuple[str, ...]
    reading: Reading
    rules: Rules
    usual: Spread
    # The `variety` of the examples' answers.
    usual_variety: float
    _spread: Spread = field(init=False, default_factory=Spread)
    _sums: Counter[str] = field(init=False, default_factory=Counter)
    _shifts: list[float] = field(init=False, default_factory=list)
    _answers: Counter[int] = field(init=False, default_factory=Counter)
    # The noise and the signal in each row's mean, which matters if these are no logits but angles or a flow.
    _levels: np.ndarray = field(init=False, default_factory=lambda: np.zeros(2))
    limits = SHIFT
    # That of the smooth loss, on which a search chooses.
    temperature = 1

    @classmethod
    def seated(cls, hearing: Hearing, name: str, reading: Reading) -> "Scores":
        rows = [reading.rows(each) for each in hearing.arrays(name)]
        answers = np.bincount(np.concatenate([each.argmax(1) for each in rows]))
        return cls((name,), reading, hearing.rules, Spread(rows), variety(answers))

    @property
    def is_sure(self) -> bool:  # type: ignore[override]
        return self.reading.is_sure

    @property
    def is_likely(self) -> bool:
        answers_vary = self.usual_variety > variety([1])
        return self.is_sure or (answers_vary and self.usual.width not in USUAL_WIDTHS)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        fp32, quantized = self._rows(pair)
        noise, signal = self.usual.energies(fp32, quantized)
        shift = self._shift(fp32, quantized, self.temperature)
        return [
            (shift, len(fp32) * self.limits.good * self.usual_variety),
            (noise.sum(), signal.sum() * self._noise_limits.good),
        ]

    def _tally(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Returns both models' rows."""
        fp32, quantized = self._rows(pair)
        before, after = self._answers_in(pair, fp32, quantized)
        self._spread.add(fp32, quantized)
        self._shifts.append(self._shift(fp32, quantized))
        self._answers.update(
            {int(n): int(count) for n, count in zip(*np.unique(before, return_counts=True), strict=True)}
        )
        self._sums.update(rows=len(fp32), agreed=int((before == after).sum()))
        self._sums.update(signal=energy(fp32), noise=energy(quantized - fp32))  # type: ignore[call-overload]
        if not self.reading.is_known:
            levels = [each.mean(self.reading.axis) for each in pair.both(self.outputs[0])]
            self._levels += fp32.shape[1] * np.array([energy(levels[1] - levels[0]), energy(levels[0])])
        return fp32, quantized

    def _answers_in(
        self, pair: Pair, fp32: np.ndarray, quantized: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """NaN is never an answer."""
        return fp32.argmax(1), np.full(len(fp32), -1) if pair.is_broken(
            self.outputs[0]
        ) else quantized.argmax(1)

    def _against_float(self, title: str, answers: str) -> tuple[list[Check], list[Figure]]:
        rows, agreed, ratio = max(1, self._sums["rows"]), self._sums["agreed"], self._spread.ratio
        shift, weight = sum(self._shifts) / rows, variety(list(self._answers.values()))
        is_sure = least_mean(self._shifts) * len(self._shifts) / rows / weight > self.limits.good
        # Two answers of thirteen may change in a good model.
        is_enough = rows >= _FEW_SAMPLES or share_interval(agreed, rows)[1] < 0.95
        changes = f"It changes {1 - agreed / rows:.1%} of the float model's {answers}"
        noise = f"{changes}, and the SQNR in what differs between samples is {decibels(ratio):.1f} dB."
        checks = [
            Check(
                shift / weight,
                self.limits,
                f"{changes}, and shifts {shift:.1%} of the probability.",
                is_sure and is_enough,
            ),
            Check(ratio, self._noise_limits, noise, is_enough),
        ]
        if not self.reading.is_known:
            moved = ratio_of(self._levels[0], self._levels[1] + self._sums["signal"])
            together = (
                f"The values of '{self.outputs[0]}' move together, with an SQNR of {decibels(moved):.1f} dB."
            )
            checks.append(Check(moved, _NOISE_IF_GUESSED, together, is_enough))
        if self.is_likely:
            is_beyond_chance = 1 - share_interval(agreed, rows)[1] > _CHANGED.good
            checks.append(Check(1 - agreed / rows, _CHANGED, f"{changes}.", is_beyond_chance))
        sqnr = decibels(ratio_of(self._sums["noise"], self._sums["signal"]))
        agreement = Figure.share("agreement", title, agreed, rows)
        figures = [
            Figure("sqnr_db", "Logit SQNR", sqnr, "decibels"),
            Figure("varying_sqnr_db", "SQNR of what differs", decibels(ratio), "decibels"),
            # The positions of one sample are not independent, so they have no interval.
            agreement if rows == len(self._shifts) else replace(agreement, interval=None),
            Figure("probability_shift", "Probability shifted", shift),
        ]
        return checks, figures

    @property
    def _noise_limits(self) -> Limits:
        return _NOISE_IF_GUESSED if self.reading.is_sure and not self.reading.is_known else _NOISE

    def _rows(self, pair: Pair) -> list[np.ndarray]:
        return [self.reading.rows(each) for each in pair.both(self.outputs[0])]

    def _shift(self, fp32: np.ndarray, quantized: np.ndarray, temperature: float = 1) -> float:
        return energy(self.reading.roots(quantized, temperature) - self.reading.roots(fp32, temperature)) / 2

    def _name(self, number: int) -> str:
        return self.rules.class_names.get(number, f"class {number}")


def classes(hearing: Hearing) -> Iterator[Judge]:
    rules, found = hearing.rules, False
    for name in hearing.outputs if rules.task in ("auto", "classify") else ():
        arrays = hearing.arrays(name)
        if not all(each.ndim > 1 and 1 < each.size == max(each.shape[1:]) for each in arrays):
            continue
        axis = 1 + int(np.argmax(arrays[0].shape[1:]))
        labels = [_class_of(pair.sample.label, arrays[0].size, rules) for pair in hearing.examples]
        hits = sum(each.argmax() == label for each, label in zip(arrays, labels, strict=True))
        # Class labels say what a model's only output is. Of several, they belong to the one that gets them right.
        is_labelled = None not in labels and (len(hearing.outputs) == 1 or 2 * hits > len(labels))
        is_stated = rules.task == "classify" or is_labelled
        if reading := Reading.of(hearing, name, axis, is_stated=is_stated):
            found = True
            yield Classes.seated(hearing, name, reading)
    if (
        rules.task == "classify"
        and not found
        and all(each.ndim < 3 for each in hearing.examples[0].fp32.values())
    ):
        raise CalibError(
            "The task classify needs an output of [batch, classes], but the model gives "
            f"{shapes_of(hearing.examples[0].fp32)}. Choose another task."
        )


@dataclass(frozen=True)
class _Answer:
    """A sample's label and both models' answers. `ranks` say how many classes each puts before the label."""

    label: int | None
    fp32: int
    quantized: int
    ranks: tuple[float, float]


@dataclass
class Classes(Scores):
    kind = "classes"
    task = "classify"
    # With one row a sample, two close calls would rule a probe. Softened, each sample's runners-up count too.
    temperature = 2
    _samples: list[_Answer] = field(init=False, default_factory=list)
    _strange: list[str] = field(init=False, default_factory=list)

    def add(self, pair: Pair) -> float:
        fp32, quantized = self._tally(pair)
        before, after = (int(each[0]) for each in self._answers_in(pair, fp32, quantized))
        label, ranks = _class_of(pair.sample.label, fp32.shape[1], self.rules), (math.inf, math.inf)
        if label is not None:
            ranks = _rank(fp32[0], label), math.inf if after < 0 else _rank(quantized[0], label)
        elif pair.sample.label is not None:
            self._strange.append(
                f"{pair.sample.name} has the label '{pair.sample.label}', but the model's classes run from 0 to "
                f"{fp32.shape[1] - 1}. Number the labels from 0."
            )
        self._samples.append(_Answer(label, before, after, ranks))
        return self._shifts[-1] * (before != after)

    def change(self, pair: Pair) -> Change:
        last = self._samples[-1]
        after = "NaN" if last.quantized < 0 else self._name(last.quantized)
        label = "" if last.label is None else f"; the label is {self._name(last.label)}"
        return Change(
            pair.sample, f"FP32 says {self._name(last.fp32)}, and the quantized model {after}{label}"
        )

    def judgement(self, detailed: bool) -> Judgement:
        checks, figures = self._against_float("Top-1 agreement", "answers")
        labelled = [each for each in self._samples if each.label is not None]
        unfit, accuracy = self._why_unfit(labelled), None
        if labelled and not self._strange:
            before, after = np.array([each.ranks for each in labelled]).T
            figures += [
                Figure.share(
                    f"top{k}", f"Top-{k}", int((after < k).sum()), len(labelled), int((before < k).sum())
                )
                for k in (1, 5)
            ]
            if len(labelled) < len(self._samples):
                figures.append(Figure("labelled", "Samples with a label", len(labelled), "number"))
            if not unfit:
                lost, won = int(((before < 1) & (after >= 1)).sum()), int(((after < 1) & (before >= 1)).sum())
                interval = drop_interval(lost, won, len(labelled))
                accuracy = Accuracy.of(
                    "Top-1", float((before < 1).mean()), float((after < 1).mean()), interval, len(labelled)
                )
                figures.append(Figure("drop", "Top-1 drop", accuracy.drop, interval=interval))
        breakdowns = [self._by_class(has_labels=accuracy is not None)] if detailed and self.is_likely else []
        return Judgement(checks, figures, accuracy, breakdowns, unfit_labels=unfit)

    def _why_unfit(self, labelled: Sequence[_Answer]) -> str | None:
        if self._strange or not labelled:
            return next(iter(self._strange), None)
        if 2 * len(labelled) < len(self._samples):
            return f"Only {len(labelled):,} of {counted(len(self._samples), 'sample')} have a label. Label them all."
        count, labels = len(labelled), Counter(each.label for each in labelled)
        right = sum(each.fp32 == each.label for each in labelled) / count
        chance = sum(labels[each.fp32] for each in labelled) / count**2
        if right < min(
            _DECISIVE, chance + max(0.1 * (1 - chance), 2 * math.sqrt(chance * (1 - chance) / count))
        ):
            return (
                f"The float model gets {right:.1%} of the labels right, which is little better than chance. "
                "Check the preprocessing, and that the labels are in order and count from 0."
            )
        return None

    def _by_class(self, *, has_labels: bool) -> Breakdown:
        """Without labels, the float model's answers stand in for them."""
        hits = defaultdict(list)
        for each in self._samples:
            if (right := each.label if has_labels else each.fp32) is not None:
                hits[right].append((each.fp32 == right, each.quantized == right))
        names = self.rules.class_names
        parts = [
            Part(n, names.get(n), len(hits[n]), *np.mean(hits[n], axis=0).tolist()) for n in sorted(hits)
        ]
        return Breakdown("class", "Top-1", parts)


def _some_rows(array: np.ndarray, axis: int) -> np.ndarray:
    """Enough of a large output to tell what it is."""
    rows = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])
    return rows[:: 1 + rows.size // 2**17]


def _one_stands_out(rows: np.ndarray) -> bool:
    """Whether the best of each row lies further above the rest than chance would put it, as no embedding's does."""
    centred = rows - rows.mean(1, keepdims=True)
    by_chance = math.sqrt(2 * math.log(rows.shape[1]))
    if rows.min() >= 0 or not np.median(centred.max(1) - by_chance * centred.std(1)) > 0:
        return False
    # An embedding may have a few channels that are always large, or of either sign.
    is_lopsided = np.median(centred.max(1) + 1.3 * centred.min(1)) > 0
    return rows.shape[1] not in USUAL_WIDTHS or bool(
        is_lopsided and 2 * np.bincount(rows.argmax(1)).max() <= len(rows)
    )


def _class_of(label: Any, count: int, rules: Rules) -> int | None:
    if isinstance(label, str):
        return next(
            (number for number, name in rules.class_names.items() if name == label and number < count), None
        )
    is_index = isinstance(label, Integral) or (isinstance(label, float) and label.is_integer())
    return int(label) if is_index and 0 <= int(label) < count else None


def _rank(scores: np.ndarray, label: int) -> int:
    """How many classes come before `label`. Ties go to the lower index, as in argmax."""
    return int((scores > scores[label]).sum() + (scores[:label] == scores[label]).sum())
