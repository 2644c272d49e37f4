import numpy as np
import pytest

import calib
from calib.stats.checks import check
from calib.stats.methods.method import METHODS
from tests.support import gaussian, save_model


@pytest.fixture
def attention(tmp_path):
    text = """g (float[N, 16] scores, float[N, 16] mask) => (float[N, 16] y) {
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    return save_model(tmp_path / "m.onnx", text)


@pytest.mark.parametrize("fill", [-np.inf, -3.4e38, np.finfo(np.float32).min, -10_000])
@pytest.mark.parametrize("match_tensorrt", [False, True])
def test_a_mask_gives_a_finite_table_and_a_warning(attention, fill, match_tensorrt):
    mask = np.zeros((100, 16), np.float32)
    mask[50:, 12:] = fill
    stream = calib.BatchStream({"scores": gaussian(100, 16), "mask": mask}, batch_size=50)
    statistics = calib.collect(attention, stream, match_tensorrt=match_tensorrt)
    for method in METHODS:
        assert all(0 < scale * 127 < np.finfo(np.float32).max for scale in statistics.table(method).values())
    assert [(each.rule, each.tensor) for each in check(statistics)] == [
        ("mask", "mask"),
        ("mask", "masked"),
    ]


def test_a_tensor_that_is_always_zero_gets_a_positive_scale_and_is_named(attention):
    statistics = calib.collect(attention, {"scores": gaussian(100, 16) * 1e4, "mask": np.zeros((100, 16))})
    assert statistics.table()["mask"] == np.float32(1) / np.float32(127)
    assert [(each.rule, each.tensor) for each in check(statistics)] == [("all-zero", "mask")]


def test_nan_inside_the_model_is_named(tmp_path):
    model = save_model(tmp_path / "m.onnx", "g (float[N, 4] x) => (float[N, 4] y) { y = Sqrt(x) }")
    assert [(each.rule, each.tensor) for each in check(calib.collect(model, gaussian(100, 4)))] == [
        ("non-finite", "y")
    ]


def test_boxes_joined_with_scores_are_flagged_unless_they_stay_in_float(tmp_path):
    text = """g (float[N, 4, 9] x) => (float[N, 9, 8] output) {
        scores = Sigmoid(x)
        boxes = Mul(scores, side)
        joined = Concat<axis = 1>(boxes, scores)
        output = Transpose<perm = [0, 2, 1]>(joined)
    }"""
    statistics = calib.collect(
        save_model(tmp_path / "m.onnx", text, side=np.float32(640)), gaussian(100, 4, 9)
    )
    (finding,) = check(statistics)
    assert "would round every score in 'scores' to zero" in finding.message
    assert check(statistics, statistics.table(exclude="joined")) == []


def test_a_handful_of_samples_is_too_few(attention):
    statistics = calib.collect(attention, {"scores": gaussian(9, 16), "mask": gaussian(9, 16)})
    assert [(each.rule, each.tensor) for each in check(statistics)] == [("few-samples", None)]
