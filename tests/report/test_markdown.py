import re
import shlex
from html import unescape
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import calib
from calib.findings import Finding, Findings
from calib.quantize.result import Outcome, Result
from calib.report.markdown import prose

ROOT = Path(__file__).parents[2]


def rendered(markdown):
    return MarkdownIt("commonmark").enable("table").render(markdown)


@pytest.mark.slow
def test_the_guides_job_passes_a_good_table_and_fails_a_bad_one(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("datasets").symlink_to(ROOT / "datasets")
    guide = (ROOT / "docs/guides/ci.md").read_text("utf-8")
    Path("calib.toml").write_text(re.findall(r"```toml\n(.*?)```", guide, re.DOTALL)[0])
    command = shlex.split(re.findall(r"- run: calib (.*) >>", guide)[0])
    demo = calib.demo()
    statistics = calib.collect(demo.model, calib.BatchStream(demo.images, preprocess=demo.preprocess))
    for method, code, word in (("mse", 0, "Passed."), ("entropy", 1, "Failed.")):
        statistics.table(method).write("fashion.cache")
        outcome = cli(*command)
        assert (outcome.code, word in outcome.out, "Missed:" in outcome.out) == (code, True, bool(code))
        assert "<table>" in rendered(outcome.out)
        assert len(outcome.out) < 2000


@pytest.mark.parametrize("speeds", [("Quick.", "Quick."), ("Quick.", "Slow."), ("Quick.",)])
def test_each_forecast_of_speed_is_given_once(speeds):
    outcomes = [Outcome(f"t{n}", "cache", speed=speed) for n, speed in enumerate(speeds)]
    text = calib.to_markdown(Result(model_name="m", outcomes=outcomes))
    assert {text.count(speed) for speed in speeds} == {1}


def test_names_stay_text_and_no_sample_is_named():
    name = "<img src=x> @all $x$"
    findings = Findings(
        Finding("all-zero", "warning", f"{name}{n}", f"'{name}{n}' is 0.", "") for n in range(99)
    )
    result = Result(
        model_name=name, outcomes=[Outcome(name, "cache")], findings=findings, skipped=["secret.png"]
    )
    html = rendered(calib.to_markdown(result))
    assert not re.search(r"<img|@|\$|secret", re.sub("<code>.*?</code>", "", html))
    assert "secret" not in html
    assert "1 bad sample" in html
    assert html.count("warning") == 1


@pytest.mark.parametrize(
    "name",
    [
        "<b>x</b>",
        "$x$",
        "a|b",
        "`c``",
        "*d* @e #1",
        "www.a.b",
        ":smile:",
        "[a](b)",
        "_a_",
        "&lt;",
        "a\\",
        "~~a~~",
        "![a]",
    ],
)
def test_markdown_keeps_a_name_in_a_sentence_as_text(name):
    html = MarkdownIt("commonmark").enable("strikethrough").renderInline(prose(f"See {name}, or 2.5% (dog)."))
    assert unescape(re.sub("</?code>", "", html)) == f"See {name}, or 2.5% (dog)."
    assert not re.search(r"[<@#$*_`|&~!]|www|:smile", re.sub("<code>.*?</code>", "", html))


def test_a_quoted_command_is_one_piece_of_code():
    assert prose("Do as `calib build` does.") == "Do as `calib build` does."
