import json
import subprocess
import sys

import numpy as np

import calib
from calib.stats.methods.method import METHODS
from tests.graphs import weights
from tests.judge.painted import detector, paint
from tests.support import gaussian, save_model

DEMO = calib.demo()


def test_auto_on_a_pipe_is_as_good_as_the_best_plain_method(tmp_path):
    command = [sys.executable, "-m", "calib", "run", DEMO.model, "-", "--preset", "unit", "--method", "auto"]
    command += ["-o", tmp_path / "auto", "--stats", tmp_path / "s.npz", "--format", "json"]
    done = subprocess.run(command, input=DEMO.images.read_bytes(), capture_output=True, check=True)
    results = json.loads(done.stdout)["measured"]["results"]
    assert results["auto"]["sqnr_db"] > results["entropy"]["sqnr_db"] + 15
    statistics = calib.Statistics.read(tmp_path / "s.npz")
    heldout = calib.BatchStream(DEMO.heldout, preprocess="unit", samples=300)
    auto, *plain = (
        calib.evaluate(DEMO.model, [tmp_path / "auto", *map(statistics.table, METHODS)], heldout)
        .to_frame()
        .sqnr_db
    )
    assert auto > max(plain) - 0.3


def test_auto_clips_large_values_that_nothing_reads(cli, tmp_path):
    w = weights(8, 8)
    w[0] = 0
    path = save_model(
        tmp_path / "m.onnx", "m (float[N,50,8] x) => (float[N,50,8] y) { y = MatMul (x, w) }", w=w
    )
    x = gaussian(100, 50, 8) * np.float32([30, 1, 1, 1, 1, 1, 1, 1])
    np.save(tmp_path / "x.npy", x)
    assert cli("run", path, tmp_path / "x.npy", "--method", "auto", "-o", tmp_path / "auto").code == 0
    auto, *plain = (
        calib.evaluate(path, [tmp_path / "auto", *map(calib.collect(path, x).table, METHODS)], x)
        .to_frame()
        .sqnr_db
    )
    assert auto > max(plain) + 10


def test_auto_measures_on_all_the_kept_samples_of_a_labelled_dataset(cli, tmp_path):
    paint(tmp_path / "set", 12)
    (data := tmp_path / "data.yaml").write_text("train: set/images\nnames: [red, green, blue]\n")
    flags = "--preset", "unit", "--method", "auto", "-o", tmp_path / "auto", "--format", "json"
    outcome = cli("run", detector(tmp_path / "m.onnx"), data, *flags)
    assert json.loads(outcome.out)["measured"]["samples"] == 12


def test_statistics_alone_cannot_measure(cli, net, images, tmp_path):
    calib.collect(net, images).write(tmp_path / "s.npz")
    outcome = cli("table", tmp_path / "s.npz", "--method", "auto", "-o", tmp_path / "t")
    assert (outcome.code, "statistics hold no model" in outcome.err) == (2, True)
