import json

import numpy as np
import pytest

import calib
from calib import CalibError, Table
from calib.stats.records import Tensor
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


def test_statistics_tell_which_table_is_better(cli, tmp_path):
    statistics_of(dict.fromkeys("xyz", VALUES)).write(tmp_path / "s")
    with_ranges(x=4, y=4, z=1).write(tmp_path / "a")
    with_ranges(x=5, y=5, z=4).write(tmp_path / "b")
    with_ranges(x=4.01, y=4, z=1).write(tmp_path / "near")

    def diff(a, b, *options):
        return cli("diff", tmp_path / a, tmp_path / b, "--stats", tmp_path / "s", *options).out

    pairs = [("a", "b"), ("b", "a"), ("a", "near"), ("a", "a")]
    assert [json.loads(diff(*pair, "--format", "json"))["better"] for pair in pairs] == ["b", "a", None, None]
    headline, evidence, remedy, *rest = diff("a", "b").splitlines()
    assert headline.startswith("B is better, by ")
    gain = 10 * np.log10(sum(map(noise_at, (4, 4, 1))) / sum(map(noise_at, (5, 5, 4))))
    assert float(headline.split()[4]) == pytest.approx(gain, abs=0.15)
    assert evidence.startswith("It is better on 1 tensor, most of all on 'z' (")
    assert "dB), and A is better on 2." in evidence
    assert remedy.startswith("Keep B")
    assert float(rest[-3].split()[-3]) == pytest.approx(10 * np.log10(noise_at(1) / noise_at(4)), abs=0.15)
    assert calib.diff(tmp_path / "a", tmp_path / "b").better is None


def test_a_broken_scale_is_worse_than_any_other():
    found = calib.diff(
        Table({"x": 0, "y": 0.03}), with_ranges(x=2, y=9), stats=statistics_of({"y": VALUES, "x": VALUES})
    )
    assert found.better == "b"


def test_a_scale_that_fusion_leaves_unused_does_not_decide_which_table_is_better():
    values = {"x": VALUES, "conv": VALUES, "relu": np.maximum(VALUES, 0)}
    stats = statistics_of(values, relu=Tensor("relu", "Relu", ("conv",)))
    assert calib.diff(with_ranges(conv=0.1, relu=4), with_ranges(conv=4, relu=3), stats=stats).better == "a"


def test_statistics_tell_whose_preprocessing_they_share():
    stats = statistics_of({"image": np.linspace(0, 255, 999)})
    assert (
        "reaches 255, so keep B"
        in calib.diff(with_ranges(image=1), with_ranges(image=255), stats=stats).verdict
    )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (np.linspace(-2.1, 2.64, 999), "reaches 2.64, which fits neither table"),
        (np.linspace(-0.5, 0.5, 999), "reaches 0.5, which fits neither table"),
        (np.append(np.linspace(0, 1, 999), 3), "reaches 3, so keep A"),
    ],
)
def test_statistics_of_a_third_preprocessing_favour_neither_table(values, words):
    stats = statistics_of({"image": values})
    assert words in calib.diff(with_ranges(image=1), with_ranges(image=255), stats=stats).verdict


def test_lint_finds_heavy_clipping_and_wasted_range():
    rare = np.append(VALUES, [500, 500])
    stats = statistics_of({"fine": VALUES, "tight": VALUES, "loose": VALUES, "rare": rare})
    findings = calib.lint(with_ranges(fine=4, tight=1, loose=100, rare=5), stats=stats)
    assert [(finding.rule, finding.tensor) for finding in findings] == [
        ("heavy-clipping", "tight"),
        ("heavy-clipping", "rare"),
        ("wasted-range", "loose"),
    ]


def test_a_minmax_table_clips_nothing_even_where_values_pile_up_at_the_peak():
    stats = statistics_of({f"t{i}": np.clip(VALUES[:500], 0, 0.3 + i / 70) for i in range(40)})
    assert calib.lint(stats.table("minmax"), stats=stats) == ()


def test_lint_warns_of_boxes_joined_with_scores():
    boxes, scores = np.linspace(0, 640, 1000), np.linspace(0, 1, 1000)
    head = Tensor("head", "Concat", ("boxes", "scores"), is_output=True)
    stats = statistics_of({"boxes": boxes, "scores": scores, "head": np.append(boxes, scores)}, head=head)
    (finding,) = calib.lint(stats.table("minmax"), stats=stats)
    assert "round every score" in finding.message
    assert finding.remedy == "This is severe. Keep the head in float."
    assert calib.lint(stats.table("minmax", exclude="head"), stats=stats) == ()


def test_another_models_statistics_are_refused():
    with pytest.raises(CalibError, match="shares no tensor with the statistics"):
        calib.lint(with_ranges(a=1), stats=statistics_of({"x": VALUES}))
