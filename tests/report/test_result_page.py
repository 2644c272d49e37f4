"""The page of a result, in a browser."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calib
from calib.findings import Findings
from calib.quantize.result import Outcome, Result, StepRow
from calib.stats.checks import check
from tests.audit.made_statistics import statistics_of
from tests.judge.painted import BLIND, FINE, detector, paint
from tests.report.browsing import (
    NASTY,
    check_fits_a_phone,
    check_legends,
    check_prints,
    column,
    focused_row,
    names,
    sort,
)
from tests.support import gaussian

pytestmark = pytest.mark.slow

PIXELS = ("--preset", "unit", "--interpolation", "nearest")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(cli, visit, tmp_path):
    """Runs a command, and gives its JSON and its page."""

    def run(*arguments):
        result = cli(*arguments, "--report", "r.html", "--format", "json")
        assert result.code < 2, result.err
        return json.loads(result.out), visit(tmp_path / "r.html")

    return run


def painted_dataset(classes=("red", "green", "blue")):
    paint(Path("set"))
    Path("data.yaml").write_text(json.dumps({"train": "set/images", "val": "set/images", "names": classes}))
    return detector("m.onnx")


def figure_row(page, title):
    return page.locator(f"#figures tr:has(td:text-is('{title}')) td").all_text_contents()[1:]


def test_each_candidate_has_its_own_verdict_gates_and_figures(report):
    BLIND.write("blind")
    FINE.write("fine")
    flags = (*PIXELS, "--compare", "fine", "--sensitivity", "--max-drop", 0.01)
    found, page = report("eval", painted_dataset(), "blind", "data.yaml", *flags)
    blind, fine = found["results"]
    assert page.locator(".verdict.poor h2").all_text_contents() == [blind["verdict"]["headline"]]
    assert page.locator(".verdict.good h2").all_text_contents() == [fine["verdict"]["headline"]]
    assert page.locator(".verdict.poor .missed li").count() == len(blind["missed"]) > 0
    assert page.locator(".verdict.good .missed").count() == 0
    assert "0.01" in page.inner_text("#status")
    assert figure_row(page, "mAP 50-95") == ["100.0%", f"{blind['map_int8']:.1%}", f"{fine['map_int8']:.1%}"]
    for titles, owners in (
        (".gallery h2", ["blind"]),
        ("[id^=sensitivity] h2", [each["name"] for each in found["results"] if "sensitivity" in each]),
    ):
        assert [title.partition(":")[0] for title in page.locator(titles).all_text_contents()] == owners != []
    check_legends(page)
    check_fits_a_phone(page)
    assert page.locator("#figures table").bounding_box()["width"] <= 390
    check_prints(page)


def test_three_candidates_and_their_steps_fit_a_phone(visit, tmp_path):
    demo = calib.demo()
    images = calib.BatchStream(demo.heldout, 50, 1, preprocess=demo.preprocess, labels=demo.heldout_labels)
    table = calib.collect(demo.model, images).table("minmax")
    result = calib.evaluate(
        demo.model, dict.fromkeys(("entropy.cache", "minmax.cache", "q.onnx"), table), images
    )
    steps = [StepRow("mse", 30, 0.1, True, samples=48), StepRow("entropy", 8, 4, False, samples=16)]
    calib.write_report("r.html", replace(result, steps=steps))
    page = visit(tmp_path / "r.html")
    assert column(page, "steps", "samples") == ["48", "16"]
    check_fits_a_phone(page)
    assert page.locator("#figures .scroll").evaluate("(each) => each.scrollWidth <= each.clientWidth")


def test_a_lost_box_lies_on_its_object_is_named_and_can_be_enlarged(report):
    hostile = NASTY.replace("/", "") + '" onload="alert(1)'
    painted_dataset(classes=("red", "green", NASTY))
    Path("set/images/5.png").rename(f"set/images/{hostile}.png")
    calib.Table({**FINE, "cells": 1.6}).write(hostile)
    _, page = report("eval", "m.onnx", hostile, "data.yaml", *PIXELS)
    assert page.text_content(".verdict h2").startswith(hostile)
    figure = page.locator("figure", has_text=f"{hostile}.png")
    assert f"lost: {NASTY}" in figure.locator("figcaption").text_content().replace("1 ", "")
    assert figure.locator("text.lost").text_content() == f"{NASTY} 0.78"
    small = figure.locator("rect.lost").bounding_box()

    figure.locator("button").press("Enter")
    box = page.locator("#enlarged rect.lost")
    assert box.bounding_box()["width"] > 1.5 * small["width"]
    red, green, blue = (
        np.asarray(Image.open(io.BytesIO(box.screenshot())))[12:-12, 12:-12, :3].reshape(-1, 3).T
    )
    assert max(np.median(red), np.median(green)) < 60 < 150 < np.median(blue)


def test_every_tensor_has_a_histogram_and_the_page_agrees_with_its_dialogs(visit, tmp_path):
    bulk = gaussian(20_000)
    stats = statistics_of({"x": bulk, NASTY: bulk, "dead": np.zeros(8), "mask": [0, -3.4e38] * 4})
    table = stats.table("minmax", exclude="mask").with_ranges({NASTY: 1})
    result = Result(
        model_name="<i>m.onnx",
        outcomes=[Outcome("t.cache", "cache")],
        statistics=stats,
        table=table,
        findings=Findings(check(stats, table)),
        skipped=[NASTY],
    )
    calib.write_report("run.html", result)
    page = visit(tmp_path / "run.html")
    assert "not measured" in page.inner_text(".verdict h2")
    assert page.locator(".verdict.good").count() == 0
    assert (names(page, "skipped"), names(page, "tensors")[0]) == ([NASTY], NASTY)

    page.click("#tensors tbody tr")
    assert page.text_content("#tensor-name") == NASTY
    assert column(page, "tensors", "SQNR")[0] in page.inner_text("#tensor dl")
    assert min(page.locator(f"#histogram rect.{each}").count() for each in ("kept", "caution")) > 10
    check_legends(page)
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#tensor .remedy") == page.inner_text("#findings li")
    page.keyboard.press("ArrowRight")
    assert "stays in float" in page.inner_text("#tensor .remedy")
    page.keyboard.press("Escape")

    page.focus("#ranges")
    for key in ("Home", "ArrowRight", "Enter", "Escape"):
        page.keyboard.press(key)
    assert focused_row(page) == ("tensors", NASTY)
    assert (sort(page, "tensors", "peak"), names(page, "tensors")[0]) == ("descending", "mask")
    check_fits_a_phone(page)
    check_prints(page)


def test_ten_thousand_tensors_make_a_small_page():
    values = gaussian(1000)
    stats = statistics_of({f"/model/block.{i}/conv/Conv_output_0": values for i in range(10_000)})
    table = calib.Table(dict.fromkeys(stats.histograms, 0.02))
    result = Result(model_name="m", outcomes=[Outcome("t", "cache")], statistics=stats, table=table)
    calib.write_report("run.html", result)
    assert Path("run.html").stat().st_size < 10e6
