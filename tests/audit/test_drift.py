"""Drift between two statistics files: none between samples of one kind, and a named cause for each real shift."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import calib
from calib.audit.drift import drift
from calib.report.drift import drift_csv, drift_markdown
from calib.stats.shifts import between_samples
from tests.support import gaussian, save_model

GRAPH = "g (float[N, 3, 16, 16] x) => (float[N, 8, 14, 14] y) { conv = Conv(x, w)  y = Relu(conv) }"
SHIFTS = {
    "darker": lambda x: x / 5,
    "brighter": lambda x: x + 0.3,
    "scale": lambda x: x / 255,
    "contrast": lambda x: x - 0.6 * (x - x.mean(axis=(2, 3), keepdims=True)),
    "channels": lambda x: x[:, ::-1],
    "grey": lambda x: x.mean(axis=1, keepdims=True).repeat(3, axis=1),
    "blurred": lambda x: gaussian_filter(x, (0, 0, 1, 1)),
}


def scenes(seed, count=64):
    """Warm images, each with a brightness, a tint and a contrast of its own."""
    random = np.random.default_rng(seed)
    tint = np.reshape([0.5, 0.45, 0.4], (3, 1, 1)) + random.normal(0, 0.03, (count, 3, 1, 1))
    shapes = gaussian_filter(random.normal(0, 1, (count, 1, 16, 16)), (0, 0, 3, 3))
    texture = (shapes * 2 + random.normal(0, 0.08, shapes.shape)) * random.uniform(0.5, 1.5, (count, 1, 1, 1))
    return (tint + random.normal(0, 0.08, (count, 1, 1, 1)) + texture).astype(np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("drift") / "m.onnx", GRAPH, w=gaussian(8, 3, 3, 3))


@pytest.fixture(scope="module")
def day(model):
    return calib.collect(model, scenes(0))


@pytest.fixture(scope="module")
def night(model):
    return calib.collect(model, scenes(1) / 5)


@pytest.mark.parametrize("count", [20, 64, 400])
def test_other_samples_of_one_kind_have_not_drifted(model, day, count):
    found = drift(day, calib.collect(model, scenes(count, count)))
    assert (found.differs, found.kind, found.cause, found.moved, found.remedy) == (
        False,
        "same",
        None,
        [],
        "",
    )


def test_many_figures_that_move_together_raise_few_false_alarms():
    random = np.random.default_rng(0)
    figures = np.exp(random.normal(size=(60, 2, 32, 1)) + random.normal(size=(60, 2, 32, 100)))
    assert sum((between_samples(a, b).scores > 1).any() for a, b in figures) <= 3


@pytest.mark.parametrize("cause", SHIFTS)
def test_a_shift_is_found_and_named(model, day, cause):
    found = drift(day, calib.collect(model, SHIFTS[cause](scenes(1)).copy()))
    assert (found.differs, found.cause) == (True, cause)
    assert "both sets" in found.remedy
    assert ("255" in found.evidence) == (cause == "scale")


@pytest.mark.parametrize("level", [0, 0.45])
def test_blank_frames_are_named_and_are_nothing_to_calibrate_on(model, day, level):
    found = drift(day, calib.collect(model, np.full_like(scenes(1), level)))
    assert (found.cause, "both sets" in found.remedy) == ("blank", False)


def test_it_gives_the_first_tensors_that_moved_and_what_passes_the_old_peaks(day, night):
    first = drift(night, day).moved[0]
    assert (first.name, first.mean_ratio) == ("x", pytest.approx(5, rel=0.1))
    assert first.beyond == pytest.approx(np.mean(np.abs(scenes(0)) > np.abs(scenes(1) / 5).max()), abs=0.01)
    assert drift(day, night).moved[0].beyond == 0


def test_a_difference_in_the_last_bits_is_no_drift(model):
    frames = scenes(0, 1).repeat(32, axis=0)
    assert not drift(calib.collect(model, frames), calib.collect(model, frames * np.float32(1.0001))).differs


def test_new_weights_move_the_tensors_behind_them(day, tmp_path):
    retrained = save_model(tmp_path / "m.onnx", GRAPH, w=gaussian(8, 3, 3, 3) * 2)
    found = drift(day, calib.collect(retrained, scenes(0)))
    assert ([each.name for each in found.moved], found.cause) == (["conv"], None)


def test_an_input_that_is_no_image_can_change_its_scale(tmp_path):
    model = save_model(tmp_path / "m.onnx", "g (float[N, 9] x) => (float[N, 9] y) { y = Sqrt(x) }")
    a, same, larger = (
        calib.collect(model, gaussian(64, 9, seed=i) * gain) for i, gain in enumerate((1, 1, 3))
    )
    assert not drift(a, same).differs
    assert drift(a, larger).cause == "scale"
    json.dumps(drift(a, larger).to_dict(), allow_nan=False)


def test_version_1_statistics_still_show_a_large_shift(model, day, night):
    old = replace(day, summaries=None)
    assert drift(old, night).moved[0].name == "x"
    assert not drift(old, calib.collect(model, scenes(2))).differs
    assert "version 1" in drift(old, day).evidence


def test_statistics_that_cannot_tell_are_refused(model, day, tmp_path):
    with pytest.raises(calib.CalibError, match="B holds 5 samples"):
        drift(day, calib.collect(model, scenes(1, 5)))
    other = save_model(tmp_path / "m.onnx", "g (float[N, 2] p) => (float[N, 2] q) { q = Neg(p) }")
    with pytest.raises(calib.CalibError, match="same model"):
        drift(day, calib.collect(other, gaussian(64, 2)))


def test_every_rendering_names_the_moved_tensors(day, night):
    found = drift(day, night)
    assert found.to_dict()["moved"] == found.to_frame().query("moved").name.tolist() == ["x", "conv"]
    assert [line.split(",")[:2] for line in drift_csv(found).splitlines()[1:]] == [
        ["x", "true"],
        ["conv", "true"],
    ]
    assert "`conv`" in "\n".join(drift_markdown(found))
    assert "darker" in found._repr_html_()


def test_the_plot_draws_each_tensors_ratio(day, night):
    from matplotlib.figure import Figure

    ax = calib.plot.drift(day, night, ax=Figure().subplots())
    assert ax.collections[-1].get_offsets().tolist() == [
        [1, pytest.approx(0.2, 0.1)],
        [2, pytest.approx(0.2, 0.1)],
    ]


def test_the_command_exits_with_1_on_drift_alone(model, day, night, cli, tmp_path):
    for name, each in (("day", day), ("night", night), ("noon", calib.collect(model, scenes(2)))):
        each.write(tmp_path / f"{name}.npz")
    assert cli("diff", tmp_path / "day.npz", tmp_path / "noon.npz").code == 0
    result = cli("diff", tmp_path / "day.npz", tmp_path / "night.npz", "--format", "json")
    assert (result.code, json.loads(result.out)) == (1, calib.diff(day, night).to_dict())
