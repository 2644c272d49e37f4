"""How `calib tune` ends: its gates, its verdict and the command that it suggests."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from tests.graphs import attention, sentences, weights
from tests.support import gaussian, save_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lopsided():
    """One input is hundreds of times the others and counts for no more, so one scale erases the rest."""
    sizes = np.float32([500, 1, 1, 1, 1, 1, 1, 1])
    np.save("x.npy", np.tanh(gaussian(200, 8)) * sizes)
    text = "m (float[N,8] x) => (y) { a = MatMul (x, v)  r = Tanh (a)  y = MatMul (r, w) }"
    return save_model("m.onnx", text, v=weights(8, 16) / sizes[:, None], w=weights(16, 5))


def followed(cli, *arguments):
    """The result of a command, and of the one that it suggests."""
    first = cli(*arguments, "--format", "json")
    command = json.loads(first.out)["verdict"]["command"]
    return first, cli(*shlex.split(command)[1:], "--format", "json")


def grades(results):
    return [json.loads(each.out)["verdict"]["grade"] for each in results]


def test_a_good_model_leads_to_eval_and_a_useless_table_draws_a_warning(cli, lopsided):
    tuned, judged = results = followed(
        cli, "tune", lopsided, "x.npy", "-o", "t", "--export", "q.onnx", "--task", "none"
    )
    assert grades(results) == ["good", "good"]
    assert "warning: t loses too much to ship." in tuned.err
    assert json.loads(judged.out).items() >= {"name": "q.onnx", "samples": 200}.items()
    assert "loses too much" not in cli("tune", lopsided, "x.npy", "--export", "q.onnx").err


def test_the_steps_are_said_to_precede_float16(cli, lopsided):
    command, remark = ("tune", lopsided, "x.npy", "--export", "q.onnx"), "steps are measured before --fp16"
    assert remark in cli(*command, "--fp16").out
    assert remark not in cli(*command).out


def test_a_poor_table_leads_to_a_qdq_model(cli, lopsided):
    assert grades(followed(cli, "tune", lopsided, "x.npy", "-o", "t", "--task", "none")) == ["poor", "good"]


def test_without_a_qdq_model_the_table_itself_must_meet_the_drop(cli, lopsided):
    table, model = followed(cli, "tune", lopsided, "x.npy", "-o", "t", "--max-drop", 0.05)
    assert (table.code, model.code) == (1, 0)
    (line,) = json.loads(table.out)["missed"]
    drop = float(re.fullmatch(r"t: the drop is (.*), above --max-drop 0.05.", line)[1])
    assert f"It changes {drop:.1%} of" in json.loads(table.out)["verdict"]["evidence"]
    assert cli("tune", lopsided, "x.npy", "-o", "t", "--max-drop", 0.9).code == 0


@pytest.mark.parametrize(("gate", "limit"), [("--max-drop", 0.05), ("--min-sqnr", 25)])
def test_a_table_that_misses_a_gate_is_named_though_the_qdq_model_passes(cli, lopsided, gate, limit):
    result = cli("tune", lopsided, "x.npy", "-o", "t", "--export", "q.onnx", gate, limit, "--format", "json")
    assert (result.code, json.loads(result.out)["missed"]) == (0, [])
    assert re.search(rf"warning: t: the .* {gate} {limit}\. The exit code is for q.onnx alone", result.err)


@pytest.mark.parametrize("output", [("-o", "t"), ("--export", "q.onnx")])
def test_labels_that_the_float_model_never_gets_right_pass_only_by_a_metric(cli, lopsided, output):
    (logits,) = ort.InferenceSession(lopsided).run(None, {"x": np.load("x.npy")})
    np.savetxt("wrong.txt", logits.argmin(1), "%d")
    command = "tune", lopsided, "x.npy", *output, "--labels", "wrong.txt", "--max-drop", 1
    result = cli(*command)
    assert (result.code, "The float model gets no label right" in result.err) == (2, True)
    Path("lowest.py").write_text("def hit(outputs, sample): return outputs['y'].argmin() == sample.label")
    assert cli(*command, "--metric", "lowest.py:hit").code == 0


def test_a_missed_gate_leads_to_layers_in_float(cli, net, images):
    np.save("x.npy", images)
    first, second = followed(cli, "tune", net, "x.npy", "--export", "q.onnx", "--min-sqnr", 99)
    assert (first.code, "missed: q.onnx: the SQNR is" in first.err) == (1, True)
    before, after = (json.loads(each.out) for each in (first, second))
    assert (len(before["float_layers"]), len(after["float_layers"])) == (0, 3)
    assert after["sqnr_db"] > before["sqnr_db"]


def test_no_table_is_advertised_for_fp8_or_a_transformer(cli, lopsided):
    assert "Table (not written)" in cli("tune", lopsided, "x.npy", "--export", "q.onnx").out
    for number, each in enumerate(sentences(12)):
        np.savez(f"s{number}.npz", **each)
    for arguments in ((lopsided, "x.npy", "--precision", "fp8"), (attention("a.onnx"), "s*.npz")):
        result = cli("tune", *arguments, "--export", "q.onnx")
        assert (result.code, "table" in result.out.lower()) == (0, False)
        assert "calib " in result.out.splitlines()[-1]


def test_many_layers_in_float_for_one_reason_take_one_line(cli, tmp_path):
    nodes = " ".join(f"[layer{n}] t{n + 1} = MatMul (t{n}, w)" for n in range(12))
    path = save_model(tmp_path / "m.onnx", f"m (float[N,4] t0) => (t12) {{ {nodes} }}", w=gaussian(4, 4) / 2)
    np.save(tmp_path / "x.npy", gaussian(20, 4))
    flags = "--exclude", "layer[1-9]*", "--export", tmp_path / "q.onnx"
    lines = cli("tune", path, tmp_path / "x.npy", *flags).out.splitlines()
    (line,) = (each for each in lines if "layer1" in each or "layer9" in each)
    assert line.startswith("  Each of 'layer1', 'layer2', 'layer3' and 8 more: ")
