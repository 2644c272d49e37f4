"""`calib eval` on detectors and engines."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import calib
from tests.graphs import minmax, weights
from tests.judge.painted import BLIND, FINE, detector, paint
from tests.runtime.test_engine import onnx_runtime_as_engine
from tests.support import gaussian, save_model

IMAGES = ("my data/images", "--preset", "unit")
LABELS = ("--labels", "my data/labels")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paint(tmp_path / "my data")
    detector("it's.onnx")
    FINE.write("fine")
    BLIND.write("blind")


def verdict(result):
    return json.loads(result.out)["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("end_to_end", [False, True])
@pytest.mark.parametrize("task", ["auto", "detect", "yolo"])
def test_a_ruined_detector_misses_the_gate(cli, end_to_end, task):
    arguments = (*IMAGES, *LABELS, "--task", task, "--max-drop", 0.01)
    assert cli("eval", detector("m.onnx", end_to_end), "fine", *arguments).code == 0
    result = cli("eval", "m.onnx", "blind", *arguments)
    assert (result.code, "missed: blind: the drop is 1," in result.err) == (1, True)
    assert re.search(r"mAP 50-95 +100\.0% +0\.0%\n.*\nmAP drop +100\.0% \[100\.0, 100\.0\]", result.out)
    assert re.search(r" 4 +100\.0% +0\.0% +class 2\n", result.out)
    assert re.search(r" 100\.0% +0\.0% +small objects\n", result.out)


@pytest.mark.parametrize("flags", [("--min-sqnr", 0), ("--min-agreement", 0.1), ("--max-drop", 0.5)])
def test_a_float_model_that_finds_nothing_is_never_a_pass(cli, flags):
    result = cli("eval", "it's.onnx", "fine", "my data/images", "--divide", 1e6, *flags)
    assert (result.code, "The float model finds nothing" in result.err) == (2, True)


def test_an_unknown_layout_is_said_to_be_unread_until_decode_reads_it(cli):
    text = "m (float[1,3,64,64] x) => (y) { y = Conv <strides = [16, 16]> (x, w) }"
    save_model("m.onnx", text, w=np.ones((1, 3, 16, 16), "f") / 256)
    calib.Table({"x": 1 / 127, "y": 1 / 127}).write("t")
    Path("own.py").write_text("""import numpy as np
def heat(outputs, size):
    rows, columns = np.indices((4, 4)).reshape(2, -1) * size[0] / 4
    return np.column_stack([columns, rows, columns + 16, rows + 16]), outputs["y"].reshape(-1, 1)
""")
    for flags, is_told in {(): True, ("--task", "none"): False, ("--decode", "own.py:heat"): False}.items():
        result = cli("eval", "m.onnx", "t", *IMAGES, *flags, "--format", "json")
        assert (result.code, "judged as numbers" in result.err) == (0, is_told)
    assert json.loads(result.out).items() >= {"task": "detect", "detections_fp32": 12, "agreement": 1}.items()


@pytest.mark.parametrize(
    ("gate", "code"), [(("--min-cosine", 0.999), 0), (("--min-cosine", 1), 1), (("--min-sqnr", 60), 1)]
)
def test_an_embedding_is_judged_and_gated_as_one(cli, gate, code):
    save_model("m.onnx", "m (float[N,8] x) => (y) { y = MatMul (x, w) }", w=weights(8, 384))
    np.save("x.npy", x := gaussian(20, 8))
    minmax("m.onnx", x).write("t")
    result = cli("eval", "m.onnx", "t", "x.npy", *gate)
    assert (result.code, "but misses a gate" in result.out) == (code, bool(code))
    assert re.search(r"Mean cosine +0\.9999\d\n.*\nNeighbours kept +\d", result.out)
    assert "Top-1" not in result.out


def test_the_text_ends_in_the_verdict_on_the_best_model(cli):
    *_, other, last = cli(
        "eval", "it's.onnx", "blind", *IMAGES, *LABELS, "--compare", "fine"
    ).out.splitlines()
    assert other.startswith("blind loses too much to ship.")
    assert last.startswith("fine is close to the float model. mAP stays at 100.0%.")


@pytest.mark.parametrize("victim", ["fine", "it's.onnx", "my data/images/3.png"])
def test_the_report_replaces_no_input(cli, victim):
    before = Path(victim).read_bytes()
    result = cli("eval", "it's.onnx", "fine", *IMAGES, "--report", victim)
    assert (result.code, Path(victim).read_bytes()) == (2, before)


@pytest.mark.parametrize("command", [("eval", "it's.onnx", "fine"), ("tune", "it's.onnx", "-o", "tuned")])
def test_a_written_report_is_named_in_the_json(cli, command):
    result = cli(*command, *IMAGES, "--report", "r.html", "--format", "json")
    assert (json.loads(result.out)["files"]["report"], Path("r.html").exists()) == ("r.html", True)
    assert verdict(result)["headline"]


@pytest.mark.slow
def test_an_engine_stands_beside_its_simulation(cli, monkeypatch):
    """ONNX Runtime plays the engine, so this shows only what `eval` does with a runner."""
    calib.export("it's.onnx", BLIND, "blind.onnx")
    monkeypatch.setattr(
        "calib.quantize.evaluate.open_engine",
        lambda _, *more: onnx_runtime_as_engine("blind.onnx", *more),
    )
    alone = cli("eval", "it's.onnx", "m.engine", *IMAGES, "--min-agreement", 0.9, "--report", "r.html")
    assert (alone.code, "imulated" in alone.out, "Layers" in alone.out) == (1, False, False)
    assert re.search(r"Latency +\d+\.\d\d ms", alone.out)
    both = cli("eval", "it's.onnx", "fine", *IMAGES, "--compare", "m.engine", "--format", "json")
    table, engine = json.loads(both.out[both.out.index("{") :])["results"]  # After the stand-in's own log.
    assert (table["agreement"], engine["agreement"], engine["as"], engine["layers_int8"]) == (
        1,
        0,
        "engine",
        None,
    )
    assert "times as fast" in cli("eval", "it's.onnx", "m.engine", *IMAGES, "--compare", "n.engine").out
    assert "layers cannot be run alone" in cli("eval", "it's.onnx", "m.engine", *IMAGES, "--sensitivity").err


def test_sensitivity_heeds_the_task(cli):
    """Only a classifier's outputs lose their mean, which here holds nearly all of their energy."""
    text = "m (float[N,8] x) => (y) { y = Gemm (x, w, b) }"
    save_model("m.onnx", text, w=weights(8, 5), b=np.full(5, 100, "f"))
    np.save("x.npy", x := gaussian(16, 8))
    minmax("m.onnx", x).write("t")
    arguments = ("eval", "m.onnx", "t", "x.npy", "--sensitivity", "--format", "json", "--task")
    centred, plain = (json.loads(cli(*arguments, task).out)["sensitivity"][0] for task in ("auto", "none"))
    assert plain["activations_sqnr_db"] > centred["activations_sqnr_db"] + 30


def test_a_table_for_other_weights_is_judged_against_the_original(cli):
    text = "m (float[N,8] x) => (y) { y = MatMul (x, w) }"
    for path, gain in (("m.onnx", 1), ("other.onnx", 0.9)):
        save_model(path, text, w=gain * weights(8, 5))
    np.save("x.npy", x := gaussian(20, 8))
    minmax("m.onnx", x).write("t")
    minmax("m.onnx", x).write("own")
    arguments = ("eval", "m.onnx", "t", "x.npy", "--format", "json", "--float-model")
    pair, own = json.loads(cli(*arguments, "other.onnx", "--compare", "own").out)["results"]
    assert pair["sqnr_db"] == pytest.approx(20, abs=0.5)
    assert own["sqnr_db"] > 30
    save_model("other.onnx", text.replace("y", "z"), w=weights(8, 5))
    assert "inputs or outputs of other.onnx differ" in cli(*arguments, "other.onnx").err
