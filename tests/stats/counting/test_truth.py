"""Scales against those that TensorRT itself wrote."""

import json

import numpy as np
import pytest

import calib
from tests.support import save_model


@pytest.mark.slow
def test_lenet_gets_tensorrts_scales(data, cli, tmp_path):
    folder, out = data / "tensorrt_truth/lenet_mnist", tmp_path / "lenet.cache"
    listed = (folder / "list.txt", "--datadir", folder / "images", "--preset", "unit", "--batch-size", 50)
    assert cli("run", folder / "model.onnx", *listed, "--match-tensorrt", "-o", out).code == 0
    theirs, ours = calib.Table.read(folder / "tensorrt.cache"), calib.Table.read(out)
    assert len(theirs) == 9
    assert {name: ours[name] for name in theirs} == pytest.approx(dict(theirs), rel=1e-5)


def test_small_tensors_get_tensorrts_scales(data, tmp_path):
    cases = json.loads((data / "tensorrt_truth/small_tensors.json").read_text())
    model = save_model(tmp_path / "m.onnx", "g (float[N, K] x) => (float[N, K] y) { y = Relu(x) }")
    assert len(cases) == 13
    for case in cases:
        stream = calib.BatchStream(np.array(case["batches"], np.float32), batch_size=1)
        scale = calib.collect(model, stream, match_tensorrt=True).table()["x"]
        assert scale == pytest.approx(np.uint32(int(case["scale_hex"], 16)).view(np.float32), rel=1e-5), case[
            "name"
        ]


def test_the_first_batch_with_a_value_sets_the_range_which_then_doubles(tmp_path):
    model = save_model(tmp_path / "m.onnx", "g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }")
    batches = np.array([[0, 0], [3, 1.5], [-13, 6]], np.float32)
    statistics = calib.collect(model, batches, match_tensorrt=True)
    statistics.write(tmp_path / "s.npz")
    replays = calib.Statistics.read(tmp_path / "s.npz").replays
    assert (replays["x"].span, replays["y"].span) == (24, 6)
    assert np.flatnonzero(replays["x"].counts).tolist() == [0, 127, 255, 511, 1109]
    assert statistics.histograms["x"].peak == 13
