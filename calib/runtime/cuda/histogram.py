"""Histograms that are counted on the GPU, and downloaded once."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calib.errors import CalibError, option
from calib.runtime.cuda.context import CudaContext
from calib.runtime.cuda.launch import MAX_LENGTH, Epilogue, Kernels

# A key is the top 19 bits of a float32, with its magnitude rounded up.
_DROPPED_BITS = 13
KEYS = 1 << 32 - _DROPPED_BITS
# The words that follow the bins, as histogram.cu writes them.
NANS, POSITIVE_INFINITIES, NEGATIVE_INFINITIES, HIGHEST, NEGATED_LOWEST, WORDS = range(KEYS, KEYS + 6)
_WORD_LIMIT = 2**31 - 1
_WORD_BITS = 2**32 - 1


class Counted(NamedTuple):
    """The fields of a `stats.histogram.Histogram`."""

    keys: NDArray[np.int32]
    counts: NDArray[Any]
    minimum: float
    maximum: float
    nans: int
    positive_infinities: int
    negative_infinities: int


class GpuHistogram:
    """One tensor's counts.

    The kernel adds to 32-bit words, which halves its memory and its traffic. Before any could overflow,
    they are emptied into 64-bit ones, which most tensors never need.
    """

    def __init__(self, kernels: Kernels, device: torch.device, anchor: float | None = None) -> None:
        self._kernels, self._anchor = kernels, anchor
        self._dtypes = [torch.float32] if anchor is not None else [torch.float32, torch.float16]
        self._words = torch.zeros(WORDS, dtype=torch.int32, device=device)
        self._wide: Tensor | None = None
        self._pending = 0

    def add(self, values: Tensor, *, weight: int = 1, epilogue: Epilogue | None = None) -> Tensor:
        """Count `values`, `weight` times each, and return them after the `epilogue`, which may overwrite them.

        All memory is taken before the first launch, so that running out of it leaves nothing half counted.
        """
        max_length = MAX_LENGTH // weight
        if epilogue is not None and (self._anchor is not None or not 0 < values.numel() <= max_length):
            biased = epilogue.biased(values)
            finished = epilogue.clamped(biased)
            self.add(biased, weight=weight)
            return finished
        dense = values.contiguous()
        if dense.dtype not in self._dtypes:
            dense = dense.float()
        if self._wide is None and self._pending + dense.numel() * weight > _WORD_LIMIT:
            self._wide = self._words.new_zeros(HIGHEST, dtype=torch.int64)
        for piece in [dense] if dense.numel() <= max_length else dense.view(-1).split(max_length):
            if length := piece.numel():
                self._prevent_overflow(length * weight)
                self._kernels.count(piece, self._words, weight=weight, anchor=self._anchor, epilogue=epilogue)
        return values if epilogue is None else dense

    def _prevent_overflow(self, values: int) -> None:
        if self._wide is not None and self._pending + values > _WORD_LIMIT:
            self._wide += self._words[:HIGHEST]
            self._words[:HIGHEST] = 0
            self._pending = 0
        self._pending += values

    def download(self) -> Counted:
        """Waits for the GPU."""
        counts = self._words.long() & _WORD_BITS
        if self._wide is not None:
            counts[:HIGHEST] += self._wide
        keys = counts[:KEYS].nonzero().view(-1)
        packed = torch.cat([keys, counts[keys], counts[KEYS:]]).cpu().numpy()
        occupied = len(keys)
        nans, above, below, highest, negated_lowest = packed[2 * occupied :].tolist()
        return Counted(
            packed[:occupied].astype(np.int32),
            packed[occupied : 2 * occupied].copy(),
            -_from_sortable(negated_lowest),
            _from_sortable(highest),
            nans,
            above,
            below,
        )


def self_test(cuda: CudaContext) -> None:
    """Run PyTorch and the counting kernel briefly, to learn now whether either fails on this GPU."""
    values = np.random.default_rng(0).standard_normal(100_003, np.float32)
    bits = np.where(values > 0, values.view(np.int32), 0)
    expected: tuple[Any, ...] = (
        *np.unique(-(-bits >> _DROPPED_BITS), return_counts=True),
        0,
        values.max(),
        0,
        0,
        0,
    )
    with cuda.active():
        counts = GpuHistogram(cuda.kernels, cuda.device)
        counts.add(torch.from_numpy(values).to(cuda.device).relu())
        found: tuple[Any, ...] = counts.download()
        if not all(map(np.array_equal, found, expected)):
            raise CalibError(
                f"{cuda.name} counted a test histogram wrongly. "
                f"Give 'cpu' as {option('device')}, and please report this."
            )


def _from_sortable(word: int) -> float:
    if not word:
        return -math.inf
    return float(np.uint32(word ^ (1 << 31 if word >> 31 else _WORD_BITS)).view(np.float32))
