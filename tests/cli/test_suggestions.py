"""Every command that a warning, a verdict or a page suggests is pasted, and must do what it promised."""

import html
import io
import json
import math
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
from calib import Table
from tests.graphs import residual_net
from tests.support import gaussian, save_model

DEMO = calib.demo()
RUN = ("run", "my model.onnx", "it's.pgm", "--preset", "unit", "--samples", 100, "--threads", 1)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO.model, "my model.onnx")
    shutil.copy(DEMO.images, "it's.pgm")


def suggested(result):
    """The commands that end lines of the output."""
    return re.findall(r": (calib .*)$", result.out + result.err, re.MULTILINE)


def on_page(path):
    """The commands that a page shows, and those that its dialog can."""
    page = Path(path).read_text(encoding="utf-8")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    shown = map(html.unescape, re.findall(r'<code class="command">(.+?)</code>', page))
    return {*shown, *(command for _, command in data.get("remedies", {}).values() if command)}


@pytest.fixture
def paste(cli):
    """Runs a command, which must replace no file, and gives its outcome and the table that it wrote."""

    def run(command, code=0):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        words = shlex.split(command)
        result = cli(*words[1:])
        assert result.code == code, result.err
        assert all(path.read_bytes() == content for path, content in before.items())
        assert command not in suggested(result)
        output = words[words.index("-o") + 1] if "-o" in words else ".png"
        return result, None if output.endswith(".png") else Table.read(output)

    return run


def test_run_table_lint_and_the_page_give_one_remedy_for_clipping(cli, paste):
    options = ("--trt-version", "8.6.1", "--exclude", "logits")
    ran = cli(*RUN, *options, "-o", "t", "--stats", "s.npz", "--report", "r.html")
    (from_run,) = suggested(ran)
    (from_table,) = suggested(cli("table", "s.npz", *options, "-o", "t"))
    (from_lint,) = suggested(cli("lint", "t", "--stats", "s.npz"))
    (from_dialog,) = on_page("r.html") - {from_run}
    for command in (from_run, from_table, from_lint):
        result, table = paste(command)
        assert "warning" not in result.err
        assert table["stem/relu"] > 3 * Table.read("t")["stem/relu"]
        assert (table.header, "logits" in table) == (Table.read("t").header, False)
        Path("t.auto.cache").unlink()
    assert from_dialog.startswith("calib tune ")
    paste(from_dialog)


def test_a_sound_table_draws_no_warning_and_a_next_step(cli, paste):
    result = cli(*RUN, "--method", "mse")
    assert "warning" not in result.err
    (command,) = suggested(result)
    assert suggested(paste(command)[0]) == []


def test_without_the_data_the_statistics_serve(cli, paste):
    cli(*RUN, "-o", "t", "--stats", "s.npz")
    Path("it's.pgm").unlink()
    Path("t.mse.cache").write_text("not to be replaced")
    (command,) = suggested(cli("lint", "t", "--stats", "s.npz"))
    assert command == "calib table s.npz --method mse -o t.mse-2.cache"
    assert calib.lint(paste(command)[1], stats="s.npz") == ()


def test_after_a_pipe_the_table_is_edited(cli, paste, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(DEMO.images.read_bytes())))
    )
    (command,) = suggested(cli("run", "my model.onnx", "-", "--preset", "unit", "--threads", 1))
    assert paste(command)[1]["stem/relu"] * 127 == pytest.approx(5.56, abs=0.01)


def test_few_samples_lead_to_all_of_them(cli, paste):
    result = cli(
        "run", "my model.onnx", "it's.pgm", "--preset", "unit", "--samples", 9, "--percentile", 99.999
    )
    (command,) = re.findall(r"Only 9 samples.*: (calib .*)", result.err)
    assert re.search(r"on 500 samples.*percentile 99.999", paste(command)[0].out, re.DOTALL)


@pytest.mark.parametrize("limit", [(), ("--samples", 500), ("--batch-size", 5, "--max-batches", 2)])
def test_few_samples_that_are_all_of_the_data_lead_to_eval(cli, paste, limit):
    np.save("few.npy", gaussian(9, 3, 8, 8))
    _, command = suggested(cli("run", residual_net("m.onnx"), "few.npy", "--method", "minmax", *limit))
    assert command.removesuffix(" --batch-size 5") == "calib eval m.onnx m.cache few.npy"
    assert "Evaluated on 9 samples" in paste(command)[0].out


def test_outliers_lead_to_auto_and_then_to_a_model_that_keeps_the_small_channels(cli, paste):
    sizes = np.float32([500, 1, 1, 1, 1, 1, 1, 1])
    np.save("x.npy", np.tanh(gaussian(100, 8)) * sizes)
    save_model("m.onnx", "m (float[N,8] x) => (y) { y = MatMul (x, w) }", w=gaussian(8, 16) / sizes[:, None])
    (auto,) = suggested(cli("run", "m.onnx", "x.npy", "--method", "mse", "--threads", 1))
    measured, _ = paste(auto)
    assert "Severe: This table ruins the model" in measured.err
    (tune,) = suggested(measured)
    paste(tune)
    table, tuned = calib.evaluate("m.onnx", ["m.cache", "m.auto.tuned.onnx"], "x.npy").to_frame().sqnr_db
    assert tuned > table + 20


def test_the_demo_suggests_commands_with_its_own_preset(cli, paste):
    few, *_ = re.findall(r"Only 9 samples.*: (calib .*)", cli("run", "--samples", 9, "-o", "t").err)
    assert "on 500 samples" in paste(few)[0].out


def test_an_input_that_is_off_by_255_leads_to_a_plot_or_to_a_new_table(cli, paste):
    cli(*RUN, "--trt-version", "8.6.1", "-o", "unit", "--stats", "s.npz")
    Table({name: 255 * scale for name, scale in Table.read("unit").items()}).write("raw")
    paste(*suggested(cli("diff", "raw", "unit")))
    assert Path("unit.compare.png").read_bytes().startswith(b"\x89PNG")
    (command,) = suggested(cli("diff", "raw", "unit", "--stats", "s.npz"))
    result, table = paste(command)
    assert (table.header, table["image"]) == (Table.read("unit").header, pytest.approx(1 / 127, rel=0.02))
    # Entropy would clip this tensor at 0.7, which costs seven points.
    assert table["stem/relu"] * 127 > 3
    assert "warning" not in result.err
    Path("it's.pgm").unlink()
    (command,) = suggested(cli("diff", "raw", "unit", "--stats", "s.npz"))
    assert paste(command)[1]["stem/relu"] * 127 > 3


@pytest.fixture
def exported(cli):
    """A table `t` with its statistics `s.npz` and its export `q.onnx`, of a small model."""
    np.save("x.npy", gaussian(100, 3, 8, 8))
    cli("run", residual_net("m.onnx"), "x.npy", "--method", "mse", "-o", "t", "--stats", "s.npz")
    cli("export", "m.onnx", "t", "-o", "q.onnx")


@pytest.mark.parametrize("source", [("--model", "m.onnx"), ("--stats", "s.npz")])
def test_a_table_for_tensorrt_11_leads_to_its_export(cli, paste, exported, source):
    paste(*suggested(cli("lint", "t", "--trt-version", "11.0", *source)))
    assert cli("lint", "t.int8.onnx", "--trt-version", "11.0").code == 0


def test_a_qdq_model_for_dla_leads_to_a_float_model_and_a_table(cli, paste, exported):
    target = "--dla", "--trt-version", "10.3"
    paste(*suggested(cli("lint", "q.onnx", *target, "--stats", "s.npz")))
    assert cli("lint", "q.float.cache", "--model", "q.float.onnx", *target).code == 0


def test_a_qdq_model_that_tensorrt_rejects_leads_to_one_that_it_accepts(cli, paste, exported):
    model = onnx.load("q.onnx")
    name = next(node.input[2] for node in model.graph.node if node.op_type == "QuantizeLinear")
    zero = next(each for each in model.graph.initializer if each.name == name)
    zero.raw_data = bytes([3] * len(zero.raw_data))
    onnx.save(model, "q.onnx")
    rejected = cli("lint", "q.onnx", "--stats", "s.npz")
    paste(*suggested(rejected))
    assert (rejected.code, cli("lint", "q.tuned.onnx").code) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "flag"), [(("t", "--trt-version", "11.0"), "--model"), (("q.onnx", "--dla"), "--stats")]
)
def test_a_command_whose_files_are_unknown_is_not_printed_with_placeholders(cli, exported, arguments, flag):
    result = cli("lint", *arguments)
    assert (suggested(result), f"If you give lint {flag}" in result.out) == ([], True)


def test_auto_gives_no_figures_for_a_table_whose_ranges_qdq_scales_replaced(cli, paste, exported):
    run = "run", "q.onnx", "x.npy", "--float-model", "f.onnx", "--method", "auto", "-o", "f", "--threads", 1
    result = cli(*run, "--report", "r.html")
    assert "output SQNR" not in result.out + Path("r.html").read_text(encoding="utf-8")
    assert paste(*suggested(result))[0].out.startswith("Evaluated on 100 samples")
    assert json.loads(cli(*run, "--format", "json").out)["measured"]["results"] == {}


def test_tensors_that_int8_cannot_hold_are_left_in_float(cli, paste):
    text = """g (float[N, 4] x, float[N, 4] mask)
    => (float[N, 4] masked, float[N, 4] dead, float[N, 4] nan, float[N, 8] all) {
        masked = Add(x, mask)
        dead = Sub(x, x)
        nan = Sqrt(x)
        small = Sigmoid(x)
        large = Mul(x, side)
        all = Concat<axis = 1>(large, small)
    }"""
    save_model("m.onnx", text, side=np.float32(640))
    np.savez("d.npz", x=gaussian(100, 4), mask=np.float32([[0, 0, 0, -1e9]] * 100))
    commands = suggested(cli("run", "m.onnx", "d.npz", "--method", "minmax", "-o", "t", "--stats", "s.npz"))
    assert sorted(commands) == sorted(suggested(cli("lint", "t", "--stats", "s.npz"))[-4:])
    dropped = []
    for command in commands:
        dropped.append(sorted(Table.read("t").keys() - paste(command)[1].keys()))
        Path("t.fixed.cache").unlink()
    assert sorted(dropped) == [["all", "large", "small"], ["dead"], ["mask", "masked"], ["nan"]]


def test_a_head_that_erases_its_scores_is_left_in_float_whole(cli, paste):
    text = """g (float[N, 4] x) => (float[N, 8] y) {
        raw = MatMul(x, w)
        scores = Sigmoid(raw)
        sizes = Exp(raw)
        boxes = Mul(sizes, side)
        y = Concat<axis = 1>(boxes, scores)
    }"""
    save_model("m.onnx", text, w=gaussian(4, 4) / 4, side=np.float32(640))
    np.save("d.npy", gaussian(100, 4))
    ran = cli("run", "m.onnx", "d.npy", "--method", "mse", "--quantize-head", "-o", "t", "--stats", "s.npz")
    assert list(paste(*suggested(ran))[1]) == ["x", "raw"]
    Path("d.npy").unlink()
    linted = cli("lint", "t", "--stats", "s.npz")
    assert linted.code == 1
    assert list(paste(*suggested(linted))[1]) == ["x", "raw"]


@pytest.mark.parametrize("last", [-3.4e38, 0], ids=["padded", "unpadded"])
def test_a_transformer_gets_one_warning_which_leads_to_tune(cli, paste, last):
    text = """g (float[N, 6, 16] x, float[N, 1, 6] mask) => (float[N, 6, 16] y) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        kt = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, kt)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, v)
    }"""
    save_model("m.onnx", text, **{f"w{name}": gaussian(16, 16, seed=ord(name)) / 4 for name in "qkv"})
    np.savez("d.npz", x=gaussian(100, 6, 16), mask=np.float32([[[0] * 5 + [last]]] * 100))
    result = cli("run", "m.onnx", "d.npz", "--threads", 1)
    assert result.err.count("warning:") == 1
    (command,) = suggested(result)
    assert command == "calib tune m.onnx d.npz --threads 1 --export m.tuned.onnx"
    paste(command)
    calib.collect("m.onnx", "d.npz").write("s.npz")
    assert "transformer" not in {each.rule for each in calib.lint("m.tuned.onnx", stats="s.npz")}
    assert "calib tune" not in cli("run", "m.onnx", "d.npz", "--samples", 3).err  # It would refuse so few.


def test_a_qdq_model_and_its_float_model_lead_to_whole_tables(cli, paste):
    cli(*RUN, "-o", "t", "--stats", "s.npz")
    cli("export", "my model.onnx", "t", "-o", "q.onnx")
    cli("run", "q.onnx", *RUN[2:], "--float-model", "f.onnx", "-o", "f", "--stats", "f.npz")
    for linted, stats, model in (("q.onnx", "s.npz", "my model.onnx"), ("f", "f.npz", "f.onnx")):
        (command,) = suggested(cli("lint", linted, "--stats", stats))
        assert shlex.split(command)[2] == model
        assert len(paste(command)[1]) == len(Table.read("t"))


@pytest.mark.parametrize("format", ["tensorrt", "csv"])
@pytest.mark.parametrize("scale", [0, -1, math.inf, math.nan, 1e-44, 1e9])
def test_a_bad_scale_leads_from_diff_to_lint_to_a_clean_table(cli, paste, scale, format):
    names = ["-a b'$(x)", "[*]=1"]
    Table({"kept": 1, **dict.fromkeys(names, 1)}).write("a")
    Table({"kept": 1, **dict.fromkeys(names, scale)}).write("b b", format)
    if not 0 < scale < math.inf:
        (lint,) = suggested(cli("diff", "a", "b b", "--html", "d.html"))
        assert on_page("d.html") == {lint} == {"calib lint 'b b'"}
        paste(lint, code=1)
    (command,) = suggested(cli("lint", "b b"))
    fixed = paste(command)[1]
    assert (calib.lint(fixed), fixed["kept"]) == ((), 1)


def test_a_slight_difference_leads_to_a_tolerance(cli, paste):
    Table({"x": 1, "y": 2}).write("a")
    Table({"x": 1.001, "y": 2}).write("b")
    (command,) = suggested(cli("diff", "a", "b"))
    assert "agree within 1%" in paste(command)[0].out


def test_the_better_table_can_be_confirmed_by_eval(cli, paste):
    cli(*RUN, "-o", "a", "--stats", "s.npz")
    cli("table", "s.npz", "--method", "mse", "-o", "b")
    result = cli("diff", "a", "b", "--stats", "s.npz")
    assert result.out.startswith("B is better")
    (command,) = suggested(result)
    a, b = json.loads(paste(f"{command} --format json")[0].out)["results"]
    assert b["sqnr_db"] > a["sqnr_db"] + 10


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("\ufeffTRT-100300-EntropyCalibration2\nx: 3c010204\n", ()),
        ("TRT-8601-EntropyCalibration2\nx: 3c010204\n", ("--trt-version", "10.3")),
        ("1\nx: 3c010204\n", ("--trt-version", "8.6.1")),
        ("TRT-100300-MinMaxCalibration\nx: 3c010204\n", ("--dla",)),
        ('{"x": [-1, 1]}', ("--trt-version", "8.6.1")),
    ],
)
def test_a_file_that_tensorrt_would_not_take_leads_to_one_that_it_would(cli, paste, content, flags):
    Path("my table").write_text(content, encoding="utf-8")
    (command,) = suggested(cli("lint", "my table", *flags))
    assert paste(command)[1]["x"] == pytest.approx(1 / 127)
    assert cli("lint", "my table.fixed.cache", *flags).out == "No findings.\n"
