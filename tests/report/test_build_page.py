import json

import pytest

from tests.report.browsing import NASTY, check_fits_a_phone, colours, column, names, tiles
from tests.trt.test_baseline import BASELINE, ENGINE, compared
from tests.trt.test_kernels import FP32, INT8, entry


@pytest.mark.slow
def test_the_page_draws_layers_by_their_work_and_kernels_by_their_time(cli, visit, tmp_path):
    layers = [
        entry(NASTY, "CaskConvolution", [INT8], Weights={"Count": 300}),
        entry("second", "CaskConvolution", [FP32], Weights={"Count": 100}),
    ]
    (tmp_path / "l.json").write_text(json.dumps({"Layers": layers}))
    (tmp_path / "p.json").write_text(
        json.dumps([{"name": NASTY, "averageMs": 0.1}, {"name": "second", "averageMs": 0.4}])
    )
    files = (
        "--layer-info",
        tmp_path / "l.json",
        "--profile",
        tmp_path / "p.json",
        "--report",
        tmp_path / "r.html",
    )
    assert cli("build", *files).code == 0

    page = visit(tmp_path / "r.html")
    assert (tiles(page)["of multiply-adds in INT8"], tiles(page)["in all kernels"]) == ("75%", "0.5 ms")
    assert (names(page, "layers"), column(page, "kernels", "Precision")) == (
        [NASTY, "second"],
        ["INT8", "FP32"],
    )
    widths = [bar.bounding_box()["width"] for bar in page.locator(".strip i").all()]
    assert [widths[1] / widths[0], widths[2] / widths[3]] == pytest.approx([4, 3], rel=0.01)
    assert sum(widths[:2]) == pytest.approx(page.locator("#times .strip").bounding_box()["width"], abs=1)
    assert len(colours(page, ".strip i") & colours(page, ".legend i")) == 2
    assert "25% of the multiply-adds are not quantized" in page.text_content("#findings")
    check_fits_a_phone(page)


@pytest.mark.slow
def test_the_page_draws_both_engines_on_one_scale(visit, tmp_path):
    compared(tmp_path, ENGINE, BASELINE, report=tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert tiles(page)["as fast as the baseline"] == "0.60\N{MULTIPLICATION SIGN}"
    ours, theirs = (strip.bounding_box()["width"] for strip in page.locator("#times .strip").all())
    assert theirs / ours == pytest.approx(0.6, rel=0.01)
    assert (names(page, "slower"), column(page, "slower", "Try in float")) == (
        ["Conv_2", "Conv_6"],
        ["yes", "no"],
    )
    check_fits_a_phone(page)
