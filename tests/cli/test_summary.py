import json
import shutil

import pytest

import calib

DEMO = calib.demo()
AUTO = (
    "run",
    DEMO.model,
    DEMO.images,
    "--preset",
    "unit",
    "--samples",
    100,
    "--threads",
    1,
    "--method",
    "auto",
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_auto_prints_what_it_measured_beside_entropy(cli, tmp_path):
    result = json.loads(cli(*AUTO, "--format", "json").out)
    measured = result["measured"]
    assert (result["method"], result["warnings"]) == ("auto", [])
    texts = cli(*AUTO, "--report", "r.html").out, (tmp_path / "r.html").read_text(encoding="utf-8")
    for text in texts:
        assert f"auto, based on {measured['based_on']}" in text
        for name in ("auto", "entropy"):
            assert f"SQNR of {measured['results'][name]['sqnr_db']:.1f} dB and" in text


@pytest.mark.parametrize("flags", [("--percentile", 99), ("--p", 2), ("--match-tensorrt",)])
def test_auto_takes_no_other_methods_flag(cli, flags):
    assert (
        f"--method auto chooses its own ranges, so it cannot be used with {flags[0]}."
        in cli(*AUTO, *flags).err
    )


def test_only_the_tables_own_tensors_are_compared_between_halves(cli):
    few = *AUTO[:5], "--samples", 4, "--method", "minmax", "--format", "json"
    first, *rest = json.loads(cli(*few).out)["halves"]["unsettled"]
    assert json.loads(cli(*few, "--exclude", first).out)["halves"]["unsettled"] == rest


def test_minmax_is_advised_against(cli):
    assert "Prefer another method, since minmax" in cli(*AUTO[:-1], "minmax").out


def test_files_that_are_no_samples_are_counted(cli, tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(DEMO.images, "images")
    for name in ("a.heic", "b.heic"):
        (tmp_path / "images" / name).write_text("x")
    run = "run", DEMO.model, "images", "--preset", "unit", "--samples", 4
    assert "2 .heic files" in cli(*run).out
    assert json.loads(cli(*run, "--format", "json").out)["passed_over"] == {".heic": 2}
