import csv
import math

import pytest

import calib
from calib import CalibError, Table

BASE = {"images": 1 / 127, **{f"layer{i}": 0.02 * 1.1**i for i in range(30)}}


def diff(changes, **options):
    return calib.diff(Table(BASE), Table(BASE | changes), **options)


def test_real_pairs_differ_as_listed(data):
    rows = list(csv.DictReader((data / "tables/PAIRS.tsv").read_text().splitlines(), delimiter="\t"))
    kinds = []
    for row in rows:
        found = calib.diff(data / "tables" / row["a"], data / "tables" / row["b"])
        counts = found.same + len(found.changed), len(found.changed), len(found.only_a), len(found.only_b)
        assert counts == tuple(int(row[key]) for key in ("common", "changed", "only_a", "only_b")), row
        if found.changed:
            assert found.changed[0].name == row["largest_change_name"]
            assert found.changed[0].ratio == pytest.approx(float(row["ratio_b_over_a"]), rel=1e-8)
        kinds.append(found.kind)
    assert kinds == [
        *("same", "many-moved", "preprocessing", "many-moved", "same"),
        *("few-moved", "header-only", "few-moved", "few-moved", "many-moved"),
    ]


def test_the_verdict_leads_with_an_input_that_is_off_by_255(data):
    a, b = data / "tables/v1_yolov3_a.table", data / "tables/v1_yolov3_b.table"
    assert calib.diff(a, b).verdict.startswith(
        "The input scale is off by 255, so the preprocessing differs. 'data'"
    )
    assert "B was probably fed pixels as 0-255, and A as 0-1" in calib.diff(a, b).verdict
    assert "A was probably fed pixels as 0-255, and B as 0-1" in calib.diff(b, a).verdict


@pytest.mark.parametrize(
    "pair",
    [
        ("v1_yolov3_a.table", "v1_yolov3-tiny_a.table"),
        ("CalibrationTableSSD", "v1_yolov3_b.table"),
        ("legacy_resnet50_other-quantile.cache", "trt8402_retinanet_mlperf21.cache"),
        ("trt8503_yolov8_minmax.table", "trt8600_yolov5_qat2ptq.cache"),
        ("trt5101_resnet50_nvdla.txt", "trt5102_retinaface_mnet.int8"),
    ],
)
def test_names_shared_by_chance_do_not_hide_another_network(data, pair):
    assert calib.diff(*(data / "tables" / name for name in pair)).kind == "another-network"


def test_the_retinanet_pair_was_only_renumbered(data):
    found = calib.diff(data / "tables/trt8600_retinanet_a.cache", data / "tables/trt8600_retinanet_b.cache")
    assert "Renumbering probably explains all of the changes" in found.verdict
    assert ("1442", "1494") in {(rename.a, rename.b) for rename in found.renames}


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({}, "same", "The tables are the same."),
        ({name: 2 * scale for name, scale in BASE.items()}, "one-factor", "are 2 times A's"),
        ({name: 127 * scale for name, scale in BASE.items()}, "one-factor", "ranges instead of scales"),
        ({name: 255 * scale for name, scale in BASE.items()}, "preprocessing", "by the same factor"),
        ({"images": 2.64 / 127}, "preprocessing", "input scale changed by ×2.64"),
        (
            {"layer3": 255 * BASE["layer3"]},
            "few-moved",
            "1 of 31 scales changed. The largest change is in 'layer3'",
        ),
        ({"layer3": 0, "layer4": 1}, "few-moved", "There is 1 broken scale in B. 'layer3' is zero. A few"),
        ({f"layer{i}": 1 for i in range(20)}, "many-moved", "Most scales changed."),
        ({name: 1.1 * scale + 1e-3 for name, scale in BASE.items()}, "many-moved", "All scales changed."),
        ({"extra": 1}, "names-only", "A has 0 names that B lacks, and B has 1 that A lacks."),
    ],
)
def test_verdicts(changes, kind, words):
    found = diff(changes)
    assert (found.kind, found.differs) == (kind, kind != "same")
    assert words in found.verdict


def test_a_denormal_does_not_hide_one_factor(data):
    table = Table.read(data / "tables/CalibrationTableSSD")
    scaled = Table({name: 1.3 * scale for name, scale in table.items()}, table.header)
    assert calib.diff(table, scaled).kind == "one-factor"


def test_a_part_of_a_table_is_not_another_network():
    assert calib.diff(Table(BASE), Table(dict(list(BASE.items())[::4]))).kind == "names-only"


def test_a_header_counts_only_where_both_formats_have_one():
    table = Table(BASE, "TRT-8601-MinMaxCalibration")
    assert calib.diff(table, table.with_header("10.3")).kind == "header-only"
    assert not calib.diff(table, Table.from_bytes(table.to_bytes("ranges"))).differs


def test_steps_to_or_from_zero_and_infinity_rank_first_and_then_log_ratios():
    a = Table({"up": 1, "down": 1, "little": 1, "woke": 0, "blew": 1, "nan": math.nan})
    b = Table({"up": 3, "down": 0.25, "little": 1.5, "woke": 1, "blew": math.inf, "nan": math.nan})
    assert [change.name for change in calib.diff(a, b).changed] == ["woke", "blew", "down", "up", "little"]
    assert [change.name for change in calib.diff(a, b, tolerance=1e9).changed] == ["woke", "blew"]


def test_tolerance_is_a_share_of_the_first_scale():
    moved = {"layer0": BASE["layer0"] * 1.009, "layer29": BASE["layer29"] * 0.991}
    assert len(diff(moved).changed) == len(diff(moved, tolerance=0.008).changed) == 2
    assert "agree within 1%" in diff(moved, tolerance=0.01).verdict
    assert "within the tolerance of 0.8%" in diff(moved, tolerance=0.008).verdict
    for tolerance in (-1, math.nan):
        with pytest.raises(CalibError, match="tolerance"):
            diff({}, tolerance=tolerance)


@pytest.mark.parametrize(("drift", "evidence"), [(1, "same scale"), (1.02, "same place")])
def test_renumbered_tensors_are_guessed(drift, evidence):
    a = {f"(Unnamed ITensor* {i})": 0.1 * (1 + i % 2) for i in range(12)}
    b = {f"(Unnamed ITensor* {i + 100})": drift * scale for i, scale in enumerate(a.values())}
    found = calib.diff(Table(BASE | a), Table(BASE | dict(reversed(b.items()))))
    assert [(r.a, r.b, r.evidence) for r in found.renames] == [
        (*pair, evidence) for pair in zip(a, b, strict=True)
    ]
    assert found.only_a == tuple(a)


def test_a_scale_that_many_tensors_share_is_no_evidence():
    a, b = ({f"{side}{letter}": 6 / 127 for letter in "abcdef"} for side in "xy")
    assert calib.diff(Table(BASE | a), Table(BASE | b)).renames == ()


@pytest.mark.parametrize("extra", [{}, {"999": 0.7}])
def test_numbered_tensors_whose_scales_coincide_by_chance_were_not_renamed(extra):
    a = {str(number): number / 1000 for number in range(200, 220)}
    b = {name: 1.1 * scale for name, scale in a.items()} | {"203": a["211"]}
    found = calib.diff(Table(a), Table(b | extra))
    assert found.renames == ()
    assert "enumber" not in found.verdict


def test_tables_with_the_same_names_hold_no_rename():
    assert calib.diff(Table({"1": 1, "2": 2, "3": 3}), Table({"1": 2, "2": 1, "3": 3})).renames == ()


def test_an_input_that_is_off_by_255_says_which_table_to_keep():
    raw = Table(BASE | {"images": 255 / 127})
    assert "Keep A if the deployed model gets pixels as 0-1, and B if" in calib.diff(Table(BASE), raw).verdict
    assert "Keep B if the deployed model gets pixels as 0-1, and A if" in calib.diff(raw, Table(BASE)).verdict


def test_broken_scales_lead_even_a_change_of_preprocessing():
    found = diff({"images": 255 / 127, "layer1": math.nan, "new": 0})
    assert found.verdict.startswith(
        "There are 2 broken scales in B. 'layer1', 'new' are NaN or zero. The input"
    )
    assert found.kind == "preprocessing"
    assert calib.diff(found.b, found.a).verdict.startswith("There is 1 broken scale in A that B fixes.")


def test_a_diff_shows_itself():
    found = calib.diff(Table({"k": 1, "<i>": 1, "old": 3}), Table({"k": 1, "<i>": 2, "new": 3}))
    rows = (
        found.to_frame()[["name", "status", "ratio", "range_b", "probably"]]
        .to_numpy(object, na_value=0)
        .tolist()
    )
    assert rows == [
        ["<i>", "changed", 2, 254, 0],
        ["old", "only_a", 0, 0, "new"],
        ["new", "only_b", 0, 381, "old"],
    ]
    assert "<i>" not in found._repr_html_()
    assert diff({}).to_frame().empty


def test_pixels_divided_twice_are_not_called_raw():
    verdict = diff({"images": BASE["images"] / 255}).verdict
    assert "B's pixels were probably divided by 255 twice. Keep A" in verdict


def test_a_range_of_1_marks_the_input_only_where_no_name_does():
    def kind(first):
        a = {first: 0.3, **{f"layer{i}": 0.1 for i in range(9)}, "gate": 1 / 127}
        return calib.diff(Table(a), Table(a | {"gate": 255 / 127})).kind

    assert (kind("images"), kind("stem")) == ("few-moved", "preprocessing")


def test_scales_that_moved_under_new_names_are_not_called_unchanged():
    a, b = (Table(BASE | {f"(Unnamed ITensor* {number})": number}) for number in (3, 9))
    verdict = calib.diff(a, b).verdict
    assert "No scale changed" not in verdict
    assert "If the renames are right, 1 more scale changed, by up to ×3." in verdict
    assert calib.diff(a, b, tolerance=2).verdict.startswith("No scale changed")


def test_an_empty_side_is_called_empty():
    assert calib.diff(Table({}), Table(BASE)).verdict.startswith("A is empty.")
    assert calib.diff(Table(BASE), Table({})).verdict.startswith("B is empty.")


def test_another_model_cannot_silence_the_verdict():
    with pytest.raises(CalibError, match="shares no tensor with the model"):
        diff({"images": 255 / 127}, model=calib.demo().model)


def test_what_is_no_table_gets_a_remedy():
    with pytest.raises(CalibError, match=r"not dict. Make one with calib.Table\(scales\)"):
        calib.diff(BASE, BASE)
