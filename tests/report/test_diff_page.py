import math

import pytest

from calib import Table
from tests.audit.made_statistics import statistics_of
from tests.report.browsing import (
    NASTY,
    check_fits_a_phone,
    check_legends,
    check_prints,
    colours,
    focused_row,
    names,
    sort,
)
from tests.support import gaussian

pytestmark = pytest.mark.slow

A = {"same": 1, "l10": 1, "l9": 200, NASTY: 2, "dead": 1, "gone": 7}
B = {"same": 1, "l10": 9, "l9": 50, NASTY: 3, "dead": math.inf, NASTY + "2": 5}


@pytest.fixture
def diff_page(cli, visit, tmp_path):
    def open_diff(a, b, *options):
        Table(a).write(tmp_path / "a")
        Table(b).write(tmp_path / "b")
        assert cli("diff", tmp_path / "a", tmp_path / "b", "--html", tmp_path / "d.html", *options).code == 1
        return visit(tmp_path / "d.html")

    return open_diff


def dot(page, chart, name):
    return page.locator(f"#{chart} circle[data-tip^='{name}\\a ']")


def test_the_page_leads_with_what_is_broken_and_keeps_names_as_text(diff_page):
    page = diff_page(A, B)
    assert page.inner_text("h1") == "There is 1 broken scale in B."
    assert "calib lint" in page.inner_text("#remedy")
    assert names(page, "changed") == ["dead", "l10", "l9", NASTY]
    assert names(page, "list-2") == [NASTY + "2"]
    assert page.locator("#scatter circle").count() == page.locator("#ratios circle").count() == 5
    page.locator("#ratios circle.up").first.hover()
    assert page.inner_text("#tip") == f"{NASTY}\n254 → 381"


@pytest.mark.parametrize("chart", ["scatter", "ratios"])
def test_a_dot_leads_to_its_row_even_if_filtered_out_or_unchanged(diff_page, chart):
    page = diff_page(A, B)
    page.fill("#changed input", "dead")
    dot(page, chart, "l9").click()
    assert focused_row(page) == ("changed", "l9")
    dot(page, chart, "same").click()
    assert focused_row(page) == ("unchanged", "same")


def test_the_keyboard_walks_the_dots(diff_page):
    page = diff_page(A, B)
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#tip").startswith("l9\n")
    page.keyboard.press("Enter")
    assert focused_row(page) == ("changed", "l9")


def test_dots_and_rows_agree_on_direction_however_small_the_change(diff_page):
    page = diff_page({"up": 1, "down": 1, "same": 1}, {"up": 1 + 2e-7, "down": 1 - 2e-7, "same": 1})
    heights = [float(dot(page, "ratios", name).get_attribute("cy")) for name in ("up", "same", "down")]
    assert heights[0] + 50 < heights[1] < heights[2] - 50
    for name in ("up", "down"):
        bar = colours(page, f"#changed tr:has(td:text-is('{name}')) .swing i")
        assert bar == colours(page, f"circle[data-tip^='{name}']") == colours(page, f".legend .{name}")


@pytest.mark.parametrize("broken", [0, math.nan])
def test_a_broken_scale_is_drawn_apart_from_every_change(diff_page, broken):
    page = diff_page({"to": 1, "from": broken, "x": 1, "y": 2}, {"to": broken, "from": 1, "x": 1.01, "y": 2})
    for chart in ("scatter", "ratios"):
        top = min(float(line.get_attribute("y1")) for line in page.locator(f"#{chart} line.grid").all())
        dots = page.locator(f"#{chart} circle.broken").all()
        assert [float(each.get_attribute("cy")) < top - 20 for each in dots] == [True, True]
    check_legends(page)


def test_the_effects_fit_a_phone_and_paper_and_the_charts_follow(diff_page, tmp_path):
    names_ = [f"/model/backbone/stage.{i}/blocks.0/conv/Conv_output_0" for i in range(4)]
    statistics_of(dict.fromkeys(names_, gaussian(2000))).write(tmp_path / "s")
    a, b = (
        dict(zip(names_, ranges, strict=True)) for ranges in ((0.03, 0.01, 0.03, 1), (0.03, 0.03, 0.2, 2))
    )
    page = diff_page(a, b, "--stats", tmp_path / "s")
    sort(page, "changed", "SQNR B")
    assert names(page, "changed") == names_[1:]
    check_legends(page)
    check_fits_a_phone(page)
    check_prints(page)


def test_every_column_sorts_by_what_it_shows(diff_page):
    page = diff_page(A, B)
    assert page.inner_text("#changed th[aria-sort=descending]") == "size"
    orders = {
        "change": ["dead", "l10", NASTY, "l9"],
        "size": ["dead", "l10", "l9", NASTY],
        "range B": ["dead", "l9", "l10", NASTY],
        "range A": ["l9", NASTY, "dead", "l10"],
    }
    for title, order in orders.items():
        assert (sort(page, "changed", title), names(page, "changed")) == ("descending", order)
    assert (sort(page, "changed", "tensor"), names(page, "changed")) == (
        "ascending",
        [NASTY, "dead", "l9", "l10"],
    )


def test_the_filter_matches_names_only_takes_wildcards_and_survives_back(diff_page):
    a = {"1": 1, "2": 2, "3": 3, "conv[0]": 5, "conv.1": 6}
    page = diff_page(a, {"2": 1, "3": 2, "4": 3, "conv[0]": 6, "conv.1": 7})
    assert page.locator("#changed .tag").count() == 2
    found = {
        "renumbered": [],
        "CONV": ["conv[0]", "conv.1"],
        "c*1": ["conv.1"],
        "[0]": ["conv[0]"],
        "conv?1": ["conv.1"],
    }
    for text, expected in found.items():
        page.fill("#changed input", text)
        assert (names(page, "changed"), page.inner_text("#changed output")) == (
            expected,
            f"{len(expected)} of 4",
        )
    page.goto("about:blank")
    page.go_back()
    assert len(names(page, "changed")) == (1 if page.input_value("#changed input") else 4)


def test_long_names_that_differ_in_the_middle_stay_apart(diff_page):
    long = [f"/model/{'encoder/' * 9}layer.{i}/{'attention/' * 9}output_0" for i in range(2)]
    page = diff_page(dict.fromkeys(long, 1), dict(zip(long, (3, 2), strict=True)))
    check_fits_a_phone(page)
    assert names(page, "changed") == long
    assert page.locator("td.name").evaluate_all(
        "(all) => all.every((td) => td.scrollWidth <= td.clientWidth)"
    )


def test_ten_thousand_tensors_make_a_small_page_with_few_rows_at_a_time(diff_page, tmp_path):
    a = {f"/model/block.{i}/conv/Conv_output_0": 1 for i in range(10_000)}
    page = diff_page(a, {name: 3 - i / 10_000 for i, name in enumerate(a)})
    assert (tmp_path / "d.html").stat().st_size < 10e6
    assert page.locator("tbody tr").count() == 500
    page.focus("#ratios")
    page.keyboard.press("End")
    page.keyboard.press("Enter")
    assert focused_row(page) == ("changed", list(a)[-1])
    page.click("#changed [aria-label='Previous rows']")
    assert page.inner_text("#changed .pager span") == "Rows 9,001 to 9,500"
    page.eval_on_selector("#changed .scroll", "(box) => box.scrollTop = 900")
    sort(page, "changed", "range B")
    assert page.eval_on_selector("#changed .scroll", "(box) => box.scrollTop") == 0
    page.fill("#changed input", "*.9876/*")
    assert names(page, "changed") == [list(a)[9876]]
