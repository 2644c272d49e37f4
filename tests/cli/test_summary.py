"""What `calib run` prints."""

import json
import re
import shutil

import pytest

import calib

DEMO = calib.demo()
RUN = "run", DEMO.model, DEMO.images, "--preset", "unit", "--samples", 40


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_demo_writes_under_the_current_folder_and_loses_nothing_where_entropy_does(cli, tmp_path):
    result = cli("run")
    assert (result.code, "warning" in result.err) == (0, False)
    assert {path.name for path in (tmp_path / "calib-demo").iterdir()} == {
        f"fashion.{suffix}" for suffix in ("cache", "html", "npz")
    }
    for words in ("24 tensors", "500 samples", "0 to 1 ('image')", "10 of 10", "calib-demo/fashion.cache"):
        assert words in result.out
    exact, ours, entropy = map(float, re.findall(r"([\d.]+)% (?:in float|with th|with plain)", result.out))
    assert entropy < exact - 5
    assert ours >= exact - 0.5


def test_the_json_has_the_verdict_and_what_was_measured(cli):
    outcome = cli(*RUN, "--stats", "s.npz", "--format", "json")
    result = json.loads(outcome.out)
    expected = {
        "method": "auto",
        "samples": 40,
        "samples_held_out": 10,
        "warnings": [],
        "float_layers": [],
        "float_macs_share": 0,
        "files": {"table": "fashion.cache", "statistics": "s.npz"},
    }
    assert (result.items() >= expected.items(), result["verdict"]["grade"]) == (True, "good")
    assert result["measured"]["based_on"] == next(step["step"] for step in result["steps"] if step["kept"])
    assert "warning" not in outcome.err


def test_a_named_method_is_said_to_be_unmeasured(cli):
    printed = cli(*RUN, "--method", "minmax").out
    assert ("was not measured" in printed, "It is for TensorRT 10.3" in printed) == (True, True)
    result = json.loads(cli(*RUN, "--percentile", 99, "--format", "json").out)
    assert (result["method"], result["measured"], result["verdict"]) == ("percentile", None, None)


@pytest.mark.parametrize("flags", [("--percentile", 99), ("--p", 2), ("--match-tensorrt",)])
def test_auto_takes_no_other_methods_flag(cli, flags):
    outcome = cli(*RUN, "--method", "auto", *flags)
    assert (outcome.code, flags[0] in outcome.err) == (2, True)


def test_files_that_are_no_samples_are_counted(cli, tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(DEMO.images, "images")
    for name in ("a.heic", "b.heic"):
        (tmp_path / "images" / name).write_text("x")
    run = "run", DEMO.model, "images", "--preset", "unit", "--samples", 4, "--method", "minmax"
    assert "2 .heic files" in cli(*run).out
    assert json.loads(cli(*run, "--format", "json").out)["passed_over"] == {".heic": 2}
