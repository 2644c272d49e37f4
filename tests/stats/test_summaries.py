"""Which sample reached each extreme, however the pass was split up."""

import numpy as np
import pytest

import calib
from calib.stats.counting.collection import Kept
from calib.stats.summaries import BRIGHTNESS, KEPT, MEAN
from tests.support import gaussian, save_model

GRAPH = """g (float[{0}, 3, 4, 4] x) => (float[{0}, 96] y) {{
    negated = Neg(x)
    relu = Relu(negated)
    squashed = Tanh(x)
    both = Concat<axis = 1>(squashed, relu)
    y = Flatten(both)
}}"""
EXTREMES = {"x": 41, "negated": 41, "relu": 7, "squashed": 41, "both": 7, "y": 7}


def images(count=300):
    data = gaussian(count, 3, 4, 4) / 4
    data[41, 1, 2, 3] = data[250, 0, 0, 0] = 4
    data[7, 2, 0, 1] = -3
    return data


def assert_same(one, other):
    for name, array in vars(one.summaries).items():
        np.testing.assert_array_equal(array, getattr(other.summaries, name), name)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "m.onnx", GRAPH.format("N"))


@pytest.mark.parametrize("batch", ["N", 8])
def test_extremes_name_the_first_sample_to_reach_each_peak(tmp_path, batch):
    statistics = calib.collect(save_model(tmp_path / "m.onnx", GRAPH.format(batch)), images())
    assert statistics.extremes == EXTREMES
    summaries = statistics.summaries
    kept = images()[summaries.positions]
    assert len(kept) == KEPT
    np.testing.assert_allclose(summaries.levels[:, 0, MEAN], np.abs(kept).mean((1, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(summaries.tones[..., BRIGHTNESS], kept.mean((2, 3)), atol=1e-6)


def test_a_position_counts_the_samples_that_were_not_picked(model):
    assert calib.collect(model, calib.BatchStream(images(), 10, 2, first_batch=24)).extremes["x"] == 250


def test_threads_shards_and_a_file_change_nothing(model, tmp_path):
    whole = calib.collect(model, images(), threads=1)
    assert_same(whole, calib.collect(model, images(), threads=3))
    shards = [calib.collect(model, calib.BatchStream(images(), shard=(i, 3))) for i in (2, 0, 1)]
    calib.merge(shards).write(tmp_path / "s.npz")
    merged = calib.Statistics.read(tmp_path / "s.npz")
    assert_same(whole, merged)
    assert merged.extremes == EXTREMES


def test_different_data_sets_merge_in_any_order_and_have_no_extremes(model):
    one, other = calib.collect(model, images()), calib.collect(model, images() * 2)
    assert_same(calib.merge([one, other]), calib.merge([other, one]))
    assert calib.merge([one, other]).extremes == {}


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_an_infinity_is_the_largest_magnitude(model, value):
    data = images()
    data[99, 0, 1, 1] = value
    assert calib.collect(model, data).extremes["x"] == 99


@pytest.mark.slow
def test_a_generators_extreme_samples_are_kept_through_a_resume(model, tmp_path):
    def frames(until=None):
        for position, image in enumerate(images()):
            if position == until:
                raise KeyboardInterrupt
            yield image[np.newaxis]

    with pytest.raises(KeyboardInterrupt):
        calib.collect(model, frames(until=10), checkpoint=tmp_path / "c", checkpoint_seconds=0)
    kept = Kept(spread=20)
    resumed = calib.collect(model, frames(), checkpoint=tmp_path / "c", resume=True, keep=kept)
    assert resumed.extremes == EXTREMES
    assert_same(resumed, calib.collect(model, images()))
    assert {7, 41} <= kept.samples.keys()
    assert 20 <= len(kept.samples) <= 26
    assert np.diff(sorted(kept.samples)).max() < 30
    (content,) = kept.samples[41].load().values()
    np.testing.assert_array_equal(content.reshape(3, 4, 4), images()[41])
