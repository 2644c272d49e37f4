import numpy as np
import pytest

import calib
from calib import Table
from tests.support import gaussian, save_model

SOUND = dict.fromkeys(["x", "conv", "relu", "flat", "y"], 0.05)


def found(table, **options):
    return [(each.rule, each.severity, each.tensor) for each in calib.lint(table, **options)]


@pytest.fixture
def model(tmp_path):
    return save_model(
        tmp_path / "m.onnx",
        """g (float[N, 1, 2, 2] x) => (float[N, 1, 2, 2] y) {
            conv = Conv(x, w)
            relu = Relu(conv)
            dims = Shape(x)
            flat = Flatten(relu)
            y = Reshape(flat, dims)
        }""",
        w=np.ones((1, 1, 1, 1), "f"),
    )


def test_each_odd_scale_gets_one_finding():
    values = "0 80000000 1 7f800000 ff800000 7fc00000 bc010a14 7e000000 20000000 3c010a14"
    lines = "".join(f"{name}: {value}\n" for name, value in zip("abcdefghij", values.split(), strict=True))
    assert found(Table.from_bytes(f"1\n{lines}".encode())) == [
        ("zero-scale", "error", "a"),
        ("zero-scale", "error", "b"),
        ("denormal-scale", "warning", "c"),
        ("infinite-scale", "error", "d"),
        ("infinite-scale", "error", "e"),
        ("nan-scale", "error", "f"),
        ("negative-scale", "error", "g"),
        ("implausible-scale", "warning", "h"),
        ("implausible-scale", "warning", "i"),
    ]


def test_real_caches_raise_no_false_alarm(data):
    rules = {path.name: found(path) for path in (data / "tables").iterdir() if path.suffix != ".tsv"}
    assert {name: [rule for rule, *_ in each] for name, each in rules.items() if each} == {
        "CalibrationTableSSD": ["denormal-scale"],
        "CalibrationTableSSD_crlf": ["denormal-scale"],
        "trt6001_gnmt_minmax-inf.cache": ["infinite-scale"] * 3,
    }


@pytest.mark.parametrize(
    "text",
    ["1\na: 3c010a14\nb: 3c010a14\na: 3c010a14\nb: 3d010a14\n", '{"a":[0,1],"b":[0,1],"a":[0,1],"b":[0,2]}'],
)
def test_duplicates_are_errors_where_they_disagree(text):
    assert found(Table.from_bytes(text.encode())) == [
        ("duplicate", "warning", "a"),
        ("duplicate", "error", "b"),
    ]


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        ("TRT-8601-EntropyCalibration2", {"trt_version": "8.6", "dla": True}, []),
        ("TRT-8601-EntropyCalibration2", {"trt_version": "8.5.2"}, [("header-version", "warning")]),
        ("TRT-8600-EntropyCalibration2", {"trt_version": "10.3"}, [("header-version", "error")]),
        ("TRT-100300-EntropyCalibration2", {"trt_version": "11.0"}, [("header-version", "error")]),
        ("TRT-8601-MinMaxCalibration", {"dla": True}, [("header-dla", "error")]),
        ("TRT-8601-Guesswork", {}, [("header-algorithm", "error")]),
        ("1", {"trt_version": "8.6", "dla": True}, [("header-version", "error"), ("header-dla", "error")]),
    ],
)
def test_the_header_must_fit_the_target(header, options, expected):
    assert [each[:2] for each in found(Table(SOUND, header), **options)] == expected


def test_files_that_tensorrt_would_not_take():
    table = Table(SOUND)
    assert found(Table.from_bytes(table.to_bytes().decode().encode("utf-16"))) == [
        ("encoding", "warning", None)
    ]
    assert found(Table.from_bytes(table.to_bytes("ort-cache")), trt_version="8.6") == [
        ("format", "error", None)
    ]
    assert found(Table.from_bytes(b"1\n")) == [("empty", "error", None)]


def test_with_a_model_the_earliest_odd_scale_comes_first(model):
    table = Table.from_bytes(b"1\ny: 7f800000\nflat: 3c010a14\nrelu: 0\nconv: 1\nx: 3c010a14\n")
    assert [tensor for *_, tensor in found(table, model=model)] == ["conv", "relu", "y"]


def test_a_missing_activation_is_listed_apart_from_what_needs_no_line(model):
    assert found(Table(SOUND), model=model) == []
    missing, rest = calib.lint(Table({name: 1 for name in SOUND if name != "relu"}), model=model)
    assert (missing.rule, missing.tensor) == ("missing-tensor", "relu")
    assert (rest.severity, rest.tensor) == ("info", None)
    assert "1 constant and 1 shape or integer tensor" in rest.message


@pytest.mark.parametrize(
    ("missing", "extra", "severity"),
    [("relu", [], "info"), ("relu", ["renamed"], "warning"), ("x", [], "warning"), ("conv", [], "warning")],
)
def test_a_missing_line_is_a_fault_only_where_nobody_would_choose_it(model, missing, extra, severity):
    table = Table({name: 1 for name in (*SOUND, *extra) if name != missing})
    assert found(table, model=model)[0] == ("missing-tensor", severity, missing)


def test_a_default_table_that_drops_lines_passes_a_strict_lint(cli, tmp_path):
    """A few large channels leave INT8 nothing for the others, which carry the answer."""
    text = """g (float[N, 16] x) => (float[N, 16] y) {
        a = MatMul(x, u)  b = MatMul(a, v)  c = MatMul(b, u)  d = MatMul(c, u)  e = MatMul(d, u)  f = MatMul(e, u)
        g = MatMul(f, wide)  y = MatMul(g, narrow)
    }"""
    gains = np.diag([3000] * 2 + [1] * 14).astype("f")
    turn = np.linalg.qr(gaussian(16, 16))[0].astype("f")
    model = save_model(tmp_path / "m.onnx", text, u=turn, v=turn.T, wide=gains, narrow=np.linalg.inv(gains))
    result = calib.calibrate(model, gaussian(96, 16), table := tmp_path / "m.cache")
    assert (result.verdict.grade, "g" in result.table) == ("good", False)
    outcome = cli("lint", table, "--model", model, "--strict")
    assert (outcome.code, "missing-tensor" in outcome.out) == (0, True)


def test_builder_made_lines_are_listed_apart_from_strangers(model):
    extra = ["relu copy", "(Unnamed Layer* 3) [Shuffle]_output", "conv_1"]
    assert found(Table(SOUND | dict.fromkeys([*extra, "stranger", "w"], 1)), model=model) == [
        ("stray-tensor", "warning", "stranger"),
        *(("builder-made", "info", name) for name in extra),
    ]


def test_the_first_entropy_calibrator_ran_after_fusion(model):
    scales = {name: 1 for name in SOUND if name != "conv"}
    (finding,) = calib.lint(Table(scales, "TRT-7000-EntropyCalibration"), model=model)
    assert "ran after fusion" in finding.message
    assert found(Table(scales), model=model)[0] == ("missing-tensor", "warning", "conv")


def test_another_models_table_is_an_error(model):
    assert found(Table({"x": 1, "p": 1, "q": 1, "r": 1}), model=model)[0] == ("other-model", "error", None)


def test_a_table_does_not_combine_with_a_qdq_model(tmp_path):
    text = "g (float[1] x) => (float[1] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    model = save_model(tmp_path / "q.onnx", text, s=np.float32(1), z=np.int8(0))
    findings = calib.lint(Table(SOUND), model=model)
    assert findings.to_frame()[["rule", "severity"]].to_numpy().tolist() == [["qdq-model", "error"]]
    assert findings[0].remedy.startswith("Drop the table")


def test_a_deeper_model_s_numbered_names_are_not_put_down_to_the_builder(tmp_path):
    text = "g (float[1] x) => (float[1] relu_1) { relu = Relu(x) relu_1 = Relu(relu) }"
    table = Table(dict.fromkeys(["x", "relu", "relu_1", "relu_2", "x_1"], 1))
    assert found(table, model=save_model(tmp_path / "m.onnx", text)) == [
        ("stray-tensor", "warning", "relu_2"),
        ("builder-made", "info", "x_1"),
    ]
