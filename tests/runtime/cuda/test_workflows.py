"""`evaluate`, `sensitivity` and `tune` on a GPU give the CPU's figures, but for roundings that tip over."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import calib
from tests.support import gaussian, save_model

pytestmark = pytest.mark.usefixtures("as_device_cuda")

DEMO = calib.demo()
DEVICES = ("cuda", "cpu")


@pytest.fixture(scope="module")
def stream():
    return calib.BatchStream(DEMO.images, preprocess=DEMO.preprocess)


@pytest.fixture(scope="module")
def table(stream):
    return calib.collect(DEMO.model, stream, device="cpu").table("mse")


def test_evaluate(stream, table):
    found, expected = (
        calib.evaluate(DEMO.model, table, stream, device=each).to_dict()["results"][0] for each in DEVICES
    )
    assert found["samples"] == expected["samples"]
    assert found["sqnr_db"] == pytest.approx(expected["sqnr_db"], abs=0.2)


@pytest.mark.parametrize(
    ("text", "sample"),
    [
        ("(float[N,4] x) => (float[N,4] y) { m = ReduceMax(x)  n = Div(x, m)  y = MatMul(n, w) }", (4,)),
        (
            "(float[?,4] x) => (float[?] y) { p = MatMul(x, w)  r = Relu(p)  y = ReduceMax<axes=[0], keepdims=0>(r) }",
            (4,),
        ),
        (
            """(float[N,4] x) => (float[N,4] y) { t = Transpose(x)  near = Einsum<equation="ij,jk->ik">(x, t)
                k = Constant<value_ints=[4]>()  v, i = TopK(near, k)  y = MatMul(v, w) }""",
            (9, 4),
        ),
    ],
    ids=["mixes its rows", "gives no row a sample", "takes a cloud of points"],
)
def test_evaluate_neither_joins_nor_cuts_samples(tmp_path, text, sample):
    model, data = (
        save_model(tmp_path / "m.onnx", f"g {text}", w=gaussian(4, 4)),
        [np.abs(gaussian(40, *sample))],
    )
    table = calib.collect(model, data, device="cpu").table("minmax")
    found, expected = (calib.evaluate(model, table, data, task="none", device=each) for each in DEVICES)
    assert found.sqnr_db == pytest.approx(expected.sqnr_db, abs=0.05)


def test_sensitivity_on_more_samples_than_go_to_the_gpu_at_once(stream, table):
    found, expected = (
        calib.sensitivity(DEMO.model, table, stream, samples=37, device=each, threads=5).to_frame()
        for each in DEVICES
    )
    assert_frame_equal(found.set_index("layer"), expected.set_index("layer"), check_like=True, atol=0.1)


def test_tune(stream):
    found, expected = (calib.tune(DEMO.model, stream, device=each, threads=4) for each in DEVICES)
    assert found.to_dict()["method_sqnr_db"] == pytest.approx(expected.to_dict()["method_sqnr_db"], abs=0.3)
    # On all the samples, since a single one can move the verdict's few by a decibel.
    found, expected = (
        calib.evaluate(DEMO.model, each.model, stream, device="cpu") for each in (found, expected)
    )
    assert found.sqnr_db == pytest.approx(expected.sqnr_db, abs=1)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_tune_of_padded_text_with_shapes_between_its_layers(tmp_path, precision):
    text = """g (int64[N,T] ids, int64[N,T] attention_mask) => (float[N,T,8] y) {
        e = Gather(table, ids)  s = Shape(e)  a = MatMul(e, w)  r = Relu(a)  b = MatMul(r, v)  c = Add(b, bias)
        d = MatMul(c, w)  y = Reshape(d, s) }"""
    weights = {"table": gaussian(50, 8), "w": gaussian(8, 8, seed=1), "v": gaussian(8, 8, seed=2)}
    model = save_model(tmp_path / "m.onnx", text, bias=gaussian(8), **weights)
    random = np.random.default_rng(0)
    mask = (np.arange(12) < random.integers(4, 13, (100, 1))).astype(np.int64)
    data = {"ids": random.integers(0, 50, (100, 12)), "attention_mask": mask}
    found, expected = (calib.tune(model, data, precision=precision, device=each) for each in DEVICES)
    assert found.sqnr_db == pytest.approx(expected.sqnr_db, abs=1)


def test_tune_of_a_graph_that_begins_with_constants(tmp_path):
    text = """g (float[1,4] x) => (float[1,4] y, float[2] k) {
        k = Constant<value_floats=[1.0, 2.0]>()  y = MatMul(x, w) }"""
    model = save_model(tmp_path / "m.onnx", text, w=gaussian(4, 4))
    found, expected = (calib.tune(model, [gaussian(120, 4)], device=each) for each in DEVICES)
    assert found.sqnr_db == pytest.approx(expected.sqnr_db, abs=0.3)
