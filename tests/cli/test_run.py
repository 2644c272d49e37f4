import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import calib
from tests.support import gaussian, save_model

DEMO = calib.demo()
RUN = ("run", DEMO.model, DEMO.images, "--preset", "unit", "--samples", 20, "--method", "entropy")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_replaces_the_table_and_leaves_nothing_else(cli, here):
    (here / "t").write_text("TRT-8601-EntropyCalibration2\nimage: 1\n")
    flags = ("--trt-version", "8.6.1", "--algorithm", "minmax", "--exclude", "Clip", "--exclude", "head/*")
    result = cli(*RUN, "-o", "t", *flags, "--format", "json")
    found, table = json.loads(result.out), calib.Table.read("t")
    assert (found["samples"], found["tensors"], found["input_ranges"]) == (20, len(table), {"image": [0, 1]})
    assert 15 < len(table) <= 20
    assert not [name for name in table if name.startswith("head/")]
    assert (here / "t").read_text().startswith("TRT-8601-MinMaxCalibration\nimage: 3c010204\n")
    assert [path.name for path in here.iterdir()] == ["t"]
    assert "Only 20 samples" in result.err


def test_another_method_comes_from_the_statistics_with_no_inference(cli, here, monkeypatch):
    choice = ("--method", "percentile", "--percentile", 99, "--exclude", "logits")
    assert cli(*RUN, "-o", "first", "--stats", "s.npz").code == cli(*RUN, "-o", "direct", *choice).code == 0
    monkeypatch.delattr(onnxruntime, "InferenceSession")
    assert (
        cli("table", "s.npz", "-o", "again", *RUN[-2:]).code
        == cli("table", "s.npz", "-o", "second", *choice).code
        == 0
    )
    first, again, direct, second = (
        (here / name).read_bytes() for name in ("first", "again", "direct", "second")
    )
    assert first == again != second == direct


def test_a_preprocessing_function_from_a_file(cli, here):
    (here / "mine.py").write_text("def negate(pixels):\n    return pixels[None, :, :, 0] / -255\n")
    result = cli(*RUN[:3], "--samples", 5, *RUN[-2:], "--preprocess", "mine.py:negate")
    assert "-1 to 0 ('image')" in result.out
    assert (here / "fashion.cache").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*RUN[:3],), "--preset ssd"),
        ((*RUN[:3], "--size", "28x28"), "--preset ssd"),
        (RUN[:2], "no data"),
        ((*RUN, "--exclude", "logit"), "'logit' matches nothing.*Did you mean 'logits'"),
        ((*RUN, "--max-batches", 2), "need --batch-size"),
        ((*RUN, "--batch-size", 10, "--first-batch", 2), "has no samples"),
        ((*RUN, "--method", "mse", "--percentile", 99), "has no effect on mse"),
        ((*RUN, "--mean", "1,x"), "--mean is '1,x'"),
        ((*RUN, "--std", 0), "not zero"),
        ((*RUN, "--shard", "2/2", "--stats", "s"), "no shard 2/2"),
        ((*RUN, "--shard", "0/2"), "needs --stats"),
        ((*RUN, "--memory", "4"), "a number and a unit"),
        ((*RUN, "--device", "tpu"), "no device 'tpu'"),
        ((*RUN, "--stats", "absent/s.npz"), "absent/s.npz: its folder does not exist"),
        ((*RUN, "--stats", "."), "is a folder"),
        ((*RUN, "--stats", "old"), "also another output"),
        ((*RUN, "--nvinfer", "n", "--report", "n"), "also another output"),
        (("run", "m.onnx", "nan.npy", "--stats", "m.onnx"), "overwritten"),
        (("run", "m.onnx", "nan.npy"), r"nan.npy\[2\] holds NaN"),
        (("run", DEMO.model, "nan.npy"), r"nan.npy\[.\] has the shape 2"),
        (("run", "list.txt", "nan.npy"), "list.txt is not an ONNX model"),
        (("run", "m.onnx", "absent"), "absent: no such file or folder"),
        (("run", DEMO.model, "list.txt", "--preset", "unit"), "list.txt, line 1: there is no file"),
        (("run", DEMO.model, "cut.pgm", "--preset", "unit"), "cut.pgm is cut off"),
        (("table", "nan.npy", "--method", "mse"), "nan.npy is not a statistics file"),
    ],
)
def test_trouble_is_one_message_and_harms_nothing(cli, here, arguments, message):
    save_model("m.onnx", "g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }")
    np.save("nan.npy", np.concatenate([gaussian(2, 2), [[np.nan, 1]]]))
    (here / "list.txt").write_text("absent\n")
    (here / "cut.pgm").write_bytes(DEMO.images.read_bytes()[:2000])
    calib.Table({"precious": 1}).write("old")
    before = {path: path.read_bytes() for path in here.iterdir()}
    result = cli(*arguments, "-o", "old")
    (error,) = (line for line in result.err.splitlines() if not line.startswith("note: "))
    assert (result.code, result.out) == (2, "")
    assert re.match(f"error: .*{message}", error)
    assert {path: path.read_bytes() for path in here.iterdir()} == before


@pytest.mark.parametrize("command", ["run", "tune"])
@pytest.mark.parametrize("victim", ["mine.py", "set/list.txt", "set/all.pgm"])
def test_no_input_is_written_over_however_it_was_named(cli, here, command, victim):
    (here / "mine.py").write_text("def unit(pixels):\n    return pixels[None, :, :, 0] / 255\n")
    (here / "set").mkdir()
    (here / "set/list.txt").write_text("all\n")
    shutil.copy(DEMO.images, here / "set/all.pgm")
    before = (here / victim).read_bytes()
    result = cli(
        command, DEMO.model, "list.txt", "--datadir", "set", "--preprocess", "mine.py:unit", "-o", victim
    )
    assert (result.code, (here / victim).read_bytes()) == (2, before)
    assert "overwritten" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [RUN, ("table", "s.npz", *RUN[-2:]), ("convert", "t")], ids=lambda each: each[0]
)
def test_a_table_on_standard_output_is_alone_there(cli, here, command):
    cli(*RUN, "-o", "t", "--stats", "s.npz")
    arguments = [sys.executable, "-m", "calib", *map(str, command), "--output=/dev/stdout"]
    piped = subprocess.run(arguments, capture_output=True, check=True)
    assert piped.stdout == (here / "t").read_bytes()
    assert b"24 tensors" in piped.stderr


def test_the_checkpoint_of_a_link_lies_beside_its_target(cli, here):
    (here / "elsewhere").mkdir()
    (here / "link").symlink_to("elsewhere/t")
    (here / "mine.py").write_text(
        "seen = []\n"
        "def unit(pixels):\n"
        "    seen.append(1)\n"
        "    if len(seen) > 10:\n"
        "        raise KeyboardInterrupt\n"
        "    return pixels[None, :, :, 0] / 255\n"
    )
    flags = "--preprocess", "mine.py:unit", "--checkpoint-seconds", 1e-9, "--threads", 1
    assert cli(*RUN[:3], *flags, "-o", "link").code == 130
    assert (here / "elsewhere/t.checkpoint").exists()


def test_the_table_may_not_be_the_runs_own_checkpoint(cli):
    result = cli(*RUN, "-o", "y.checkpoint", "--stats", "y")
    assert (result.code, "is also another output" in result.err) == (2, True)


def test_a_shard_writes_its_statistics_alone_whatever_its_table_would_be(cli, here):
    flags = "--shard", "0/2", "--stats", "s.npz", "--method", "auto", "--min-sqnr", 99
    assert cli(*RUN, *flags).code == 0
    assert [path.name for path in here.iterdir()] == ["s.npz"]


def test_skip_bad_goes_on_and_lists_what_it_skipped(cli, here):
    (here / "cut.pgm").write_bytes(DEMO.images.read_bytes()[:2000])
    (here / "\x1b[31mtext.jpg").write_text("hello")
    result = cli("run", DEMO.model, ".", "--preset", "unit", "--skip-bad", "--format", "json")
    summary = json.loads(result.out)
    assert (result.code, summary["samples"], len(summary["skipped"])) == (0, 2, 2)
    assert "cut.pgm is cut off" in result.err
    assert r"\x1b[31mtext.jpg" in result.err


def test_every_real_netpbm_file_calibrates(cli, data):
    assert (
        json.loads(cli("run", DEMO.model, data / "ppm", "--preset", "unit", "--format", "json").out)[
            "samples"
        ]
        == 14
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_video_through_a_pipe():
    frames = "ffmpeg -v error -f lavfi -i testsrc=size=64x48 -frames:v 9 -f image2pipe -c:v ppm -"
    with subprocess.Popen(frames.split(), stdout=subprocess.PIPE) as video:
        command = [
            sys.executable,
            "-m",
            "calib",
            "run",
            DEMO.model,
            "-",
            "--preset",
            "unit",
            "--format",
            "json",
        ]
        assert json.loads(subprocess.check_output(command, stdin=video.stdout))["samples"] == 9
