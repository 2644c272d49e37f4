"""`calibrate`: its gates, and the best that can be said of awkward jobs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import calib
from calib.stats.methods.method import METHODS
from tests.graphs import residual_net, weights
from tests.judge.painted import detector, paint
from tests.quantize import ruinous
from tests.support import gaussian, save_model

DEMO = calib.demo()


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rules(result):
    return {each.rule for each in result.findings}


@pytest.mark.slow
def test_on_a_pipe_it_is_as_good_as_the_best_plain_method_and_warns_of_nothing():
    command = [sys.executable, "-m", "calib", "run", DEMO.model, "-", "--preset", "unit"]
    command += ["-o", "auto", "--stats", "s.npz", "--format", "json"]
    done = subprocess.run(command, input=DEMO.images.read_bytes(), capture_output=True, check=True)
    assert (json.loads(done.stdout)["verdict"]["grade"], b"warning" in done.stderr) == ("good", False)
    tables = ["auto", *map(calib.Statistics.read("s.npz").table, METHODS)]
    heldout = calib.BatchStream(DEMO.heldout, preprocess="unit", samples=300)
    auto, *plain = calib.evaluate(DEMO.model, tables, heldout).to_frame().sqnr_db
    assert auto > max(plain) - 0.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
@pytest.mark.parametrize("command", [calib.calibrate, calib.tune])
@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (3, 0), (12, 3)])
def test_very_few_samples_give_a_result_that_says_so(net, images, command, count, held_out):
    result = command(net, images[:count])
    assert (result.passed, result.to_dict()["samples_held_out"]) == (True, held_out)
    assert rules(result) == {"few-samples", *["none-held-out"] * (not held_out)}
    assert calib.evaluate(net, result.model or result.table, images[20:40]).sqnr_db > 15


@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_even_three_samples_show_which_line_ruins_a_table():
    model, samples = ruinous.weak_channel("m.onnx")
    result = calib.calibrate(model, samples(3, 1), task="none")
    assert (result.passed, "a" in result.table) == (True, False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_a_labelled_dataset_is_measured_on_all_of_its_samples(tmp_path):
    paint(tmp_path / "set", 12)
    (tmp_path / "data.yaml").write_text("train: set/images\nnames: [red, green, blue]\n")
    figures = calib.calibrate(detector("m.onnx"), calib.BatchStream("data.yaml", preprocess="unit")).to_dict()
    assert (figures["measured"]["samples"], figures["samples_held_out"]) == (9, 3)


@pytest.mark.slow
def test_a_fixed_batch_that_the_samples_do_not_fill(images):
    result = calib.calibrate(residual_net("m.onnx", batch=7), images[:50])
    assert (result.verdict.grade, result.to_dict()["samples"]) == ("good", 50)
    assert f"Evaluated on {result.to_dict()['samples_held_out']} samples" in result.caption


def test_a_model_is_measured_and_repaired_up_to_a_plugin(caplog):
    w = weights(8, 8)
    w[0] = 0
    text = "m (float[N,50,8] x) => (y) { a = MatMul (x, w)  b = Own_TRT (a)  y = MatMul (b, w) }"
    with pytest.warns(calib.CalibWarning, match="Left out 2 tensors"):
        result = calib.calibrate(
            save_model("m.onnx", text, w=w), gaussian(48, 50, 8) * np.float32([60, *[1] * 7])
        )
    assert (list(result.table), result.verdict.grade) == (["x", "a"], "good")
    assert result.table["x"] < 10 / 127
    assert caplog.text.count("the model is judged at 'a'") == 1


@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_where_nothing_can_be_measured_the_table_is_mse_s_and_says_so():
    text = "m (float[N,8] x) => (y) { a = Own_TRT (x)  y = MatMul (a, w) }"
    model, x = save_model("m.onnx", text, w=weights(8, 8)), gaussian(48, 8)
    result = calib.calibrate(model, x, "t")
    assert (result.passed, result.verdict, rules(result)) == (True, None, {"not-measured"})
    assert calib.Table.read("t") == result.statistics.table("mse")
    assert result.to_dict().items() >= {"method": "mse", "measured": None}.items()
    with pytest.raises(calib.CalibError, match="plugin"):
        calib.calibrate(model, x, min_sqnr=20)


@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_outputs_that_are_always_zero_measure_nothing_either():
    text = "m (float[N,8] x) => (y) { a = Gemm (x, w, low)  y = Relu (a) }"
    model = save_model("m.onnx", text, w=weights(8, 8), low=np.full(8, -99, np.float32))
    result = calib.calibrate(model, gaussian(48, 8), "t")
    assert (result.passed, "not-measured" in rules(result)) == (True, True)
    assert calib.Table.read("t").items() <= result.statistics.table("mse").items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "shape", "lines"),
    [
        ("a = MatMul (x, w)  y = SplitToSequence <axis = 1> (a)", (8, 8), {"x", "a"}),
        ('a = Einsum <equation = "nij,jk->nik"> (x, w)  y = Tanh (a)', (8, 8), {"x", "a"}),
        ("a = Conv (x, w)  r = Relu (a)  y = Conv (r, w)", (8, 8, 3), {"x", "r"}),
    ],
    ids=["a sequence", "only Einsum", "Conv1d"],
)
def test_unusual_graphs_get_one_table_from_run_and_tune(cli, text, shape, lines):
    model = save_model("m.onnx", f"m (float[N,8,8] x) => (y) {{ {text} }}", w=weights(*shape))
    np.save("x.npy", gaussian(40, 8, 8))
    outcomes = [cli(command, model, "x.npy", "-o", command) for command in ("run", "tune")]
    assert [each.code for each in outcomes] == [0, 0], outcomes
    assert calib.Table.read("run") == calib.Table.read("tune")
    assert lines <= calib.Table.read("run").keys()


def test_an_input_that_is_always_empty_gets_no_line():
    text = "m (float[1,4,8] x, float[1,P,8] past) => (y) { all = Concat <axis = 1> (past, x)  y = MatMul (all, w) }"
    samples = [{"x": x[None], "past": np.zeros((1, 0, 8), np.float32)} for x in gaussian(32, 4, 8)]
    result = calib.calibrate(save_model("m.onnx", text, w=weights(8, 8)), samples)
    assert ("past" in result.table, result.findings) == (False, ())


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["second", "Gemm", "s*"])
def test_exclude_keeps_its_layers_in_float_in_a_table_as_in_a_model(net, images, pattern):
    result = calib.tune(net, images[:32], exclude=pattern, max_float=0)
    in_model, in_table = (
        {each["layer"] for each in one["float_layers"]} for one in result.to_dict()["results"]
    )
    assert in_table >= in_model
    assert in_model == {"second": {"second"}, "Gemm": {"fc"}, "s*": {"stem", "second", "shortcut"}}[pattern]
    assert result.table == calib.calibrate(net, images[:32], exclude=pattern, max_float=0).table


@pytest.mark.slow
def test_a_gate_takes_the_float_layers_that_it_needs(net, images):
    free = calib.calibrate(net, images[:64], min_sqnr=0, max_float=0)
    gated = calib.calibrate(net, images[:64], min_sqnr=free.sqnr_db + 1)
    assert (free.to_dict()["float_layers"], gated.passed) == ([], True)
    assert gated.sqnr_db >= free.sqnr_db + 1
    assert 0 < len(gated.to_dict()["float_layers"]) < 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "advice"), [({"max_float": 1}, "calib tune"), ({"method": "mse"}, "auto")]
)
def test_a_missed_gate_fails_but_the_table_is_written_and_the_advice_is_new(net, images, options, advice):
    result = calib.calibrate(net, images[:64], "t", min_sqnr=99, **options)
    assert (result.passed, len(result.missed), calib.Table.read("t")) == (False, 1, result.table)
    assert len(result.to_dict()["float_layers"]) <= 1
    assert advice in result.verdict.remedy
    assert "calib run" not in result.verdict.remedy


def test_a_gate_that_cannot_be_measured_is_refused_before_the_pass(net, images, tmp_path):
    with pytest.raises(calib.CalibError, match="nothing to measure"):
        calib.calibrate(net, images, stats="s.npz", task="none", min_agreement=0.9)
    assert not list(tmp_path.iterdir())


def test_statistics_of_another_job_are_refused(net, images):
    statistics = calib.collect(net, images[:32])
    with pytest.raises(calib.CalibError, match="another model"):
        calib.calibrate(residual_net("m.onnx", gains=2), images, from_stats=statistics)
    with pytest.raises(calib.CalibError, match="without match_tensorrt"):
        calib.calibrate(net, images, from_stats=statistics, match_tensorrt=True)


def test_statistics_alone_cannot_measure(cli, net, images):
    calib.collect(net, images).write("s.npz")
    for flags in ((), ("--method", "auto")):
        outcome = cli("table", "s.npz", *flags, "-o", "t")
        assert (outcome.code, "--from-stats" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "scales"),
    [
        (("--method", "entropy"), "41c12245 44421428 44421428 469be7d0"),
        (("--match-tensorrt",), "41c8bf4d 4445f5fc 4442008e 469be0a7"),
    ],
)
def test_the_plain_rules_give_the_bytes_of_the_last_release(cli, tmp_path, flags, scales):
    """Every value is a whole number, so the activations are the same on any machine."""
    text = "m (float[N,64,16] x) => (y) { a = MatMul (x, w)  r = Relu (a)  y = MatMul (r, w) }"
    save_model("m.onnx", text, w=np.round(gaussian(16, 16) * 8))
    np.save("x.npy", np.round(gaussian(40, 64, 16) ** 3 * 100))
    assert cli("run", "m.onnx", "x.npy", "--batch-size", 8, "-o", "t", *flags).code == 0
    lines = [f"{name}: {scale}" for name, scale in zip("xary", scales.split(), strict=True)]
    assert (tmp_path / "t").read_bytes().decode().split("\n") == [
        "TRT-100300-EntropyCalibration2",
        *lines,
        "",
    ]
