"""Which figures differ between two sets of samples by more than the choice of samples explains."""

from dataclasses import dataclass

import numpy as np

from calib.stats.histogram import Floats

# How often two sets of one kind are called different, however many figures are compared.
FALSE_ALARMS = 0.01

_SHUFFLES = 1000
# Two halves say little about the noise, so a shift must stand far out of it, and in more than a few figures.
_NOISES_BETWEEN_HALVES = 8
_SHARE_BETWEEN_HALVES = 0.1


@dataclass(frozen=True)
class Shifts:
    """For each figure: its mean in either set, and its `score`, which is above 1 if chance cannot explain the gap."""

    a: Floats
    b: Floats
    scores: Floats


def between_samples(a: Floats, b: Floats) -> Shifts:
    """From a row of figures for each sample, by Wilcoxon's rank sum.

    A network's tensors rise and fall together, so no formula gives the limit. It is found as Westfall and Young
    do: deal the samples out at random many times, and see how far the worst figure then strays.
    """
    pooled = np.concatenate([a, b]).T
    ranks = np.array(
        [sum(np.sort(each).searchsorted(each, side) for side in ("left", "right")) for each in pooled]
    )
    spreads = np.maximum(ranks.std(axis=1, keepdims=True), 1)
    standard = ((ranks - ranks.mean(axis=1, keepdims=True)) / spreads).astype(np.float32)
    is_b = (np.arange(len(a) + len(b)) >= len(a)).astype(np.float32)
    shuffled = np.random.default_rng(0).permuted(np.tile(is_b, (_SHUFFLES, 1)), axis=1)
    limit = np.quantile(np.abs(standard @ shuffled.T).max(axis=0), 1 - FALSE_ALARMS)
    return Shifts(a.mean(axis=0), b.mean(axis=0), np.abs(standard @ is_b) / max(limit, 1))


def between_halves(a: Floats, b: Floats) -> Shifts:
    """From a row of positive figures for each half of a set, where no more is known. It finds only large shifts."""
    means = a.mean(axis=0), b.mean(axis=0)
    noise = np.hypot((a[0] - a[1]) / means[0], (b[0] - b[1]) / means[1]) / 2
    scores = np.abs(np.log(means[1] / means[0])) / (_NOISES_BETWEEN_HALVES * np.maximum(noise, 1e-3))
    is_widespread = np.mean(scores > 1) > _SHARE_BETWEEN_HALVES
    return Shifts(*means, scores if is_widespread else np.minimum(scores, 1))
