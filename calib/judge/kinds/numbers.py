"""Outputs of no other kind: floats as numbers, such as a regression or a depth map, and the rest by equality."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from calib.judge.judge import Change, Check, Figure, Hearing, Judge, Judgement, Limits
from calib.judge.noise import Spread, decibels, energy
from calib.judge.pair import Pair
from calib.text import counted

# The share of the output's variance that is noise, which is what R² loses: 23 and 15 dB.
NOISE = Limits(0.005, 0.03)
_UNEQUAL = Limits(0.05, 0.12)
# So few channels are each a quantity of its own, such as a position or a score.
_FEW_CHANNELS = 32
# An axis that is longer than this, in an output with several, counts places and not channels.
_MOST_CHANNELS = 128
_LEAST_PICTURE = 16
_MOST_VALUES = 4096


def numbers(hearing: Hearing) -> Iterator[Judge]:
    for name in hearing.outputs:
        arrays = hearing.arrays(name)
        if arrays[0].dtype.kind != "f":
            yield Equality((name,))
            continue
        axis = _channel_axis(arrays)
        # Probabilities share one scale, and one that stays near 0 does not matter for being noisy there.
        has_units = any(each.size and (each.min() < 0 or each.max() > 1) for each in arrays)
        yield Numbers((name,), axis, has_units, Spread(_rows(each, axis) for each in arrays))


@dataclass
class Numbers(Judge):
    """`axis` is that of the channels, if any. Where they have units of their own, large ones must not drown small."""

    outputs: tuple[str, ...]
    axis: int | None
    has_units: bool
    usual: Spread
    kind = "numbers"
    _spread: Spread = field(init=False, default_factory=Spread)
    _unpaired: int = field(init=False, default=0)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        noise, signal = self.usual.energies(*self._rows(pair))
        parts = [(noise.sum(), signal.sum() * NOISE.good), (0.0, 0.0)]
        if self.has_units and 1 < len(noise) <= _FEW_CHANNELS:
            weights = self.usual.weights(len(noise))
            parts[1] = noise @ weights, signal @ weights * NOISE.good
        return parts

    def add(self, pair: Pair) -> float:
        fp32, quantized = self._rows(pair)
        self._spread.add(fp32, quantized)
        self._unpaired += pair.fp32[self.outputs[0]].size != pair.quantized[self.outputs[0]].size
        return energy(quantized - fp32) / max(1, fp32.size)

    def change(self, pair: Pair) -> Change:
        fp32, quantized = (each.squeeze() for each in pair.both(self.outputs[0]))
        worst = np.abs(quantized - fp32).argmax()
        text = f"The value that changed most went from {fp32.flat[worst]:.4g} to {quantized.flat[worst]:.4g}"
        return Change(pair.sample, text, images=(fp32, quantized) if _is_picture(fp32) else None)

    def judgement(self, detailed: bool) -> Judgement:
        ratio, where = self._spread.ratio, ""
        figure = Figure("sqnr_db", "SQNR", decibels(ratio), "decibels")
        if self.has_units and len(channels := np.sort(self._spread.channel_ratios)) > 1:
            # Among many channels, a few always carry next to nothing.
            spared = len(channels) // (8 if len(channels) <= _FEW_CHANNELS else 2)
            if channels[-1 - spared] > ratio:
                ratio, where = float(channels[-1 - spared]), " in its weaker channels"
        evidence = f"Less its offset, '{self.outputs[0]}' has an SQNR of {decibels(ratio):.1f} dB{where}."
        if self._unpaired:
            evidence += (
                f" In {counted(self._unpaired, 'sample')} it has another length, and counts wholly as noise."
            )
        return Judgement([Check(ratio, NOISE, evidence)], [figure])

    def _rows(self, pair: Pair) -> list[np.ndarray]:
        return [_rows(each, self.axis) for each in pair.both(self.outputs[0])]


@dataclass
class Equality(Judge):
    """Changes are set against the values other than the commonest, which a constant output would get right."""

    outputs: tuple[str, ...]
    kind = "exact values"
    _values: Counter[object] = field(init=False, default_factory=Counter)
    _counts: Counter[str] = field(init=False, default_factory=Counter)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        fp32, quantized = pair.both(self.outputs[0])
        return [(float(np.count_nonzero(fp32 != quantized)), fp32.size * _UNEQUAL.good)]

    def add(self, pair: Pair) -> float:
        fp32, quantized = pair.both(self.outputs[0])
        if len(self._values) < _MOST_VALUES:
            values, counts = np.unique(fp32, return_counts=True)
            self._values.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        self._counts.update(values=fp32.size, changed=(changed := int(np.count_nonzero(fp32 != quantized))))
        return changed / max(1, fp32.size)

    def change(self, pair: Pair) -> Change:
        fp32, quantized = (each.squeeze() for each in pair.both(self.outputs[0]))
        text = f"{np.count_nonzero(fp32 != quantized):,} of {counted(fp32.size, 'value')} changed"
        if _is_picture(fp32):
            return Change(pair.sample, text, maps=(fp32.astype(int), quantized.astype(int)))
        before, after = (list(map(str, each.ravel()[:_MOST_CHANNELS])) for each in (fp32, quantized))
        return Change(pair.sample, text, texts=(before, after))

    def judgement(self, detailed: bool) -> Judgement:
        total, changed = self._counts["values"], self._counts["changed"]
        share = changed / max(1, total)
        evidence = f"It changes {share:.1%} of the values of '{self.outputs[0]}'."
        return Judgement(
            [Check(share / variety(list(self._values.values())), _UNEQUAL, evidence)],
            [Figure.share("agreement", "Values kept", total - changed, total)],
        )


def variety(counts: Sequence[int] | np.ndarray) -> float:
    """1 unless most answers are the same, such as the background. Then it is less, as the others are what matters."""
    total = np.sum(counts)
    return float(np.clip(2 * (1 - np.max(counts) / total), 0.2, 1)) if total else 1.0


def _channel_axis(arrays: Sequence[np.ndarray]) -> int | None:
    first = arrays[0]
    if first.ndim < 2:
        return None
    fixed = [axis for axis in (-1, 1) if len({each.shape[axis] for each in arrays}) == 1]
    axis = min(fixed, key=lambda each: first.shape[each], default=None)
    return None if axis is None or (first.ndim > 2 and first.shape[axis] > _MOST_CHANNELS) else axis


def _rows(array: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None or not array.size:
        return array.reshape(-1, 1)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _is_picture(array: np.ndarray) -> bool:
    return array.ndim == 2 and min(array.shape) >= _LEAST_PICTURE and array.dtype.kind in "biuf"
