import math

import numpy as np
import pytest

from calib import Table
from calib.audit.commands import Commands
from calib.report.calibration import Calibration
from calib.report.run import write_run_report
from calib.stats.methods.method import Method
from tests.audit.made_statistics import statistics_of
from tests.report.browsing import (
    NASTY,
    check_fits_a_phone,
    check_legends,
    column,
    focused_row,
    names,
    sort,
    tiles,
)
from tests.support import gaussian

LAYERS = [
    {"layer": NASTY, "weights_sqnr_db": math.nan, "activations_sqnr_db": 12.0, "macs": 1000},
    {"layer": "b", "weights_sqnr_db": math.inf, "activations_sqnr_db": 30.0, "macs": 5},
]


@pytest.fixture(scope="module")
def run_report(tmp_path_factory):
    bulk = gaussian(100_000)
    values = {f"plain{i}": gaussian(100_000, seed=i) ** 3 for i in range(12)}
    values |= {
        NASTY: bulk,
        "rare": np.concatenate([[40], bulk, [40]]),
        "drifting": np.append(bulk[:500], 2 * bulk[:500]),
        "dead": np.zeros(8),
        "mask": [0, -3.4e38] * 4,
    }
    stats = statistics_of(values)
    path = tmp_path_factory.mktemp("report") / "run.html"
    table = stats.table("percentile", percentile=99.9, exclude="mask")
    write_run_report(path, Calibration(stats, table, Method("percentile", 99.9), Commands()), LAYERS)
    return path


def test_the_run_report_says_where_it_came_from_and_what_is_wrong(visit, run_report):
    page = visit(run_report)
    assert page.inner_text("h1") == "<i>m.onnx"
    for fact in ("ab" * 32, "images (200 samples)", "percentile 99.9", "TensorRT 10.3.0"):
        assert fact in page.inner_text("#provenance")
    assert "'dead' is zero on every sample" in page.inner_text("#warnings")
    assert names(page, "layers") == [NASTY, "b"]


def test_rare_large_values_rank_among_the_most_clipped(visit, run_report):
    page = visit(run_report)
    assert "rare" in names(page, "clipped")[:2]
    assert names(page, "at-risk") == names(page, "tensors")[:8]


def test_a_warning_and_the_dialog_say_what_to_do(visit, tmp_path):
    stats = statistics_of({name: gaussian(5000) for name in ("tight", "fair", "fine")})
    table = stats.table("minmax").with_ranges({"tight": 1, "fair": 2})
    write_run_report(
        tmp_path / "run.html", Calibration(stats, table, Method("minmax"), Commands(stats="s.npz"))
    )
    page = visit(tmp_path / "run.html")
    assert page.inner_text("#warnings li").startswith("severe The range is much too narrow for 'tight'")
    assert names(page, "clipped") == ["tight", "fair"]
    page.click("#clipped tbody tr")
    assert page.inner_text("dialog .remedy").startswith("It has an SQNR of 8.")
    assert page.inner_text("dialog .command") == page.inner_text("#warnings .command")
    assert page.inner_text("dialog .command").startswith("calib table s.npz --method mse")
    assert "25 dB or more is good enough" in page.inner_text("dialog")
    check_legends(page)
    for words in ("Its SQNR is fair", "No action is needed"):
        page.keyboard.press("ArrowRight")
        assert page.inner_text("dialog .remedy").startswith(words)
    assert page.is_hidden("dialog .command")


def test_a_dot_leads_to_its_dialog_and_row_by_pointer_and_keyboard(visit, run_report):
    page = visit(run_report)
    page.fill("#tensors input", "plain")
    page.click("#ranges circle[data-tip^=rare]")
    assert page.text_content("#tensor-name") == "rare"
    page.keyboard.press("Escape")
    assert focused_row(page) == ("tensors", "rare")
    page.focus("#ranges")
    for key in ("Home", "ArrowRight", "Enter", "Escape"):
        page.keyboard.press(key)
    assert focused_row(page) == ("tensors", "plain1")


def test_the_focus_is_never_under_a_heading(visit, run_report):
    page = visit(run_report)
    rows = names(page, "tensors")
    page.add_style_tag(content=".scroll { max-height: 200px }")
    page.locator("#tensors button.name").last.focus()
    for name in reversed(rows[:-1]):
        page.keyboard.press("Shift+Tab")
        assert focused_row(page) == ("tensors", name)


def test_every_column_of_figures_sorts_with_its_blanks_last(visit, run_report):
    page = visit(run_report)
    for section in ("at-risk", "clipped", "layers", "tensors"):
        for title in page.locator(f"#{section} th.number").all_text_contents():
            is_descending = sort(page, section, title) == "descending"
            cells = [cell.strip("×% dB").replace(",", "") for cell in column(page, section, title)]
            figures = [float(cell.replace("exact", "inf")) for cell in cells if cell not in ("", "float")]
            assert figures == sorted(figures, reverse=is_descending), title
            assert set(cells[len(figures) :]) <= {"", "float"}, title


def test_the_filter_passes_over_operators(visit, run_report):
    page = visit(run_report)
    page.fill("#tensors input", "conv")
    assert (names(page, "tensors"), page.inner_text("#tensors output")) == ([], "0 of 17")


def test_the_tiles_agree_with_the_lists(visit, run_report):
    page = visit(run_report)
    counts, sqnrs = tiles(page), column(page, "tensors", "SQNR")
    assert int(counts["left in float"]) == sqnrs.count("float") == 1
    assert int(counts["tensors in the table"]) == len(sqnrs) - 1
    assert int(counts["unstable ranges"]) == len(names(page, "settling"))
    assert int(counts["warning"]) == page.locator("#warnings li").count() == 1
    assert counts["lowest SQNR"] == column(page, "at-risk", "SQNR")[0]


def test_the_run_report_fits_a_phone(visit, run_report):
    check_fits_a_phone(visit(run_report))


def test_ten_thousand_tensors_make_a_small_page(visit, tmp_path):
    values = gaussian(1000)
    stats = statistics_of({f"/model/block.{i}/conv/Conv_output_0": values for i in range(10_000)})
    table = Table(dict.fromkeys(stats.histograms, 0.02))
    write_run_report(tmp_path / "run.html", Calibration(stats, table, Method("minmax"), Commands()))
    assert (tmp_path / "run.html").stat().st_size < 10e6
    page = visit(tmp_path / "run.html")
    assert (page.inner_text("#tensors output"), len(names(page, "tensors"))) == ("10,000", 500)


def test_the_run_report_names_what_has_not_settled(visit, run_report):
    page = visit(run_report)
    assert names(page, "settling") == ["drifting"]
    assert "and 100% at most. 1 tensor differs by more than 25%" in page.inner_text("#settling")


def test_every_histogram_is_a_click_away(visit, run_report):
    page = visit(run_report)
    page.click("#tensors th button:text('peak')")
    assert names(page, "tensors")[0] == "mask"
    page.fill("#tensors input", "img src")
    page.click("#tensors tbody tr:visible")
    assert page.text_content("#tensor-name") == NASTY
    assert page.locator("#histogram rect.kept").count() > 50
    assert page.locator("#histogram rect.caution").count() > 5
    for name in ("rare", "drifting", "dead", "mask"):
        page.keyboard.press("ArrowRight")
        assert page.text_content("#tensor-name") == name
    assert "stays in float" in page.inner_text("dialog dl")
    page.keyboard.press("Escape")
    assert page.is_hidden("dialog")
