import io
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calib
from tests.graphs import minmax, weights
from tests.judge.painted import BLIND, FINE, detector, paint
from tests.report.browsing import NASTY, check_fits_a_phone, check_legends, column, names, sort
from tests.support import gaussian, save_model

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


def test_a_detectors_page_says_what_the_json_says(report, cli):
    calib.Table({**FINE, "cells": 1.6}).write("half")
    BLIND.write("blind")
    flags = (*PIXELS, "--compare", "blind", "--sensitivity", "--max-drop", 0.01)
    found, page = report("eval", painted_dataset(), "half", "data.yaml", *flags)
    assert page.text_content("#verdict h2") == "half loses too much to ship."
    assert page.locator("#verdict li").all_text_contents() == found["missed"] != []
    assert page.text_content("#verdict .command") == found["verdict"]["command"]
    assert figure_row(page, "mAP 50-95") == [f"{found['map_int8']:.1%}", "0.0%", "100.0%"]
    assert "[" in figure_row(page, "mAP drop")[0]
    by_name = {each["name"]: f"{each['int8']:.1%}" for each in found["per_class"]}
    assert dict(zip(names(page, "classes"), column(page, "classes", "half"), strict=True)) == by_name
    assert sort(page, "classes", "points lost") == "descending"
    assert names(page, "classes")[0] == "blue"
    assert (names(page, "sizes"), names(page, "layers")) == (["small", "medium"], ["colours"])
    check_legends(page)
    check_fits_a_phone(page)

    first = Path("r.html").read_bytes()
    Path("r.html").unlink()
    assert cli(*shlex.split(page.text_content("#repeat .command"))[1:]).code == 1
    assert Path("r.html").read_bytes() == first


def test_both_models_boxes_lie_on_the_object_in_the_thumbnail(report):
    painted_dataset()
    calib.Table({**FINE, "cells": 1.6}).write("half")
    _, page = report("eval", "m.onnx", "half", "data.yaml", *PIXELS)
    figure = page.locator("figure").first
    # The brightest square that is lost leads: the sixth, which is blue.
    assert figure.locator("code").text_content().endswith("5.png")
    assert figure.locator("figcaption").text_content().startswith("1 of 1 detection lost, 0 new")
    (box,) = figure.locator("rect").all()
    assert box.text_content() == "FP32: blue 0.78"
    red, green, blue = np.asarray(Image.open(io.BytesIO(box.screenshot())))[8:-8, 8:-8, :3].reshape(-1, 3).T
    assert max(red.max(), green.max()) < 60 < 150 < blue.min()


def test_what_only_the_quantized_model_finds_is_drawn_too(report):
    # The dim squares round up, past the confidence.
    calib.Table({**FINE, "cells": 1.0}).write("t")
    _, page = report("eval", painted_dataset(), "t", "data.yaml", *PIXELS, "--confidence", 0.9)
    assert page.locator("figure").first.locator("rect.caution").text_content().startswith("Quantized: ")
    assert page.locator("figure rect.caution").count() == 9


def test_names_labels_and_paths_stay_text(report):
    hostile = NASTY.replace("/", "") + '" onload="alert(1)'
    painted_dataset(classes=(NASTY, NASTY + "2", NASTY + "3"))
    Path("set/images/0.png").rename(f"set/images/{hostile}.png")
    Path("m.onnx").rename(f"{hostile}.onnx")
    BLIND.write(hostile)
    _, page = report("eval", f"{hostile}.onnx", hostile, "data.yaml", *PIXELS)
    assert page.text_content("h1") == f"{hostile}.onnx"
    assert page.text_content("#verdict h2").startswith(hostile)
    assert NASTY in names(page, "classes")
    assert page.locator("figure svg").first.get_attribute("aria-label").endswith(f"{hostile}.png")
    assert page.locator("figure rect").first.text_content() == f"FP32: {NASTY} 0.98"
    check_fits_a_phone(page)


def test_five_thousand_samples_in_thousands_of_classes_make_a_small_page(report):
    text = "m (float[N,3,8,8] x) => (y) { flat = Flatten (x)  [dense] y = MatMul (flat, w) }"
    path, x = save_model("m.onnx", text, w=weights(192, 3000)), gaussian(5000, 3, 8, 8)
    np.save("x.npy", x)
    calib.Table({name: 20 * scale for name, scale in minmax(path, x[:50]).items()}).write("t")
    found, page = report("eval", path, "t", "x.npy")
    assert len(found["per_class"]) > 2000
    assert Path("r.html").stat().st_size < 2**20
    assert (page.locator("figure image").count(), len(names(page, "classes"))) == (12, 500)
    assert page.locator("figcaption").first.text_content().startswith("FP32 says class ")


def test_samples_that_are_no_images_are_listed_with_the_layers_in_float(report):
    text = "m (float[N,8] x) => (y) { [one] a = MatMul (x, v)  r = Tanh (a)  [two] y = MatMul (r, w) }"
    path = save_model("m.onnx", text, v=weights(8, 8), w=weights(8, 128))
    np.save("x.npy", x := gaussian(20, 8))
    calib.export(path, minmax(path, x), "q.onnx", exclude="two")
    _, page = report("eval", path, "q.onnx", "x.npy")
    assert (page.locator("figure").count(), page.locator("figure svg").count()) == (12, 0)
    assert (figure_row(page, "Layers in INT8"), figure_row(page, "Layers in FP32")) == (["1 of 2"],) * 2
    assert names(page, "float-layers") == ["two"]


def test_tunes_page_has_its_steps_its_float_layers_and_the_held_out_figures(report, net, images):
    np.save("x.npy", images)
    found, page = report("tune", net, "x.npy", "-o", "t", "--export", "q.onnx", "--exclude", "stem")
    assert page.text_content(".lead").startswith(f"Evaluated on {found['samples_held_out']} samples")
    assert figure_row(page, "Logit SQNR") == [f"{found[key]:.1f} dB" for key in ("sqnr_db", "table_sqnr_db")]
    assert names(page, "steps") == [each["step"] for each in found["steps"]]
    gains = zip(column(page, "steps", "gain"), column(page, "steps", "kept in"), strict=True)
    gained = sum(float(gain) for gain, kept in gains if kept)
    assert gained == pytest.approx(found["sqnr_db"] - found["method_sqnr_db"], abs=0.2)
    assert (names(page, "float-layers"), len(names(page, "layers")) >= 4) == (["stem"], True)
    assert column(page, "float-layers", "why") == [found["float_layers"][0]["reason"]]
    assert "--exclude stem" in page.text_content("#repeat .command")
    check_fits_a_phone(page)
