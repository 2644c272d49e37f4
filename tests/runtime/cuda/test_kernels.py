"""The kernels themselves. Also the tests to run under compute-sanitizer."""

import math
import subprocess

import numpy as np
import pytest
import torch

from calib.errors import CalibError
from calib.runtime.cuda.compiler import SOURCES, find_nvcc
from calib.runtime.cuda.histogram import GpuHistogram
from calib.runtime.cuda.launch import Epilogue, Kernels
from calib.stats.histogram import Histogram
from tests.support import gaussian, missing


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_each_file_compiles_alone(source, tmp_path):
    try:
        nvcc = find_nvcc()
    except CalibError as error:
        missing(str(error))
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (75, 87, 90)]
    command = [nvcc, "--fatbin", "-Werror=all-warnings", *targets, source, "-o", tmp_path / "kernel"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def active(gpu):
    with gpu.active():
        yield gpu


@pytest.fixture(params=[None, 64 * 1024], ids=["all shared memory", "64 KB"])
def kernels(request, active):
    from pycuda import driver

    if request.param is None:
        return active.kernels
    return Kernels(driver, driver.Device(active.device.index), shared_bytes=request.param)


def any_bits(length, dtype=np.float32):
    return (
        np.random.default_rng(length)
        .integers(0, 256, length * np.dtype(dtype).itemsize, np.uint8)
        .view(dtype)
    )


def counted(kernels, values, anchor=None, **options):
    counts = GpuHistogram(kernels, values.device, anchor)
    counts.add(values, **options)
    return Histogram(*counts.download())


EDGES = np.float32([0, -0.0, 1e-45, -1e-45, 1.1754944e-38, 1, 1.0000001, 6, 3.4028235e38, -3.4028235e38])
DATA = {
    "gaussian": lambda n: gaussian(n),
    "relu6": lambda n: np.clip(gaussian(n) * 4, 0, 6),
    "tiny": lambda n: gaussian(n) * np.float32(1e-38),
    "huge": lambda n: np.clip(gaussian(n), -3.4028, 3.4028) * np.float32(1e38),
    "mask": lambda n: np.where(gaussian(n) > 0, np.float32(-np.inf), gaussian(n, seed=1)),
    "edges": lambda n: np.resize(np.append(EDGES, np.float32([np.nan, np.inf, -np.inf])), n),
    "zeros": lambda n: np.zeros(n, np.float32),
    "nans": lambda n: np.full(n, 0xFFFFFFFF, np.uint32).view(np.float32),
    "any bits": any_bits,
    "any half bits": lambda n: any_bits(n, np.float16),
    "half": lambda n: gaussian(n).astype(np.float16),
    "large half": lambda n: (gaussian(n).clip(-1) * 600).astype(np.float16),
    "half relu": lambda n: gaussian(n).clip(-0.0).astype(np.float16),
}


@pytest.mark.parametrize("kind", DATA)
def test_bins_equal_the_cpus_at_any_length_and_alignment(kernels, kind):
    for length, offset in [(0, 0), (1, 1), (2, 3), (7, 5), (4096, 0), (4099, 2), (70_001, 7), (700_003, 1)]:
        values = DATA[kind](length + offset)
        assert counted(kernels, torch.from_numpy(values).cuda()[offset:]) == Histogram.of(values[offset:])


def test_a_tensor_that_fills_every_block(kernels):
    values = gaussian(6_000_011) ** 3
    assert counted(kernels, torch.from_numpy(values).cuda()) == Histogram.of(values)


@pytest.mark.parametrize("kind", ["gaussian", "any bits", "half"])
def test_dividing_by_an_anchor_rounds_as_numpy_does(kernels, kind):
    values, anchor = DATA[kind](100_003), np.float32(0.7310586)
    with np.errstate(all="ignore"):
        expected = Histogram.of(values.astype(np.float32) / anchor)
    assert counted(kernels, torch.from_numpy(values).cuda(), float(anchor)) == expected


@pytest.mark.parametrize("shape", [(1, 1, 3, 1), (3, 1, 5, 7, 7), (2, 3, 16, 33, 31), (5, 2, 1001)])
@pytest.mark.parametrize("biased", [True, False])
def test_finishing_counts_after_the_bias_and_before_the_clamp(kernels, shape, biased):
    flat = torch.from_numpy(gaussian(math.prod(shape) + 1) * 4).cuda()
    flat[2] = math.nan
    values = flat[1:].view(shape)
    epilogue = Epilogue(torch.from_numpy(gaussian(shape[2], seed=1)).cuda() if biased else None, 0, 6)
    before = epilogue.biased(values).clone()
    assert counted(kernels, values, epilogue=epilogue) == Histogram.of(before.cpu().numpy())
    np.testing.assert_array_equal(values.cpu(), before.clamp(0, 6).cpu())


def test_counts_stay_exact_past_32_bits(cuda):
    values = np.float32([0, 1, 1, 1e-20, np.nan] * 200)
    with cuda.active():
        counts = GpuHistogram(cuda.kernels, cuda.device)
        for _ in range(5):
            counts.add(torch.from_numpy(values).to(cuda.device), weight=2**22)
        histogram = Histogram(*counts.download())
    assert histogram.counts.tolist() == [each * 1000 * 2**22 for each in (1, 1, 2)]
    assert histogram.nans == 1000 * 2**22


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 5, 33, 3), (3, 17, 31, 4), (1, 600_001, 1, 3), (70_000, 1, 2, 1)]
)
@pytest.mark.parametrize("swap", [False, True])
def test_pitched_pixels_become_planes(active, shape, swap):
    images, height, width, channels = shape
    pitch = width * channels + 5
    # The buffer ends with the last pixel, so that the sanitizer sees any read of padding there.
    buffer = torch.from_numpy(any_bits(images * height * pitch - 5, np.uint8)).cuda()
    pixels = buffer.as_strided(shape, (height * pitch, pitch, channels, 1))
    levels = gaussian(channels, 256)
    order = [2, 1, 0, 3][:channels] if swap and channels >= 3 else range(channels)
    expected = np.stack([levels[to][pixels.cpu().numpy()[..., source]] for to, source in enumerate(order)], 1)
    found = active.kernels.to_planes(pixels, torch.from_numpy(levels).cuda(), swap=swap)
    np.testing.assert_array_equal(found.cpu(), expected)
