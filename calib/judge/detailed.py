"""A scorecard with every figure that `eval` reports. Searches use the cheaper base class."""

import heapq
import math
from collections import defaultdict
from typing import Any

import numpy as np

from calib.data.batching import Batch
from calib.graph.inputs import Feeds
from calib.judge.comparison import Change, Comparison, floats_of
from calib.judge.rules import Rules
from calib.judge.scorecard import Scorecard
from calib.judge.sqnr import Noise, aligned, decibels
from calib.runtime.device import Device

_CHANGES_KEPT = 12


class DetailedScorecard(Scorecard):
    def __init__(self, device: Device, rules: Rules) -> None:
        super().__init__(rules)
        self._device = device
        self._noise, self._logit_noise = Noise(device), Noise(device, centred=True)
        self._noise_before_head = Noise(device)
        self._distances: dict[str, float] = defaultdict(float)
        # By task, since a guessed task may be abandoned.
        self._changes: dict[str, list[Change]] = defaultdict(list)

    @property
    def changes(self) -> list[Change]:
        """The samples that changed most, the worst first."""
        return self._changes[self.rules.task]

    def add_before_head(self, batch: Batch, fp32: Feeds, int8: Feeds) -> None:
        """The tensors that a detector's SQNR is taken from, since its boxes would outweigh its scores."""
        if self.rules.may_detect:
            fp32, int8 = batch.trimmed(fp32), batch.trimmed(int8)
            self._noise_before_head.add(floats_of(fp32), aligned(fp32, int8, self.rules.reordered))

    def figures(self) -> dict[str, Any]:
        """The keys of `calib eval --format json`."""
        figures = super().figures() | (self._task.details() if self._task else {})
        noise = self._logit_noise if self.rules.task == "classify" else self._noise
        if self.rules.layout:
            figures["sqnr_before_head"] = bool(self._noise_before_head.outputs)
            noise = self._noise_before_head if self._noise_before_head.outputs else noise
        if self.rules.metric:
            figures.pop("drop_interval", None)
        outputs = [
            {
                "name": name,
                "sqnr_db": decibels(energies.ratio),
                "cosine": energies.cosine,
                "minkowski": self._distances[name] / self._samples,
            }
            for name, energies in self._noise.outputs.items()
        ]
        is_blank = not self.rules.layout and not any(each.signal for each in self._noise.outputs.values())
        return figures | {"sqnr_db": math.nan if is_blank else decibels(noise.ratio), "outputs": outputs}

    def _score(self, pair: Comparison) -> Change | None:
        change, reference = super()._score(pair), floats_of(pair.fp32)
        quantized = aligned(pair.fp32, pair.int8, self.rules.reordered)
        self._noise.add(reference, quantized)
        for name, array in reference.items():
            self._distances[name] += self._distance(array, quantized[name])
        if self.rules.task == "classify":
            self._logit_noise.add(reference, quantized)
        elif self.rules.task == "none":
            (own := Noise(self._device)).add(reference, quantized)
            change = Change(own.ratio, pair.sample, f"SQNR {decibels(own.ratio):.1f} dB")
        if change and change.amount > 0:
            self.changes[:] = heapq.nlargest(
                _CHANGES_KEPT, [*self.changes, change], key=lambda each: each.amount
            )
        return change

    def _distance(self, reference: np.ndarray, quantized: np.ndarray) -> float:
        a, b = reference.ravel(), quantized.ravel()
        if reference.shape != quantized.shape:  # As for the SQNR, nothing pairs up.
            a, b = np.append(a, np.zeros_like(b)), np.append(np.zeros_like(a), b)
        finite = np.isfinite(a)
        a, b = (each[finite].astype(np.float32)[None] for each in (a, b))
        return float(self._device.minkowski(a, b, self.rules.p)[0]) if a.size else 0.0
