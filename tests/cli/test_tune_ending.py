"""How `calib tune` ends: its files, its gates and its verdict."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import calib
from tests.graphs import weights
from tests.quantize.ruinous import hopeless
from tests.support import gaussian, save_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lopsided():
    """The command for a model that a Q/DQ model serves and no table does."""
    model, samples = hopeless("m.onnx")
    np.save("x.npy", samples(64, 0))
    return "tune", model, "x.npy"


@pytest.fixture
def healthy(net, images):
    np.save("x.npy", images[:48])
    return "tune", net, "x.npy"


def test_a_poor_table_is_not_written_and_fails_the_command_beside_a_good_model(cli, lopsided):
    outcome = cli(*lopsided, "-o", "t", "--export", "q.onnx", "--format", "json")
    found = json.loads(outcome.out)
    assert [each["verdict"]["grade"] for each in found["results"]] == ["good", "poor"]
    assert (outcome.code, found["export"], found["table"], Path("t").exists()) == (1, "q.onnx", None, False)
    assert "It is not written" in outcome.err
    assert "calib tune" not in outcome.out + outcome.err


def test_in_python_a_table_that_was_not_asked_for_fails_nothing(lopsided):
    result = calib.tune(lopsided[1], "x.npy")
    assert (result.passed, result.outcomes[1].verdict.grade) == (True, "poor")


@pytest.mark.parametrize("gate", [("--max-drop", 0.05), ("--min-sqnr", 25)])
def test_the_table_must_meet_the_gates_too(cli, lopsided, gate):
    result = cli(*lopsided, "-o", "t", "--export", "q.onnx", "--max-float", 0, *gate, "--format", "json")
    found = json.loads(result.out)
    assert (result.code, found["met"], [line[:3] for line in found["missed"]]) == (1, True, ["t: "])


@pytest.mark.parametrize("output", [("-o", "t"), ("--export", "q.onnx")])
def test_labels_that_the_float_model_never_gets_right_pass_only_by_a_metric(cli, healthy, output):
    (logits,) = ort.InferenceSession(healthy[1]).run(None, {"x": np.load("x.npy")})
    np.savetxt("wrong.txt", logits.argmin(1), "%d")
    command = *healthy, *output, "--labels", "wrong.txt", "--max-drop", 0.5
    result = cli(*command)
    assert (result.code, "cannot be measured with these labels" in result.err) == (2, True)
    Path("lowest.py").write_text(
        "def hit(outputs, sample): return outputs['logits'].argmin() == sample.label"
    )
    assert cli(*command, "--metric", "lowest.py:hit").code == 0


def test_a_missed_gate_is_named_with_what_is_left_to_try(cli, healthy):
    result = cli(*healthy, "--export", "q.onnx", "--min-sqnr", 99, "--max-float", 1)
    assert (result.code, "missed: q.onnx: the SQNR is" in result.err) == (1, True)
    assert "--max-float" in result.out.splitlines()[-1]
    assert Path("q.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "is_float16"),
    [
        ((), False),
        (("--trt-version", 11), True),
        (("--trt-version", 11, "--no-fp16"), False),
        (("--precision", "fp8"), True),
    ],
)
def test_the_rest_is_float16_by_default_where_it_would_run_in_fp32(cli, healthy, flags, is_float16):
    result = cli(*healthy, "--export", "q.onnx", *flags)
    assert (result.code, "warning" in result.err) == (0, False)
    types = {each.data_type for each in onnx.load("q.onnx").graph.initializer}
    assert (onnx.TensorProto.FLOAT16 in types) == is_float16


@pytest.mark.parametrize(
    "flags", [("--fp16", "--exclude", "loud", "--exclude", "last"), ("--precision", "fp16")]
)
def test_what_stays_in_float32_is_named(cli, flags):
    text = """m (float[N,16] x) => (float[N,16] y) { [first] a = MatMul (x, w)  r = Tanh (a)
        [loud] b = MatMul (r, large)  c = Mul (b, small)  d = Tanh (c)  [last] y = MatMul (d, w) }"""
    save_model("m.onnx", text, w=weights(16, 16), large=weights(16, 16, seed=1) * 1e5, small=np.float32(1e-5))
    np.save("x.npy", gaussian(48, 16))
    command = "tune", "m.onnx", "x.npy", "--export", "q.onnx", "--task", "none", *flags
    found = json.loads(cli(*command, "--format", "json").out)
    assert (found["verdict"]["grade"], found["layers_fp32"]) == ("good", 1)
    assert found["layers_fp16"] == 2 - found["layers_int8"]
    assert "1 layer in float32: 'loud'" in cli(*command).out


def test_a_float16_model_has_no_qdq_nodes_and_is_gated_like_any_other(cli, healthy):
    command = *healthy, "--export", "h.onnx", "--precision", "fp16", "--min-sqnr"
    assert [cli(*command, limit).code for limit in (40, 120)] == [0, 1]
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load("h.onnx").graph.node}
    assert calib.evaluate(healthy[1], "h.onnx", "x.npy").sqnr_db > 40


def test_tensorrt_11_takes_no_table(cli, healthy):
    assert cli(*healthy, "-o", "t", "--trt-version", 11).code == 2
    assert calib.tune(healthy[1], "x.npy", trt_version="11").table is None


def test_many_layers_in_float_for_one_reason_take_one_line(cli):
    nodes = " ".join(f"[layer{n}] t{n + 1} = MatMul (t{n}, w)" for n in range(12))
    save_model("m.onnx", f"m (float[N,4] t0) => (t12) {{ {nodes} }}", w=np.linalg.qr(gaussian(4, 4))[0])
    np.save("x.npy", gaussian(20, 4))
    lines = cli("tune", "m.onnx", "x.npy", "--exclude", "layer[1-9]*", "--export", "q.onnx").out.splitlines()
    (line,) = (each for each in lines if "layer1" in each or "layer9" in each)
    assert "'layer1', 'layer2', 'layer3' and 8 more" in line


@pytest.mark.parametrize("stop", [KeyboardInterrupt, MemoryError])
def test_a_search_that_is_cut_short_leaves_the_old_files(cli, healthy, table, tmp_path, monkeypatch, stop):
    def fail(*_, **__):
        raise stop

    table.write("old.cache")
    calib.export(healthy[1], table, "old.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("calib.runtime.device.Device.cholesky", fail)
    outcome = cli(*healthy, "-o", "old.cache", "--export", "old.onnx", "--device", "cpu")
    assert (outcome.code > 1, "Traceback" in outcome.err, "overwritten" in outcome.err) == (
        True,
        False,
        False,
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_far_too_little_memory_still_gives_a_result(cli, healthy, images):
    assert cli(*healthy, "-o", "t", "--export", "q.onnx", "--memory", "1K").code == 0
    assert calib.evaluate(healthy[1], "q.onnx", images).sqnr_db > 25
