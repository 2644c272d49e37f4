import gc

import numpy as np
import pytest
import scipy.linalg
from threadpoolctl import threadpool_info, threadpool_limits

import calib
from calib.runtime.device import Device
from calib.runtime.resources import hide_new_imports, quick_collections

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


needs_a_pool = pytest.mark.skipif(not blas_threads(), reason="this BLAS has no thread pool to limit")


@needs_a_pool
@pytest.mark.parametrize(
    ("own_limit", "threads", "quota", "expected"),
    [(2, np.int64(1), 8, 1), (2, None, 1, 1), (1, 2, 8, 1), (2, 2, 1, 2)],
)
def test_evaluate_keeps_blas_to_the_threads_it_may_use(
    net, table, images, monkeypatch, own_limit, threads, quota, expected
):
    monkeypatch.setattr("calib.runtime.resources.usable_cores", lambda: quota)
    seen = set()

    def metric(outputs, sample):
        seen.update(blas_threads())
        return 0

    with threadpool_limits(own_limit, "blas"):
        calib.evaluate(net, table, images[:2], metric=metric, threads=threads, device="cpu")
        assert (seen, blas_threads()) == ({expected}, {own_limit})


@needs_a_pool
@pytest.mark.slow
def test_tune_on_one_thread_fits_weights_on_one(net, images, monkeypatch):
    seen, cholesky = set(), scipy.linalg.cholesky

    def watched(*arguments, **options):
        seen.update(blas_threads())
        return cholesky(*arguments, **options)

    monkeypatch.setattr(scipy.linalg, "cholesky", watched)
    with threadpool_limits(2, "blas"):
        calib.tune(net, images, threads=1, device="cpu")
    assert seen == {1}


def is_collected(thing):
    return any(each is thing for each in gc.get_objects())


def test_objects_are_hidden_from_the_collector_only_meanwhile():
    thing = []
    with quick_collections():
        assert not is_collected(thing)
    assert is_collected(thing)


def test_later_imports_are_hidden_only_inside_a_job():
    before = []
    hide_new_imports()
    assert is_collected(before)
    with quick_collections():
        later = []
        hide_new_imports()
        assert not is_collected(later)
    assert is_collected(later)


@needs_a_pool
def test_a_small_fit_gets_one_blas_thread_and_a_large_one_all():
    with threadpool_limits(2, "blas"):
        with Device(2).blas_for(1e6):
            assert blas_threads() == {1}
        with Device(2).blas_for(1e11):
            assert blas_threads() == {2}


def test_what_the_host_program_froze_stays_frozen():
    frozen = []
    gc.freeze()
    try:
        later = []
        with quick_collections():
            pass
        assert not is_collected(frozen)
        assert is_collected(later)
    finally:
        gc.unfreeze()
