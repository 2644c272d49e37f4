"""The GPU kernels beside the GPU's read bandwidth and PyTorch's own ways to the same results.

Usage: python benchmarks/gpu_kernels.py
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from calib.runtime.cuda.context import CudaContext
from calib.runtime.cuda.histogram import GpuHistogram
from calib.runtime.cuda.opening import open_context


def milliseconds(work: Callable[[], object], *, calls: int = 20, rounds: int = 7) -> float:
    """The GPU's time for one call: the median over rounds of calls queued back to back."""
    times = []
    for _ in range(1 + rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times[1:])


def histograms(cuda: CudaContext, length: int) -> None:
    gaussian = torch.randn(length, device=cuda.device)
    read = min(milliseconds(gaussian.sum), milliseconds(gaussian.amax))
    print(
        f"\nHistogram of {length:,} values. Floor, the faster of sum and amax: {4e-6 * length / read:,.0f} GB/s"
    )
    print(f"{'data':14}{'calib':>8}{'torch.histc':>13}   (share of the floor's bandwidth)")
    kinds = {"Gaussian": gaussian, "Relu": gaussian.relu(), "Relu6": (4 * gaussian).clamp(0, 6)}
    for kind, values in (kinds | {"Gaussian FP16": gaussian.half()}).items():
        floor = read * values.element_size() / 4
        ours = milliseconds(partial(GpuHistogram(cuda.kernels, cuda.device).add, values))
        peer = "-"
        if values.dtype == torch.float32:
            peer = f"{floor / milliseconds(partial(torch.histc, values, 2048, -8, 8), calls=3):.0%}"
        print(f"{kind:14}{floor / ours:8.0%}{peer:>13}")


def preprocessing(cuda: CudaContext) -> None:
    pixels = torch.randint(0, 256, (256, 224, 224, 3), dtype=torch.uint8, device=cuda.device)
    levels, mean, deviation = (
        torch.rand(shape, device=cuda.device) for shape in [(3, 256), (3, 1, 1), (3, 1, 1)]
    )
    ours = milliseconds(lambda: cuda.kernels.to_planes(pixels, levels, swap=True))
    peer = milliseconds(lambda: ((pixels.permute(0, 3, 1, 2).flip(1) / 255 - mean) / deviation).contiguous())
    print(
        f"\nPreprocessing 256 images of 224x224: calib {ours * 1000:.0f} us, PyTorch {peer / ours:.1f}x that"
    )


def main() -> None:
    cuda = open_context()
    print(f"{cuda.name}, PyTorch {torch.__version__}")
    with cuda.active():
        histograms(cuda, 2**28)
        histograms(cuda, 64 * 256 * 56 * 56)  # ResNet-50's largest tensor at batch 64.
        preprocessing(cuda)


if __name__ == "__main__":
    main()
