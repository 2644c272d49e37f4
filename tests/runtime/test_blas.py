import numpy as np
import pytest
import scipy.linalg
from threadpoolctl import threadpool_info, threadpool_limits

import calib
from calib.runtime import blas

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def on_a_large_host(monkeypatch):
    if not blas_threads():
        pytest.skip("this BLAS has no thread pool to limit")
    monkeypatch.setattr("os.cpu_count", lambda: 64)


@pytest.mark.parametrize(
    ("own_limit", "threads", "quota", "expected"),
    [(2, np.int64(1), 8, 1), (2, None, 1, 1), (1, 2, 8, 1), (2, 2, 1, 2)],
)
def test_evaluate_keeps_blas_to_the_threads_it_may_use(
    net, table, images, monkeypatch, own_limit, threads, quota, expected
):
    monkeypatch.setattr("calib.runtime.blas.usable_cores", lambda: quota)
    seen = set()

    def metric(outputs, sample):
        seen.update(blas_threads())
        return 0

    with threadpool_limits(own_limit, "blas"):
        calib.evaluate(net, table, images[:2], metric=metric, threads=threads, device="cpu")
        assert (seen, blas_threads()) == ({expected}, {own_limit})


def test_jobs_that_overlap_leave_the_limit_as_it_was():
    first, second = blas.blas_threads(1), blas.blas_threads(1)
    with threadpool_limits(2, "blas"):
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert blas_threads() == {1}
        assert blas_threads() == {2}


def test_tune_on_one_thread_fits_weights_on_one(net, images, monkeypatch):
    seen, cholesky = set(), scipy.linalg.cholesky

    def watched(*arguments, **options):
        seen.update(blas_threads())
        return cholesky(*arguments, **options)

    monkeypatch.setattr(scipy.linalg, "cholesky", watched)
    with threadpool_limits(2, "blas"):
        calib.tune(net, images, threads=1, device="cpu")
    assert seen == {1}
