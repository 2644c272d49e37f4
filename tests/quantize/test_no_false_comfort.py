"""Cases in which a figure or a gate could look good without being so."""

import numpy as np
import pytest

import calib
from calib import CalibError, CalibWarning
from tests.graphs import minmax, weights
from tests.support import gaussian, save_model

DENSE = """g (float[{batch}8] x) => (float[{batch}{classes}] y) {{
    a = MatMul(x, v)
    b = {middle}
    y = MatMul(b, w)
}}"""


def dense(path, middle="Relu(a)", batch="N, ", classes=5, **more):
    text = DENSE.format(batch=batch, classes=classes, middle=middle)
    return save_model(path, text, v=weights(8, 6), w=weights(6, classes, seed=1), **more)


@pytest.fixture
def samples():
    return gaussian(200, 8, seed=3)


@pytest.mark.parametrize("simulate", ["cache", "qdq"])
def test_a_gate_does_not_pass_a_table_that_quantizes_nothing(cli, tmp_path, samples, simulate):
    np.save(tmp_path / "x.npy", samples)
    calib.Table({"x": 0, "a": 0, "b": 0, "y": 0}).write(tmp_path / "t")
    arguments = ("eval", dense(tmp_path / "m.onnx"), tmp_path / "t", tmp_path / "x.npy", "--as", simulate)
    assert "0 of 2" in cli(*arguments).out
    result = cli(*arguments, "--min-agreement", 0.5)
    assert (result.code, "quantizes no layer" in result.err) == (2, True)


@pytest.mark.parametrize("task", ["none", "auto"])
def test_float_outputs_that_are_all_zero_prove_nothing(cli, tmp_path, samples, task):
    np.save(tmp_path / "x.npy", samples)
    calib.Table(dict.fromkeys("xaby", 0.1)).write(tmp_path / "t")
    model = dense(tmp_path / "m.onnx", "Mul(a, zero)", zero=np.float32(0))
    arguments = ("eval", model, tmp_path / "t", tmp_path / "x.npy", "--task", task)
    assert "cannot be evaluated. The float model's outputs are zero" in cli(*arguments).out
    result = cli(*arguments, "--min-sqnr", 20)
    assert (result.code, "nothing to measure" in result.err) == (2, True)


def test_nan_from_the_float_model_is_not_agreement(tmp_path, samples):
    model = dense(tmp_path / "m.onnx", "Sqrt(a)")
    with pytest.raises(CalibError, match="float model gives NaN in 'y'"):
        calib.evaluate(model, minmax(model, samples), samples)


def test_a_qdq_model_with_other_classes_is_refused(tmp_path, samples):
    other = dense(tmp_path / "other.onnx", classes=3)
    with pytest.raises(CalibError, match=r"outputs of .* differ"):
        calib.evaluate(dense(tmp_path / "m.onnx"), calib.export(other, minmax(other, samples)), samples)


def test_labels_are_never_scored_against_a_guess_or_dropped_silently(tmp_path, samples):
    text = """g (float[N, 8] x) => (float[N, 6] features, float[N, 5] y) {
        features = MatMul(x, v)
        y = MatMul(features, w)
    }"""
    model = save_model(tmp_path / "m.onnx", text, v=weights(8, 6), w=weights(6, 5))
    table = minmax(model, samples)
    with pytest.warns(CalibWarning, match="labels are not used.*chance"):
        calib.evaluate(model, table, samples, labels=[0] * 200, task="classify")
    with pytest.warns(CalibWarning, match="labels are not used"):
        calib.evaluate(model, table, samples, labels=[0] * 200)
    with pytest.raises(CalibError, match=r"cannot be measured with these labels.*'cat'"):
        calib.tune(dense(tmp_path / "m.onnx"), samples, labels=["cat"] * 200, max_drop=0.5)


def test_export_keeps_its_own_table(tmp_path, samples):
    model = dense(tmp_path / "m.onnx")
    minmax(model, samples).write(tmp_path / "t")
    with pytest.raises(CalibError, match="also an input"):
        calib.export(model, tmp_path / "t", tmp_path / "t")


def test_an_upsample_keeps_its_line_when_the_opset_is_raised(tmp_path):
    text = """g (float[N, 2, 4, 4] x) => (float[N, 2, 16, 16] y) {
        c = Conv(x, w)
        twice = Upsample(c, by)
        u = Upsample(twice, by)
        y = Conv(u, w)
    }"""
    model = save_model(tmp_path / "m.onnx", text, opset=9, w=weights(2, 2, 1, 1), by=np.float32([1, 1, 2, 2]))
    exported = calib.export(model, minmax(model, gaussian(4, 2, 4, 4)))
    assert not exported.float_layers
    assert {"twice", "u"} <= {node.output[0] for node in exported.to_proto().graph.node}


def test_what_overflows_float16_stays_float32_and_tune_judges_what_it_writes(tmp_path, samples, caplog):
    model = dense(tmp_path / "m.onnx", "Mul(a, gain)", gain=np.float32(1e5))
    exported = calib.export(model, minmax(model, samples), fp16=True)
    assert "in float32: 'y'" in caplog.text
    assert "too large for float16" in caplog.text
    assert calib.evaluate(model, exported, samples).sqnr_db > 30
    assert calib.tune(model, samples, fp16=True).sqnr_db == pytest.approx(
        calib.tune(model, samples).sqnr_db, abs=1
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_tune_takes_the_fewest_float_layers_that_meet_the_drop(tmp_path, seed):
    model, samples = dense(tmp_path / "m.onnx"), gaussian(200, 8, seed=seed)
    free, all_quantized = (
        calib.tune(model, samples, export=tmp_path / "q.onnx", max_drop=0, max_float=most).to_dict()
        for most in (None, 0)
    )
    assert free["met"] == (free["drop"] == 0)
    if all_quantized["met"]:
        assert (free["met"], free["float_layers"]) == (True, [])


@pytest.mark.slow
def test_tune_does_not_centre_a_regressor(tmp_path, samples):
    text = "g (float[N, 8] x) => (float[N, 5] y) { y = Gemm(x, w, b) }"
    model = save_model(tmp_path / "m.onnx", text, w=weights(8, 5), b=np.full(5, 100, np.float32))
    tuned = calib.tune(model, samples, task="none")
    assert tuned.sqnr_db == pytest.approx(
        calib.evaluate(model, tuned.model, samples, task="none").sqnr_db, abs=1
    )


def test_an_input_with_no_batch_axis(tmp_path, samples):
    whole, batched = dense(tmp_path / "whole.onnx", batch=""), dense(tmp_path / "batched.onnx")
    np.save(tmp_path / "x.npy", samples)
    table = minmax(batched, samples)
    expected = calib.evaluate(batched, table, samples, task="none").sqnr_db
    assert calib.evaluate(whole, table, tmp_path / "x.npy").sqnr_db == pytest.approx(expected, abs=0.01)
    # The two searches may choose differently, so both models are measured on all the samples.
    expected = calib.evaluate(batched, calib.tune(batched, samples, task="none").model, samples, task="none")
    tuned = calib.tune(whole, tmp_path / "x.npy")
    measured = calib.evaluate(whole, tuned.model, tmp_path / "x.npy")
    assert measured.sqnr_db > expected.sqnr_db - 0.5
    assert tuned.sqnr_db == pytest.approx(measured.sqnr_db, abs=1)
