"""What `--device auto` picks on a machine with a GPU. The GPU here is a marker, and runs nothing."""

import numpy as np
import pytest

import calib
from calib.graph.load import load_model
from calib.runtime import choice
from calib.runtime.choice import Workload
from tests.support import save_model


@pytest.fixture(autouse=True)
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(choice, "_has_driver", lambda: True)
    monkeypatch.setattr(choice, "_open_cuda", lambda *_: "the GPU")


@pytest.fixture
def model(tmp_path):
    """It takes 590,000 multiply-adds a pixel."""
    text = "g (float[N,1,H,W] x) => (float[N,256,H,W] y) { t = Conv(x, a)  y = Conv<pads=[1,1,1,1]>(t, b) }"
    weights = {"a": np.ones((256, 1, 1, 1), np.float32), "b": np.ones((256, 256, 3, 3), np.float32)}
    return load_model(save_model(tmp_path / "m.onnx", text, **weights))


def takes_the_gpu(model, data, device="auto", threads=4, **size):
    workload = Workload(model, calib.BatchStream(data).data.for_inputs(model.inputs), **size)
    return choice.choose_device(device, threads, workload=workload) == "the GPU"


def images(count, side):
    return np.zeros((count, 1, side, side), np.float32)


def test_the_gpu_is_taken_for_many_large_samples_on_few_cores(model):
    assert takes_the_gpu(model, images(500, 80))
    assert not takes_the_gpu(model, images(50, 80))
    assert not takes_the_gpu(model, images(500, 20))
    assert not takes_the_gpu(model, images(500, 80), threads=64)


def test_every_pass_over_the_samples_that_are_used_counts(model):
    assert takes_the_gpu(model, images(50, 80), passes=10)
    assert not takes_the_gpu(model, images(50, 80), passes=10, samples=5)


def test_a_tiny_model_stays_on_the_cpu_however_many_the_samples(model):
    assert not takes_the_gpu(model, images(500, 2), passes=10**6)


def test_the_gpu_is_taken_when_it_is_asked_for_or_the_size_is_unknown(model):
    assert takes_the_gpu(model, images(1, 2), device="cuda")
    assert takes_the_gpu(model, iter([images(1, 2)]))


def test_a_small_evaluation_never_opens_the_gpu(model):
    table = calib.collect(model, images(4, 8) + 1, device="cpu").table("minmax")
    assert calib.evaluate(model, table, images(4, 8) + 1, task="none").sqnr_db > 30
