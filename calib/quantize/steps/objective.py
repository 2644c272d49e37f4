"""The loss that the algorithms lower: how far a model's results lie from the float model's, where it matters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.data.batching import Batch
from calib.graph.inputs import Feeds
from calib.judge.noise import energy
from calib.judge.panel import Panel
from calib.runtime.device import Device

losses = Panel.losses


@dataclass(frozen=True)
class Objective:
    """The panel's loss or, if it `is_noise`, the plain noise over the signal."""

    device: Device
    panel: Panel
    is_noise: bool = False

    @property
    def tensors(self) -> Sequence[str]:
        return (self.panel.inner or self.panel.outputs) if self.is_noise else self.panel.tensors

    def energies(self, batch: Batch, reference: Feeds, result: Feeds) -> np.ndarray:
        if not self.is_noise:
            return self.panel.energies(batch, reference, result)
        pairs = self.panel.pairs(batch, reference, result)
        both = [[[each.astype(float) for each in pair.both(name)] for name in self.tensors] for pair in pairs]
        if self.panel.task == "classify":
            both = [[[each - each.mean() for each in sides] for sides in row] for row in both]
        return np.array([[(energy(b - a), energy(a)) for a, b in row] for row in both]).sum(0)
