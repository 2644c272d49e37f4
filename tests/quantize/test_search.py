"""With default options the search repairs each kind of model that a plain method ruins, or refuses it."""

import json

import numpy as np
import pytest

import calib
from calib.stats.methods.method import METHODS
from tests.graphs import run, sqnr, weights
from tests.quantize import ruinous
from tests.support import gaussian, save_model

DEMO = calib.demo()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "no_line", "float_layers"),
    [
        (ruinous.unread_outliers, set(), set()),
        (ruinous.weak_channel, {"a"}, {"loud", "reader"}),
        (ruinous.masked, {"penalty", "masked"}, set()),
        (ruinous.tiny_divisors, {"power", "length"}, set()),
        (ruinous.unlike_concat, {"joined"}, {"reader"}),
    ],
)
def test_a_table_is_good_where_every_method_is_poor(path, kind, no_line, float_layers):
    model, samples = kind(path)
    result = calib.calibrate(model, samples(48, 1), task="none")
    assert (result.passed, result.verdict.grade, result.findings) == (True, "good", ())
    assert no_line.isdisjoint(result.table)
    assert {each["layer"] for each in result.to_dict()["float_layers"]} == float_layers

    tables = [result.table, *map(result.statistics.table, METHODS)]
    ours, *plain = calib.evaluate(model, tables, samples(12, 2), task="none").to_frame().grade
    assert (ours, set(plain)) == ("good", {"poor"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ruinous.weak_channel, ruinous.unlike_concat])
def test_with_no_float_layers_allowed_a_poor_table_is_written(path, kind):
    model, samples = kind(path)
    result = calib.calibrate(model, samples(32, 1), path.with_name("t"), max_float=0, task="none")
    assert (result.passed, result.verdict.grade, result.to_dict()["float_layers"]) == (True, "poor", [])
    assert calib.Table.read(path.with_name("t")) == result.table


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("command", [calib.calibrate, calib.tune])
def test_defects_that_few_samples_hold_are_still_found(path, command, seed):
    model, pictures = ruinous.rare_defects(path)
    result = command(
        model, pictures(300, seed), **{"export": path.with_name("q")} if command is calib.tune else {}
    )
    quantized, defects = result.model or calib.export(model, result.table), pictures(50, 9, share=1)
    clipping = calib.export(model, calib.collect(model, pictures(300, seed)).table("entropy"))
    exact, ours, clipped = (
        run(each, x=defects)["y"].argmax(1).sum() for each in (model, quantized, clipping)
    )
    assert (exact, clipped < 25) == (50, True)
    assert ours >= 48


@pytest.mark.slow
@pytest.mark.parametrize(("scenes", "noise"), [(10, 0), (1, 0.004)])
def test_frames_that_repeat_are_neither_overfitted_nor_held_out(path, scenes, noise):
    pictures, unseen = (
        next(iter(calib.BatchStream(each, batch_size=100, preprocess="unit")))
        for each in (DEMO.images, DEMO.heldout)
    )
    frames = (np.repeat(pictures[:scenes], 120 // scenes, 0) + gaussian(120, 1, 28, 28) * noise).clip(0, 1)
    with pytest.warns(calib.CalibWarning):
        result = calib.tune(DEMO.model, frames, export=path)
    assert "repeated-samples" in {each.rule for each in result.findings}
    assert result.to_dict()["samples_held_out"] == scenes // 4
    plain = calib.export(DEMO.model, calib.collect(DEMO.model, frames).table("mse"))
    exact, ours, theirs = (run(each, image=unseen)["logits"] for each in (DEMO.model, result.model, plain))
    assert sqnr(exact, ours) > sqnr(exact, theirs) - 3


@pytest.mark.slow
def test_a_detector_keeps_its_confidence_through_the_weight_fit(path):
    model, samples = ruinous.shy_detector(path)
    result = calib.tune(model, samples(64, 1), export=path.with_name("q"), max_float=0)
    assert result.to_frame().kept["weights"]
    unseen = samples(100, 2)
    exact, ours = (
        sum((run(each, x=x[None])["y"][:, 4:] > 0.25).sum() for x in unseen)
        for each in (model, path.with_name("q"))
    )
    assert ours == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize("classes", [20, 80])
def test_a_head_that_joins_boxes_to_class_numbers_gets_no_line(path, classes):
    text = """m (float[1,40,16] x) => (float[1,30,6] y) {
        raw_boxes = MatMul (x, wb)  all_boxes = Sigmoid (raw_boxes)
        product = MatMul (x, ws)  logits = Add (product, bias)  scores = Sigmoid (logits)
        flat = Flatten (scores)  best, at = TopK (flat, k)  row = Div (at, classes)  label = Mod (at, classes)
        column = Unsqueeze (row, last)  rows = Expand (column, shape)
        boxes = GatherElements <axis = 1> (all_boxes, rows)  score = Unsqueeze (best, last)
        labels = Unsqueeze (label, last)  number = Cast <to = 1> (labels)
        y = Concat <axis = 2> (boxes, score, number) }"""
    constants = {"bias": np.float32(-4), "k": [30], "classes": classes, "last": [2], "shape": [1, 30, 4]}
    model = save_model(path, text, wb=gaussian(16, 4) * 0.2, ws=gaussian(16, classes) * 0.3, **constants)
    table = calib.calibrate(model, gaussian(32, 40, 16)).table
    assert "x" in table
    assert {"y", "number", "boxes", "score"}.isdisjoint(table)


@pytest.mark.slow
def test_a_model_that_no_table_can_serve_is_refused_and_tune_serves_it(cli, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    model, samples = ruinous.hopeless(path)
    np.save("x.npy", samples(64, 1))
    (old := calib.Table({"x": 1})).write("t")

    refused = cli(
        "run", model, "x.npy", "-o", "t", "--stats", "s.npz", "--report", "r.html", "--format", "json"
    )
    found = json.loads(refused.out)
    assert (refused.code, found["verdict"]["grade"], calib.Table.read("t")) == (1, "poor", old)
    assert found["files"] == {"statistics": "s.npz", "report": "r.html"}
    assert {each.name for each in path.parent.iterdir()} == {"m.onnx", "x.npy", "t", "s.npz", "r.html"}
    assert "`calib tune` with --export" in found["verdict"]["remedy"]

    tuned = cli("tune", model, "x.npy", "--export", "q.onnx", "--format", "json")
    assert (tuned.code, json.loads(tuned.out)["verdict"]["grade"]) == (0, "good")


def test_methods_that_clearly_lose_run_on_few_samples():
    result = calib.calibrate(DEMO.model, calib.BatchStream(DEMO.images, preprocess=DEMO.preprocess))
    assert [result.to_frame().samples[name] for name in ("mse", "entropy")] == [48, 8]


def test_samples_that_cannot_share_a_fixed_batch_all_count(path):
    model = save_model(path, "m (float[8,3,H,W] x) => (y) { y = Conv (x, w) }", w=weights(4, 3, 3, 3))
    images = [gaussian(3, 8 + n % 9, 8 + n % 7, seed=n) for n in range(200)]
    assert calib.calibrate(model, images, max_float=0, task="none").to_frame().samples["mse"] == 48


@pytest.mark.parametrize("seed", [8, 9])
def test_the_safe_method_yields_to_one_that_is_far_ahead_on_a_few_samples(path, seed):
    text = "m (float[N,64] x) => (y) { a = MatMul (x, w)  y = MatMul (a, v) }"
    model = save_model(path, text, w=weights(64, 64), v=weights(64, 8))
    samples = np.random.default_rng(seed).standard_t(2.5, (300, 64)).astype(np.float32)
    steps = calib.calibrate(model, samples, max_float=0, task="none").to_frame()
    methods = steps[steps.index.isin(METHODS) & (steps.samples == 48)]
    assert methods[methods.kept].sqnr_db.item() > methods.sqnr_db.max() - 1


def test_a_table_that_leaves_every_layer_in_float_is_not_written(path):
    text = "m (float[N,20,8] x) => (z) { a = MatMul (x, w)  y = Softplus (x)  z = Add (a, y) }"
    model = save_model(path, text, w=weights(8, 8))
    result = calib.calibrate(model, gaussian(32, 20, 8), path.with_name("t"), exclude="MatMul", task="none")
    assert (result.passed, result.verdict.grade, path.with_name("t").exists()) == (False, "poor", False)


@pytest.mark.slow
def test_of_two_layers_that_lose_alike_the_one_with_less_work_is_given_up(path):
    text = """m (float[N,20,16] x) => (y) { t = Relu (x)
        a = MatMul (t, loud)  [wide] p = MatMul (a, w)  q = MatMul (p, back)
        b = MatMul (q, loud)  [narrow] y = MatMul (b, v) }"""
    gains, (wide, _) = np.float32([60, *[1] * 15]), np.linalg.qr(gaussian(512, 16))
    constants = {"w": wide.T / gains[:, None], "back": wide, "v": np.diag(1 / gains)}
    model = save_model(path, text, loud=np.diag(gains), **constants)
    result = calib.tune(model, gaussian(3, 20, 16), export=path.with_name("q"), max_float=1, task="none")
    assert [each["layer"] for each in result.to_dict()["float_layers"]] == ["narrow"]


@pytest.mark.slow
def test_a_third_of_the_work_is_the_most_that_is_given_up_unasked(path):
    text = "m (float[N,20,16] x) => (y) { a = MatMul (x, w)  b = MatMul (a, v)  y = MatMul (b, u) }"
    gains = np.float32([400, *[1] * 15])
    model = save_model(path, text, w=np.diag(gains), v=np.diag(1 / gains), u=weights(16, 16))
    default, asked = (
        calib.calibrate(model, gaussian(32, 20, 16), task="none", **limit) for limit in ({}, {"max_float": 2})
    )
    assert (default.passed, default.to_dict()["float_macs_share"] <= 1 / 3) == (False, True)
    assert (asked.verdict.grade, asked.to_dict()["float_macs_share"]) == ("good", pytest.approx(2 / 3))
