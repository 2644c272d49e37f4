"""The loss that the algorithms lower: how far a model's results lie from the float model's, where it matters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calib.data.batching import Batch
from calib.data.padding import token_mask, without_padding
from calib.graph.inputs import Feeds
from calib.judge.comparison import comparisons
from calib.judge.layouts.layout import Anchors, Layout
from calib.judge.sqnr import Energies, aligned, centre
from calib.runtime.device import Device

_LEAST_SCORE = 0.01


@dataclass(frozen=True)
class Objective:
    """The noise in `tensors` over their signal, each by itself so that large numbers do not drown small ones.

    A softmax ignores what is added to all of a sample's logits, so those are centred first.
    """

    device: Device
    tensors: Sequence[str]
    are_logits: bool = False
    # The tensors whose rows may come in another order.
    reordered: frozenset[str] = frozenset()

    def energies(self, batch: Batch, reference: Feeds, result: Feeds) -> np.ndarray:
        """One row for each part of the loss, with its noise and its signal."""
        rows = []
        for exact, rounded in self._parts(batch, reference, result):
            (sums := Energies()).add(exact, rounded, self.device)
            rows.append((sums.noise, sums.signal))
        return np.array(rows).reshape(-1, 2)

    def _parts(self, batch: Batch, reference: Feeds, result: Feeds) -> Iterator[Sequence[np.ndarray]]:
        mask = token_mask(batch.trimmed(batch.feeds))
        exact, rounded = (
            batch.trimmed({name: np.asarray(side[name]) for name in self.tensors})
            for side in (reference, result)
        )
        for pair in zip(exact.values(), aligned(exact, rounded, self.reordered).values(), strict=True):
            yield [centre(each) if self.are_logits else without_padding(each, mask) for each in pair]


@dataclass(frozen=True, kw_only=True)
class DetectionObjective(Objective):
    """The change in the scores and in the boxes of the anchors that see something.

    Nearly all of a detector's raw output is background, and boxes in pixels have far more energy than scores.
    """

    layout: Layout

    def energies(self, batch: Batch, reference: Feeds, result: Feeds) -> np.ndarray:
        total = np.zeros((1, 2))
        for pair in comparisons(
            batch, *({name: side[name] for name in self.tensors} for side in (reference, result))
        ):
            exact, rounded = (
                self.layout.anchors(each, pair.geometry.canvas) for each in (pair.fp32, pair.int8)
            )
            assert exact is not None and rounded is not None  # noqa: PT018
            total += _anchor_energies(exact, rounded)
        return total


def losses(energies: Sequence[np.ndarray]) -> np.ndarray:
    """Each batch's share of the loss, which is their sum."""
    noise, signal = np.moveaxis(np.array(energies), -1, 0)
    heard = signal.sum(0) > 0
    shares = noise[:, heard] / signal.sum(0)[heard]
    return np.nan_to_num(shares.sum(1) / max(1, heard.sum()), nan=np.inf, posinf=np.inf)


def _anchor_energies(exact: Anchors, rounded: Anchors) -> tuple[float, float]:
    """Square roots of scores are compared, since mAP ranks the doubtful detections too."""
    (corners, scores), (other_corners, other_scores) = exact, rounded
    best = scores.max(1)
    seen = ~(np.maximum(best, other_scores.max(1)) < _LEAST_SCORE)
    roots = [np.sqrt(each[seen].clip(0).astype(np.float64)) for each in (scores, other_scores)]
    sizes = np.tile(np.abs(corners[seen, 2:] - corners[seen, :2]), 2) + 1
    moves = np.minimum(np.abs(other_corners[seen] - corners[seen]) / sizes, 1)
    noise = np.square(roots[0] - roots[1]).sum() + best[seen] @ np.square(moves).sum(1)
    return float(noise), float(np.square(roots[0]).sum())
