"""`calib export`, `eval` and `tune`, on the demo."""

import json
import re

import numpy as np
import pytest

import calib
from tests.graphs import joined_detector
from tests.support import gaussian

DEMO = calib.demo()
HELDOUT = (DEMO.heldout, "--preset", "unit", "--samples", 200, "--device", "cpu")
LABELS = ("--labels", DEMO.heldout_labels)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    table = calib.collect(DEMO.model, calib.BatchStream(DEMO.images, preprocess="unit")).table("mse")
    table.write(folder / "good.cache")
    calib.Table({name: scale * 60 for name, scale in table.items()}).write(folder / "bad.cache")
    return folder / "good.cache", folder / "bad.cache"


def test_export_lists_the_float_layers_and_converts_back(cli, tables, tmp_path):
    output = tmp_path / "q.onnx"
    text = cli("export", DEMO.model, tables[0], "-o", output, "--exclude", "Gemm")
    assert text.out == f"Wrote {output}: 9 layers in INT8, 1 in float.\n  classifier/Gemm: it is excluded\n"
    found = json.loads(cli("export", DEMO.model, tables[0], "-o", output, "--format", "json").out)
    assert (len(found["int8_layers"]), found["float_layers"]) == (10, [])
    assert cli("convert", output, "-o", tmp_path / "back.cache", "--to", "tensorrt").code == 0
    back = calib.Table.read(tmp_path / "back.cache")
    assert len(back) > 5
    assert back.items() <= calib.Table.read(tables[0]).items()


def test_export_never_replaces_its_table(cli, tables):
    before = tables[0].read_bytes()
    assert cli("export", DEMO.model, tables[0], "-o", tables[0]).code == 2
    assert tables[0].read_bytes() == before


def test_eval_as_json(cli, tables):
    outcome = cli(
        "eval",
        DEMO.model,
        tables[0],
        *HELDOUT,
        *LABELS,
        "--compare",
        tables[1],
        "--sensitivity",
        "--format",
        "json",
    )
    found = json.loads(outcome.out)
    good, bad = found["results"]
    assert (outcome.code, found["samples"], found["as"], len(found["sensitivity"])) == (0, 200, "cache", 10)
    assert found.items() >= good.items()
    assert good["agreement"] > 0.97 > 0.7 > bad["agreement"]
    assert good["top1_fp32"] == bad["top1_fp32"] > 0.8
    assert good["top1_int8_interval"][0] < good["top1_int8"] < good["top1_int8_interval"][1]


def test_eval_as_text_with_a_metric(cli, tables, tmp_path):
    (tmp_path / "own.py").write_text("def seven(outputs, sample):\n    return 7\n")
    out = cli(
        "eval",
        DEMO.model,
        tables[0],
        *HELDOUT,
        *LABELS,
        "--sensitivity",
        "--metric",
        f"{tmp_path}/own.py:seven",
    ).out
    assert ["Metric", "7", "7"] in [line.split() for line in out.splitlines()]
    for words in ("simulated", "Top-1 agreement", "Top-5", "most sensitive of 10 layers"):
        assert words in out


def test_eval_of_a_detector_as_text(cli, tmp_path):
    path, x = joined_detector(tmp_path / "m.onnx"), gaussian(4, 3, 8, 8)
    np.save(tmp_path / "x.npy", x)
    calib.collect(path, x).table("minmax", quantize_head=True).write(tmp_path / "t.cache")
    outcome = cli(
        "eval", path, tmp_path / "t.cache", tmp_path / "x.npy", "--task", "yolo", "--min-agreement", 0.5
    )
    assert outcome.code == 1
    assert re.search(r"detections kept +0\.0%", outcome.out, re.IGNORECASE), outcome.out
    assert "round to zero" in outcome.err


@pytest.mark.parametrize("gate", [("--min-agreement", 0.95), ("--max-drop", 0.02, *LABELS)])
def test_gates(cli, tables, gate):
    assert cli("eval", DEMO.model, tables[0], *HELDOUT, *gate).code == 0
    missed = cli("eval", DEMO.model, tables[0], *HELDOUT, "--compare", tables[1], *gate)
    assert missed.code == 1
    assert missed.err.startswith(f"missed: {tables[1]}: the ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--max-drop", 0.01), "--labels or --metric"),
        (("--min-agreement", 99), "Give a fraction"),
        (("--max-drop", 2, *LABELS), "Give a fraction"),
        (("--min-agreement", 0.9, "--task", "none"), "nothing to measure"),
        (("--compare", "absent.cache"), "absent.cache: no such file"),
    ],
)
def test_a_gate_that_cannot_work_is_trouble(cli, tables, flags, message):
    outcome = cli("eval", DEMO.model, tables[0], *HELDOUT, *flags)
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.slow
def test_tune_writes_both_and_says_what_each_is_for(cli, tmp_path):
    table, model = tmp_path / "t.cache", tmp_path / "q.onnx"
    flags = "-o", table, "--export", model, "--max-float", 2, "--trt-version", "8.6.1"
    outcome = cli("tune", DEMO.model, *HELDOUT, *flags)
    assert outcome.code == 0
    for words in ("on 50 samples", "8 of 10 layers", "of the multiply-adds", "DLA", "0 to 1 ('image')"):
        assert words in outcome.out
    assert calib.Table.read(table).header == "TRT-8601-EntropyCalibration2"
    assert calib.Table.read(model).keys() & calib.Table.read(table).keys()


def test_tune_exits_with_1_when_it_cannot_meet_the_drop(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "def same(outputs, sample):\n    return (outputs['logits'] == sample.fp32['logits']).all()\n"
    )
    limits = ("--max-drop", 0.5, "--max-float", 0, "--metric", f"{tmp_path}/own.py:same")
    outcome = cli("tune", DEMO.model, *HELDOUT, "-o", tmp_path / "t.cache", *limits, "--format", "json")
    assert (outcome.code, json.loads(outcome.out)["met"]) == (1, False)
    assert (tmp_path / "t.cache").exists()
    assert "-o TABLE" in cli("tune", DEMO.model, *HELDOUT).err
