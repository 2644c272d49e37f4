"""Outputs of no other kind: quantities as numbers, such as a regression or a depth map, and labels by equality."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from calib.graph.operators import Trait, has_trait, operator
from calib.graph.queries import operand
from calib.judge.intervals import least_mean, least_noise
from calib.judge.judge import Change, Check, Figure, Hearing, Judge, Judgement, Limits
from calib.judge.noise import Spread, decibels, energy
from calib.judge.pair import Pair
from calib.text import counted

# The share of the output's variance that is noise, which is what R² loses: 23 and 15 dB.
NOISE = Limits(0.005, 0.03)
# Scores that say yes or no have all their noise in the few that are in doubt. They lose about half as many points.
_NOISE_IN_DECISIONS = Limits(0.015, 0.08)
_DECIDED = 0.02
# In the logit of any one label whose score ever comes near firing.
_NOISE_IN_A_LABEL = Limits(0.25, 0.5)
_CERTAIN, _NEARLY_FIRING = 0.01, 0.25
_UNEQUAL = Limits(0.05, 0.12)
# The last places of a top-k are near ties, which any noise decides.
_RUNNERS_UP = Limits(0.2, 0.4)
_DECIDING = (
    "And",
    "ArgMax",
    "ArgMin",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Not",
    "Or",
)
# Integers that were rounded from floats are quantities if they take more values than this.
_FEW_LEVELS = 16
# So few channels are each a quantity of its own, such as a position or a score.
_FEW_CHANNELS = 32
# With this share of noise a channel tells nothing.
_DEAD = 0.9
# In fewer, some channel hardly varies by chance.
ROWS_FOR_A_SPREAD = 12
# An axis that is longer than this, in an output with several, counts places and not channels.
_MOST_CHANNELS = 128
_LEAST_PICTURE = 16
_MOST_VALUES = 4096


def numbers(hearing: Hearing) -> Iterator[Judge]:
    for name in hearing.outputs:
        arrays, last = hearing.arrays(name), source_of(hearing.model.values[name]).producer()
        if (axis := _ranked_axis(hearing.model.values[name])) is not None:
            yield Ranking((name,), axis)
        elif holds_labels(hearing, name):
            yield Equality((name,))
        else:
            axis = _channel_axis(arrays)
            # Probabilities share one scale, and one that stays near 0 does not matter for being noisy there.
            has_units = any(each.size and (each.min() < 0 or each.max() > 1) for each in arrays)
            is_sigmoid = operator(last) == "Sigmoid"
            limits = _NOISE_IN_DECISIONS if is_sigmoid and _are_decided(arrays) else NOISE
            usual = Spread(_rows(each, axis) for each in arrays)
            yield (Sigmoids if is_sigmoid else Numbers)((name,), axis, has_units, limits, usual)


def holds_labels(hearing: Hearing, name: str) -> bool:
    """The type does not tell: a mask is often cast to float, and a sound or a depth map to integers."""
    arrays, source = hearing.arrays(name), source_of(hearing.model.values[name])
    last, kind = source.producer(), arrays[0].dtype.kind
    if kind not in "iu":
        return kind != "f" or operator(last) in _DECIDING
    is_computed = has_trait(last, Trait.POINTWISE | Trait.LAYER) or operator(last) in (
        "Floor",
        "Resize",
        "Round",
    )
    is_rounded = is_computed and source.dtype is not None and source.dtype.is_floating_point()
    return not (
        is_rounded and len(np.unique(np.concatenate([each.ravel() for each in arrays]))) > _FEW_LEVELS
    )


@dataclass
class Numbers(Judge):
    """`axis` is that of the channels, if any. Where they have units of their own, large ones must not drown small."""

    outputs: tuple[str, ...]
    axis: int | None
    has_units: bool
    limits: Limits
    usual: Spread
    kind = "numbers"
    _spread: Spread = field(init=False, default_factory=Spread)
    _unpaired: int = field(init=False, default=0)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        noise, signal = self.usual.energies(*self._rows(pair))
        parts = [(noise.sum(), signal.sum() * self.limits.good), (0.0, 0.0)]
        if self.has_units and 1 < len(noise) <= _FEW_CHANNELS:
            weights = self.usual.weights(len(noise))
            parts[1] = noise @ weights, signal @ weights * self.limits.good
        return parts

    def add(self, pair: Pair) -> float:
        fp32, quantized = self._rows(pair)
        self._spread.add(fp32, quantized)
        self._unpaired += pair.fp32[self.outputs[0]].size != pair.quantized[self.outputs[0]].size
        return energy(quantized - fp32) / max(1, fp32.size)

    def change(self, pair: Pair) -> Change:
        fp32, quantized = (each.squeeze() for each in pair.both(self.outputs[0]))
        worst = np.abs(np.subtract(quantized, fp32, dtype=np.float64)).argmax()
        text = f"The value that changed most went from {fp32.flat[worst]:.4g} to {quantized.flat[worst]:.4g}"
        return Change(pair.sample, text, images=(fp32, quantized) if _is_picture(fp32) else None)

    def judgement(self, detailed: bool) -> Judgement:
        ratio, where = self._spread.ratio, ""
        figure = Figure("sqnr_db", "SQNR", decibels(ratio), "decibels")
        if self.has_units and len(channels := np.sort(self._spread.channel_ratios)) > 1:
            # Among many channels, a few always carry next to nothing.
            spared = len(channels) // 2
            if len(channels) <= _FEW_CHANNELS:
                has_dead = channels[-1] > _DEAD and self._spread.rows >= ROWS_FOR_A_SPREAD
                spared = 0 if has_dead else len(channels) // 8
            if channels[-1 - spared] > ratio:
                ratio, where = float(channels[-1 - spared]), " in its weaker channels"
        evidence = f"About its mean, '{self.outputs[0]}' has an SQNR of {decibels(ratio):.1f} dB{where}."
        if self._unpaired:
            evidence += (
                f" In {counted(self._unpaired, 'sample')} it has another length, and counts wholly as noise."
            )
        is_sure = least_noise(ratio, self._spread.rows) > self.limits.good
        return Judgement([Check(ratio, self.limits, evidence, is_sure)], [figure])

    def _rows(self, pair: Pair) -> list[np.ndarray]:
        return [_rows(each, self.axis) for each in pair.both(self.outputs[0])]


@dataclass
class Sigmoids(Numbers):
    """Each channel may be a label. A rare one holds so little of the signal that no SQNR shows its loss."""

    # By the number of labels: the noise, the signal and the peak of each one's heights.
    _labels: dict[int, np.ndarray] = field(init=False, default_factory=dict)

    def add(self, pair: Pair) -> float:
        fp32, quantized = map(_heights, self._rows(pair))
        noise, signal, peak = self._labels.setdefault(fp32.shape[1], np.zeros((3, fp32.shape[1])))
        noise += np.square(quantized - fp32).sum(0)
        signal += np.square(fp32).sum(0)
        np.maximum(peak, fp32.max(0, initial=0), out=peak)
        return super().add(pair)

    def judgement(self, detailed: bool) -> Judgement:
        found, checks, firing = super().judgement(detailed), [], _heights(np.array(_NEARLY_FIRING))
        for noise, signal, peak in self._labels.values():
            # One more sample's worth of signal, so that one sample alone cannot make a model poor.
            ratios = np.where(peak > firing, noise / (signal + firing**2), 0)
            label, ratio = int(ratios.argmax()), float(ratios.max())
            evidence = f"Label {label} of '{self.outputs[0]}' has an SQNR of {decibels(ratio):.1f} dB."
            checks.append(Check(ratio, _NOISE_IN_A_LABEL, evidence))
        return replace(found, checks=[*found.checks, *checks])


@dataclass
class Equality(Judge):
    """Changes are set against the values other than the commonest, which a constant output would get right."""

    outputs: tuple[str, ...]
    kind = "exact values"
    _values: Counter[object] = field(init=False, default_factory=Counter)
    _counts: Counter[str] = field(init=False, default_factory=Counter)
    _shares: list[float] = field(init=False, default_factory=list)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        fp32, quantized = self._answers(pair)
        return [(float(np.count_nonzero(fp32 != quantized)), fp32.size * _UNEQUAL.good)]

    def add(self, pair: Pair) -> float:
        fp32, quantized = self._answers(pair)
        if len(self._values) < _MOST_VALUES:
            values, counts = np.unique(fp32, return_counts=True)
            self._values.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        self._counts.update(values=fp32.size, changed=(changed := int(np.count_nonzero(fp32 != quantized))))
        self._shares.append(changed / max(1, fp32.size))
        return self._shares[-1]

    def change(self, pair: Pair) -> Change:
        fp32, quantized = (each.squeeze() for each in pair.both(self.outputs[0]))
        text = f"{np.count_nonzero(fp32 != quantized):,} of {counted(fp32.size, 'value')} changed"
        if _is_picture(fp32):
            return Change(pair.sample, text, maps=(fp32.astype(int), quantized.astype(int)))
        before, after = (list(map(str, each.ravel()[:_MOST_CHANNELS])) for each in (fp32, quantized))
        return Change(pair.sample, text, texts=(before, after))

    def judgement(self, detailed: bool) -> Judgement:
        total, changed = self._counts["values"], self._counts["changed"]
        share, weight = changed / max(1, total), variety(list(self._values.values()))
        is_sure = least_mean(self._shares) / weight > _UNEQUAL.good
        evidence = f"It changes {share:.1%} of the values of '{self.outputs[0]}'."
        return Judgement(
            [Check(share / weight, _UNEQUAL, evidence, is_sure)],
            [Figure.share("agreement", "Values kept", total - changed, total)],
        )

    def _answers(self, pair: Pair) -> Sequence[np.ndarray]:
        return pair.both(self.outputs[0])


@dataclass
class Ranking(Equality):
    """The indices of a top-k along `axis`. The best must stay the best, and the others may trade places."""

    axis: int
    kind = "a ranking"
    _dropped: list[float] = field(init=False, default_factory=list)

    def add(self, pair: Pair) -> float:
        fp32, quantized = (_rows(each, self.axis) for each in pair.both(self.outputs[0]))
        # Each row gets numbers of its own, so that one search serves all.
        starts = np.arange(len(fp32))[:, None] * (1 + max(fp32.max(initial=0), quantized.max(initial=0)))
        self._dropped.append(
            np.isin(fp32 + starts, quantized + starts, invert=True).sum() / max(1, fp32.size)
        )
        return super().add(pair) + self._dropped[-1]

    def judgement(self, detailed: bool) -> Judgement:
        best, dropped = super().judgement(detailed), float(np.mean(self._dropped))
        evidence = f"{dropped:.1%} of the indices in '{self.outputs[0]}' drop out."
        check = Check(dropped, _RUNNERS_UP, evidence, least_mean(self._dropped) > _RUNNERS_UP.good)
        return Judgement([*best.checks, check], best.figures)

    def _answers(self, pair: Pair) -> Sequence[np.ndarray]:
        return [_rows(each, self.axis)[:, 0] for each in pair.both(self.outputs[0])]


def variety(counts: Sequence[int] | np.ndarray) -> float:
    """1 unless most answers are the same, such as the background. Then it is less, as the others are what matters."""
    total = np.sum(counts)
    return float(np.clip(2 * (1 - np.max(counts) / total), 0.2, 1)) if total else 1.0


def source_of(value: ir.Value) -> ir.Value:
    """Where its values were made, before they were moved about or cast."""
    while (node := value.producer()) and (
        has_trait(node, Trait.REARRANGES | Trait.SLICES | Trait.SELECTS) or operator(node) == "Cast"
    ):
        value = operand(node, 0)
    return value


def _ranked_axis(value: ir.Value) -> int | None:
    """For the indices of a TopK."""
    while (node := value.producer()) and operator(node) in ("Cast", "Identity"):
        value = operand(node, 0)
    if node is None or operator(node) != "TopK" or value.index() != 1:
        return None
    return node.attributes.get_int("axis", -1)


def _heights(scores: np.ndarray) -> np.ndarray:
    """How far each logit is above that of a certain no."""
    scores = np.clip(scores, _CERTAIN, 1 - _CERTAIN)
    return np.asarray(np.log(scores / (1 - scores) * (1 - _CERTAIN) / _CERTAIN))


def _are_decided(scores: Sequence[np.ndarray]) -> bool:
    """Whether most lie next to 0 or 1, unlike coordinates or depths that a Sigmoid has bounded."""
    values = np.concatenate([each.ravel() for each in scores])
    return bool(values.size and np.median(np.minimum(values, 1 - values)) < _DECIDED)


def _channel_axis(arrays: Sequence[np.ndarray]) -> int | None:
    first = arrays[0]
    if first.ndim < 2:
        # A model with no batch axis gives a sample's channels as a vector.
        is_fixed = all(each.shape == first.shape for each in arrays)
        return 0 if is_fixed and 1 < first.size <= _MOST_CHANNELS else None
    fixed = [axis for axis in (-1, 1) if len({each.shape[axis] for each in arrays}) == 1]
    axis = min(fixed, key=lambda each: first.shape[each], default=None)
    return None if axis is None or (first.ndim > 2 and first.shape[axis] > _MOST_CHANNELS) else axis


def _rows(array: np.ndarray, axis: int | None) -> np.ndarray:
    """As floats, since a difference of unsigned integers wraps around."""
    array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    if axis is None or not array.size:
        return array.reshape(-1, 1)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _is_picture(array: np.ndarray) -> bool:
    return array.ndim == 2 and min(array.shape) >= _LEAST_PICTURE and array.dtype.kind in "biuf"
