"""NumPy code gives the same results on a `GpuArray`."""

import numpy as np
import pytest

from calib.quantize.plan.spec import FP8, INT8, Spec
from calib.runtime.cuda.array import GpuArray, tensor_of
from calib.runtime.cuda.gpu import Gpu
from calib.runtime.device import Device
from tests.support import gaussian

X = gaussian(3, 4, 5)


def on_gpu(cuda, array):
    return GpuArray(cuda, tensor_of(cuda, array.copy()))


def updated(x):
    x[:, 1:3] -= X[:, :2]
    x[0, np.array([0, 3]), np.array([1, 1])] += 2
    x *= X > 0
    return x


STAY = {
    "arithmetic": lambda x: 2 * x - X / np.float32(3) + (1 - x) * -np.abs(x),
    "in place": updated,
    "products": lambda x: X.swapaxes(1, 2) @ x + np.vdot(x, X),
    "mask": lambda x: x[X[..., 0] > 0].T,
    "take": lambda x: x.reshape(3, 20).take(np.array([[4, 1], [0, 19]]), axis=1).astype(np.float16),
    "take along": lambda x: np.take_along_axis(x, np.argsort(X[:, :1]), 2),
    "joins": lambda x: np.concatenate([np.stack([x, x]), X[None]]),
    "extremes": lambda x: np.maximum(x.max((0, 2), initial=2), -x.min((0, 2), initial=0)),
    "extreme of nothing": lambda x: x[:, :0].max(1, initial=0),
    "sums": lambda x: np.einsum("abc,abc->ac", x, x) + np.square(x).sum(1),
    "int8": Spec.for_weights(INT8, X / 2, 1).fake_quantize,
    "fp8": Spec.for_range(FP8, 2).fake_quantize,
}


@pytest.mark.parametrize("name", STAY)
def test_what_the_algorithms_need_stays_on_the_gpu(cuda, name):
    found, expected = STAY[name](on_gpu(cuda, X)), STAY[name](X.copy())
    assert isinstance(found, GpuArray)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("function", [np.sort, np.sign, lambda x: x.std(1), np.add.reduce])
def test_all_else_runs_in_numpy(cuda, function):
    np.testing.assert_array_equal(function(on_gpu(cuda, X)), function(X))


def test_solving_is_the_cpus(cuda):
    matrices = X @ X.swapaxes(1, 2) + np.eye(4, dtype=np.float32)
    rows = gaussian(3, 2, 4, seed=1)
    gpu, cpu = Gpu(cuda, 1), Device(1)
    found = gpu.cholesky_solve(gpu.cholesky(on_gpu(cuda, matrices)), on_gpu(cuda, rows))
    np.testing.assert_allclose(np.asarray(found) @ matrices, rows, atol=1e-4)
    np.testing.assert_allclose(cpu.cholesky_solve(cpu.cholesky(matrices), rows), np.asarray(found), atol=1e-4)
