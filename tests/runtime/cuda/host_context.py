"""A stand-in for a GPU, in NumPy. It tests the engine's logic, and says nothing about the kernels."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch

from calib.runtime.cuda.histogram import HIGHEST, NANS, NEGATED_LOWEST
from calib.stats.histogram import Histogram


def sortable(value):
    bits = np.float32(value).view(np.uint32)
    return ~bits if bits >> 31 else bits | np.uint32(1 << 31)


class HostKernels:
    def count(self, values, words, *, weight=1, anchor=None, epilogue=None):
        counted = epilogue.biased(values) if epilogue else values
        histogram = Histogram.of(counted.numpy() / np.float32(anchor or 1))
        if epilogue:
            values.copy_(epilogue.clamped(counted))
        words = words.numpy().view(np.uint32)
        words[histogram.keys] += (histogram.counts * weight).astype(np.uint32)
        words[NANS:HIGHEST] += np.array(histogram.scalars()[2:], np.uint32) * np.uint32(weight)
        words[HIGHEST] = max(words[HIGHEST], sortable(histogram.maximum))
        words[NEGATED_LOWEST] = max(words[NEGATED_LOWEST], sortable(-histogram.minimum))

    def to_planes(self, pixels, levels, *, swap):
        order = list(range(pixels.shape[3]))
        if swap and len(order) >= 3:
            order[:3] = 2, 1, 0
        return torch.stack([levels[to][pixels[..., source].long()] for to, source in enumerate(order)], 1)


class HostContext:
    name = "host"
    device = torch.device("cpu")

    def __init__(self):
        self.kernels = HostKernels()

    def active(self):
        return nullcontext()

    def free_bytes(self):
        return 2**32

    def upload(self, arrays):
        return torch.from_numpy(np.stack([np.asarray(each) for each in arrays]))

    def capture(self, work):
        return work

    def mark(self):
        return SimpleNamespace(synchronize=lambda: None)
