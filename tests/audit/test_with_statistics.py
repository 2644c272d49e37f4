import json

import numpy as np
import pytest

import calib
from calib import CalibError, Table
from calib.graph.outline import Tensor
from tests.audit.made_statistics import statistics_of
from tests.support import gaussian

VALUES = gaussian(50_000)


def with_ranges(**ranges):
    return Table({}).with_ranges(ranges)


def noise_at(range_):
    return np.mean((VALUES - np.clip(np.rint(VALUES * 127 / range_), -127, 127) * range_ / 127) ** 2)


def test_a_change_shows_its_effect_on_the_real_values(cli, tmp_path):
    statistics_of({"x": VALUES, "y": VALUES}).write(tmp_path / "s")
    with_ranges(x=4, y=4, stray=1).write(tmp_path / "a")
    with_ranges(x=4, y=1, stray=2).write(tmp_path / "b")
    command = "diff", tmp_path / "a", tmp_path / "b", "--stats", tmp_path / "s"
    y, stray = json.loads(cli(*command, "--format", "json").out)["changed"]
    for side, range_ in (("a", 4), ("b", 1)):
        assert y[f"clipped_{side}"] == pytest.approx(np.mean(abs(VALUES) > range_), rel=0.01)
        assert y[f"sqnr_db_{side}"] == pytest.approx(10 * np.log10(VALUES.var() / noise_at(range_)), abs=0.1)
    assert "clipped_a" not in stray
    assert "→ 32%" in cli(*command).out


def test_statistics_pick_no_winner():
    stats = statistics_of(dict.fromkeys("xyz", VALUES))
    a, b = with_ranges(x=4, y=4, z=1), with_ranges(x=4, y=5, z=4)
    assert calib.diff(a, b, stats=stats).verdict == calib.diff(a, b).verdict
    assert "calib eval" in calib.diff(a, b).verdict


def test_tensors_that_are_fused_away_come_last_and_decide_nothing():
    values = {"x": VALUES, "conv": VALUES, "relu": np.maximum(VALUES, 0)}
    stats = statistics_of(values, conv=Tensor("conv", "Conv", is_fused=True))
    found = calib.diff(with_ranges(conv=0.1, relu=4), with_ranges(conv=4, relu=3), stats=stats)
    assert [(change.name, change.fused) for change in found.changed] == [("relu", False), ("conv", True)]
    assert "'relu'" in found.verdict
    assert "'conv'" not in found.verdict
    only_fused = calib.diff(with_ranges(conv=0.1, relu=4), with_ranges(conv=4, relu=4), stats=stats)
    assert only_fused.differs
    assert "Either table will do" in only_fused.verdict


@pytest.mark.parametrize("in_b", [1, 255])
@pytest.mark.parametrize(
    ("values", "fits"),
    [
        (np.linspace(-2.1, 2.64, 999), False),
        (np.linspace(-0.5, 0.5, 999), False),
        (np.append(np.linspace(0, 1, 999), 3), True),
    ],
)
def test_statistics_of_another_preprocessing_are_called_so(values, fits, in_b):
    stats = statistics_of({"image": values, "y": VALUES})
    verdict = calib.diff(with_ranges(image=1, y=2), with_ranges(image=in_b, y=3), stats=stats).verdict
    assert ("fits neither table" not in verdict) == fits


def test_another_models_statistics_are_refused():
    with pytest.raises(CalibError, match="shares no tensor with the statistics"):
        calib.diff(with_ranges(a=1), with_ranges(a=2), stats=statistics_of({"x": VALUES}))


def test_a_table_is_not_compared_with_statistics_nor_statistics_with_a_tolerance():
    stats = statistics_of({"x": VALUES})
    with pytest.raises(CalibError, match="two tables, or two statistics"):
        calib.diff(with_ranges(x=1), stats)
    with pytest.raises(CalibError, match="no such file"):
        calib.diff(stats, "mistyped.npz")
    with pytest.raises(CalibError, match="tolerance is only for tables"):
        calib.diff(stats, stats, tolerance=0.1)
