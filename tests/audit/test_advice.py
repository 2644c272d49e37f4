import numpy as np
import pytest

import calib
from calib import Table
from calib.audit.advice import advise
from calib.audit.commands import Commands
from calib.judge.intervals import share
from calib.stats.concerns import is_transformer
from calib.stats.records import Tensor
from tests.audit.made_statistics import statistics_of
from tests.support import gaussian

VALUES = gaussian(50_000)


def classified(agreed, samples=32):
    return {"task": "classify", "samples": samples, "sqnr_db": 10, **share("agreement", agreed, samples)}


def graded(stats, measured=None, **ranges):
    found = advise(stats, Table({}).with_ranges(ranges), Commands(), measured=measured)
    return [(each.rule, each.grade, list(each.tensors)) for each in found]


@pytest.mark.parametrize(
    ("range_", "expected"),
    [
        (0.5, [("heavy-clipping", "severe")]),
        (1.4, [("heavy-clipping", "moderate")]),
        (2.2, []),
        (4, []),
        (30, [("wasted-range", "note")]),
        (100, [("wasted-range", "moderate")]),
        (1000, [("wasted-range", "severe")]),
    ],
)
def test_the_grade_follows_the_harm(range_, expected):
    assert [each[:2] for each in graded(statistics_of({"x": VALUES}), x=range_)] == expected


def test_one_cause_is_one_warning_and_its_harm_adds_up():
    stats = statistics_of(dict.fromkeys("abcdef", VALUES))
    assert graded(stats, **dict.fromkeys("abcde", 1.4), f=4) == [("heavy-clipping", "severe", list("abcde"))]


def test_many_values_clipped_by_a_hair_are_no_harm():
    assert graded(statistics_of({"x": np.clip(VALUES, -1, 1)}), x=0.999) == []


def test_a_scale_that_fusion_leaves_unused_is_no_harm():
    values = {"x": VALUES, "conv": VALUES, "relu": np.maximum(VALUES, 0)}
    stats = statistics_of(values, relu=Tensor("relu", "Relu", ("conv",)))
    assert graded(stats, conv=0.5, relu=4) == []
    assert graded(stats, conv=0.5, relu=0.5) == [("heavy-clipping", "severe", ["relu"])]


def test_histograms_do_not_overrule_measured_ranges():
    assert graded(statistics_of({"x": VALUES}), measured=classified(32), x=0.5) == []


def with_outliers():
    """`x` has one large channel among ten small ones."""
    values = {"x": np.append(VALUES / 500, VALUES[:5000]), "y": VALUES}
    return statistics_of(values, y=Tensor("y", "Conv", ("x",)))


def test_a_tensor_that_no_range_fits_is_a_warning_against_shipping_unmeasured():
    table = Table({}).with_ranges({"x": 4, "y": 4})
    (advice,) = advise(with_outliers(), table, Commands())
    assert (advice.rule, advice.grade, list(advice.tensors)) == ("small-values", "risky", ["x"])
    assert advice.remedy.startswith("Do not ship this table without checking")


@pytest.mark.parametrize(
    ("figures", "rule", "grade", "words"),
    [
        (classified(1), "measured-loss", "severe", "ruins the model, so do not ship it. It changes 96.9%"),
        (classified(22), "measured-loss", "moderate", "loses much of the model's accuracy"),
        (classified(27), "small-values", "risky", "no large loss so far. It changes 15.6%"),
        (classified(32), "small-values", "risky", "(simulated on 32 samples)."),
        (
            {"task": "none", "samples": 9, "sqnr_db": 2, "agreement": None},
            "measured-loss",
            "severe",
            "2.0 dB",
        ),
    ],
)
def test_a_measured_loss_is_stated_in_place_of_the_doubt(figures, rule, grade, words):
    (advice,) = advise(with_outliers(), Table({}).with_ranges({"x": 4, "y": 4}), Commands(), measured=figures)
    assert (advice.rule, advice.grade, list(advice.tensors)) == (rule, grade, ["x"])
    assert words in advice.message
    assert "cannot tell" not in str(advice)


def test_a_measured_loss_is_a_warning_even_if_the_histograms_look_sound():
    assert graded(statistics_of({"x": VALUES}), measured=classified(1), x=4) == [
        ("measured-loss", "severe", [])
    ]


@pytest.mark.parametrize(("range_", "grade"), [(0.1, "moderate"), (0.001, "severe")])
def test_clipping_outliers_may_be_the_lesser_harm_but_clipping_most_values_is_not(range_, grade):
    assert ("heavy-clipping", grade, ["x"]) in graded(with_outliers(), x=range_, y=4)


def test_least_squared_error_is_not_suggested_where_it_would_erase_the_small_values():
    table = Table({}).with_ranges({"x": 0.1, "y": 4})
    found = advise(with_outliers(), table, Commands("t", stats="s.npz"))
    assert [(each.command, "--method auto" in each.remedy) for each in found] == [(None, True)] * 2


@pytest.mark.parametrize(("convolutions", "expected"), [(1, True), (5, False)])
def test_a_cnn_with_one_attention_block_is_no_transformer(convolutions, expected):
    tensors = [
        *(Tensor(name, "MatMul", ("x",)) for name in "qkv"),
        Tensor("scores", "MatMul", ("q", "k")),
        Tensor("weights", "Softmax", ("scores",)),
        Tensor("mixed", "MatMul", ("weights", "v")),
        *(Tensor(f"conv{i}", "Conv") for i in range(convolutions)),
    ]
    records = {tensor.name: tensor for tensor in tensors}
    assert is_transformer(statistics_of(dict.fromkeys(["x", *records], VALUES[:9]), **records)) == expected


@pytest.mark.parametrize(
    ("model", "preprocess", "either"),
    [
        ("ultraface_RFB-320", calib.Preprocess(divide=1, mean=127, std=128), {"small-values"}),
        ("yolov8n_320", "yolo", set()),
    ],
)
def test_only_a_detectors_entropy_table_is_said_to_clip(data, model, preprocess, either):
    stream = calib.BatchStream(data / "coco128/images", preprocess=preprocess, samples=48)
    stats = calib.collect(data / f"models/{model}.onnx", stream, threads=1)

    def warned(method):
        return {each.rule for each in calib.lint(stats.table(method), stats=stats) if each.severity != "info"}

    assert (warned("mse"), warned("entropy")) == (either, {"heavy-clipping", *either})
