"""What every judge is told, and what it answers. Nothing outside `kinds` knows one kind from another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from calib.data.sample import Sample
from calib.graph.model import Model
from calib.judge.intervals import Interval, share_interval
from calib.judge.pair import Pair

if TYPE_CHECKING:
    from calib.judge.rules import Rules

GOOD, FAIR, POOR = GRADES = ("good", "fair", "poor")
_ROUNDING = 1e-12
# On fewer, three flips are several points, and most classes have too few boxes for a bootstrap to resample.
_ENOUGH_LABELS = 300
_STYLES = {"share": "{:.1%}", "decibels": "{:.1f} dB", "cosine": "{:.5f}", "number": "{:,.6g}"}


@dataclass(frozen=True)
class Figure:
    """One row of a result, under `key` in JSON. One that the float model has too is `key_fp32` and `key_int8`."""

    key: str
    title: str
    value: float | None
    style: Literal["share", "decibels", "cosine", "number"] = "share"
    interval: Interval | None = None
    fp32: "Figure | None" = None

    @classmethod
    def share(cls, key: str, title: str, hits: int, total: int, fp32_hits: int | None = None) -> "Figure":
        fp32 = None if fp32_hits is None else cls.share(key, title, fp32_hits, total)
        return cls(key, title, hits / total if total else None, "share", share_interval(hits, total), fp32)

    @classmethod
    def paired(
        cls, key: str, title: str, fp32: float, quantized: float, style: Literal["share", "number"] = "share"
    ) -> "Figure":
        return cls(key, title, quantized, style, fp32=cls(key, title, fp32, style))

    @property
    def text(self) -> str:
        if self.value is None:
            return "-"
        brackets = " [{:.1f}, {:.1f}]".format(*(100 * end for end in self.interval)) if self.interval else ""
        return _STYLES[self.style].format(self.value) + brackets

    def to_dict(self) -> dict[str, Any]:
        sides = {f"{self.key}_fp32": self.fp32, f"{self.key}_int8": self} if self.fp32 else {self.key: self}
        intervals = {f"{key}_interval": side.interval for key, side in sides.items() if side.interval}
        return {key: side.value for key, side in sides.items()} | intervals


@dataclass(frozen=True)
class Limits:
    """The most harm of some kind that a good model does, and a fair one."""

    good: float
    fair: float


@dataclass(frozen=True)
class Check:
    """One measure of harm, as a share: 0 is none, and from a half on the output is ruined.

    `is_sure` is false where other samples might well have put the harm within the limit.
    """

    harm: float
    limits: Limits
    evidence: str
    is_sure: bool = True

    @property
    def loss(self) -> float:
        """Up to 1 is good, which is meant to be about one point of accuracy."""
        return math.inf if math.isnan(self.harm) else self.harm / self.limits.good

    @property
    def is_ruin(self) -> bool:
        return not self.harm < 0.5

    @property
    def grade(self) -> str:
        if self.harm <= self.limits.good + _ROUNDING:
            return GOOD
        may_be_chance = not self.is_sure and not self.is_ruin
        return FAIR if may_be_chance or self.harm <= self.limits.fair + _ROUNDING else POOR

    @property
    def severity(self) -> tuple[int, bool, float]:
        return GRADES.index(self.grade), self.is_sure or self.grade == GOOD, self.loss


@dataclass(frozen=True)
class Accuracy:
    """What labels, or a metric, add: the `drop` that gates limit, and a check of it."""

    drop: float
    check: Check

    @classmethod
    def of(
        cls, title: str, fp32: float, quantized: float, interval: Interval | None, samples: int
    ) -> "Accuracy":
        """For a share such as top-1. A drop that is within chance is left to the other checks to grade."""
        drop, limits = fp32 - quantized, Limits(0.01, min(0.03, max(0.01, fp32 / 4)))
        before, after = f"{fp32:.1%}", f"{quantized:.1%}"
        evidence = (
            f"{title} stays at {before}" if before == after else f"{title} goes from {before} to {after}"
        )
        least = interval[0] if interval else drop
        is_few = samples < _ENOUGH_LABELS
        may_be_chance = least <= 2 * limits.fair if is_few else least <= 0 and drop <= limits.fair
        if may_be_chance and drop > limits.good + _ROUNDING:
            return cls(
                drop, Check(limits.good, limits, f"{evidence}, which on so few samples may be chance.")
            )
        return cls(drop, Check(drop, limits, f"{evidence}.", least > 0))


@dataclass(frozen=True)
class Part:
    """A class or a size: how many of it there are, and what each model scores on it."""

    id: int | str
    name: str | None
    count: int
    fp32: float
    quantized: float

    @property
    def title(self) -> str:
        return self.name or f"class {self.id}"


@dataclass(frozen=True)
class Breakdown:
    """The figure called `score`, for each `by`: class or size."""

    by: str
    score: str
    parts: Sequence[Part]

    @property
    def costliest(self) -> list[Part]:
        """By each part's loss times its count, so that a class seen once does not come first by chance."""
        return sorted(self.parts, key=lambda part: (part.quantized - part.fp32) * part.count)

    def to_dict(self) -> dict[str, Any]:
        rows = [
            {
                self.by: each.id,
                "name": each.name,
                "count": each.count,
                "fp32": each.fp32,
                "int8": each.quantized,
            }
            for each in self.parts
        ]
        return {f"per_{self.by}": rows}


@dataclass(frozen=True)
class Mark:
    """A box to draw on a sample. `corners` are left, top, right and bottom, as fractions of the image."""

    corners: tuple[float, ...]
    label: str
    fate: Literal["kept", "lost", "invented", "changed"]


@dataclass(frozen=True)
class Change:
    """What quantizing did to one sample, in words and as something to draw. Each pair has the float model's first.

    `maps` are a class for each pixel, `images` are floats as [height, width] or [channels, height, width], and
    `texts` are the answers at each position.
    """

    sample: Sample
    text: str
    boxes: Sequence[Mark] = ()
    maps: tuple[np.ndarray, np.ndarray] | None = None
    images: tuple[np.ndarray, np.ndarray] | None = None
    texts: tuple[Sequence[str], Sequence[str]] | None = None


@dataclass(frozen=True)
class Judgement:
    """One judge's result. `checks` compare the two models, and need no labels.

    `blank` says why the float model gave nothing to compare, and `unfit_labels` why labels were set aside.
    `facts` go into the JSON as they are.
    """

    checks: Sequence[Check]
    figures: Sequence[Figure]
    accuracy: Accuracy | None = None
    breakdowns: Sequence[Breakdown] = ()
    facts: tuple[tuple[str, Any], ...] = ()
    blank: str | None = None
    unfit_labels: str | None = None
    # The scorecard fills in the rest.
    kind: str = ""
    outputs: tuple[str, ...] = ()
    is_quoted: bool = True
    changes: Sequence[Change] = ()

    @property
    def name(self) -> str:
        return f"{', '.join(self.outputs)} as {self.kind}" if self.outputs else self.kind

    @property
    def worst(self) -> Check:
        labelled = [self.accuracy.check] if self.accuracy else []
        return max([*self.checks, *labelled], key=lambda check: check.severity)

    @property
    def grade(self) -> str:
        return self.worst.grade

    def value(self, key: str) -> float | None:
        return next((figure.value for figure in self.figures if figure.key == key), None)

    def to_dict(self) -> dict[str, Any]:
        found = dict(self.facts)
        for each in (*self.figures, *self.breakdowns):
            found |= each.to_dict()  # type: ignore[attr-defined]
        return found


@dataclass(frozen=True)
class Hearing:
    """All from which judges tell what an output is. Each of the `examples` pairs the float model with itself.

    `outputs` are those that no judge is yet sure of, and `inner` the tensors that enter a detector's head.
    """

    model: Model
    rules: "Rules"
    examples: Sequence[Pair]
    outputs: Sequence[str]
    inner: Sequence[str]

    def arrays(self, output: str) -> list[np.ndarray]:
        return [pair.both(output)[0] for pair in self.examples]


class Judge(ABC):
    """A dataclass, whose tallies are fields with `init=False`, so that `replace` gives a judge with none.

    A judge that is not sure of its `outputs` leaves them to later kinds too.
    """

    kind: str
    outputs: tuple[str, ...]
    task = "none"
    is_sure = True
    reads_inner = False

    @property
    def is_likely(self) -> bool:
        """Whether its figures, and not those of a later kind, are the ones to quote for its outputs."""
        return self.is_sure

    @abstractmethod
    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        """The noise and the signal of each part of a smooth loss, whose ratio is about 1 where `good` ends."""

    @abstractmethod
    def add(self, pair: Pair) -> float:
        """Tally a sample, and return how much it changed."""

    @abstractmethod
    def change(self, pair: Pair) -> Change: ...

    @abstractmethod
    def judgement(self, detailed: bool) -> Judgement:
        """What takes long, such as a breakdown, is worked out only if `detailed`."""
