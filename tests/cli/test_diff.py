import csv
import json
import os
import re
import shutil
import subprocess
import sys
from html import escape
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from calib import Table
from tests.support import missing, save_model

NAMES = ["<script>x</script>", "=1+1", "[red]", "$x$", "a|b", "`c``", "*d* @e #1"]


@pytest.fixture(autouse=True)
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Table({**dict.fromkeys(NAMES, 1), "kept": 1, "gone": 0.3}).write("a")
    Table({**{name: 8 - place for place, name in enumerate(NAMES)}, "kept": 1, "new": 0.4}).write("b")


def test_exit_codes_are_those_of_diff(cli):
    Table.read("a").with_header("8.6").write("header")
    Table.read("a").with_ranges({"kept": 128}).write("near")
    commands = [
        "a a",
        "a b",
        "a header",
        "a header --ignore-header",
        "a near",
        "a near --tolerance 0.01",
        "a c",
    ]
    assert [cli("diff", *command.split()).code for command in commands] == [0, 1, 1, 0, 1, 0, 2]


def test_text_leads_with_the_verdict_and_says_what_it_cut(cli):
    lines = cli("diff", "a", "b", "--top", "3").out.splitlines()
    assert lines[0] == "Most scales changed."
    assert [line.split() for line in lines[11:13]] == [
        ["×6", "127", "762", "[red]"],
        ["...", "and", "4", "more", "(--top", "0", "lists", "all)"],
    ]


def test_json(cli):
    Table.read("b").with_ranges({"kept": 254}).write("b")
    Table({**Table.read("a"), "kept": 0}).write("a")
    result = json.loads(cli("diff", "a", "b", "--format", "json").out)
    assert result["changed"][0] == {
        "name": "kept",
        "a": 0,
        "b": 2,
        "ratio": None,
        "range_a": 0,
        "range_b": 254,
    }
    assert (result["only_a"], result["only_b"], result["same"]) == (["gone"], ["new"], 0)


def test_csv_holds_no_formula(cli):
    rows = list(csv.DictReader(cli("diff", "a", "b", "--format", "csv").out.splitlines()))
    assert [(row["name"], row["ratio"]) for row in rows[:2]] == [(NAMES[0], "8"), ("'=1+1", "7")]
    assert [row["status"] for row in rows[-3:]] == ["changed", "only_a", "only_b"]


def test_markdown_renders_every_name_as_code(cli):
    html = MarkdownIt("commonmark").enable("table").render(cli("diff", "a", "b", "--format", "markdown").out)
    assert "<script>" not in html
    for name in NAMES:
        assert f"<td><code>{escape(name)}</code></td>" in html


def test_rows_follow_the_graph_on_request(cli):
    model = save_model("m.onnx", "g (float[1] z) => (float[1] a) { m = Relu(z) a = Neg(m) }")
    Table({"a": 1, "m": 1, "z": 1}).write("a")
    Table({"a": 2, "m": 9, "z": 3}).write("b")
    result = json.loads(cli("diff", "a", "b", "--model", model, "--sort", "graph", "--format", "json").out)
    assert [change["name"] for change in result["changed"]] == ["z", "m", "a"]
    assert result["kind"] == "preprocessing"
    assert "Add --model or --stats" in cli("diff", "a", "b", "--sort", "graph").err


def test_the_report_never_replaces_a_table(cli):
    assert cli("diff", "a", "b", "--html", "b").code == 2
    assert len(Table.read("b")) == 9


def test_the_documented_git_driver_works():
    if not shutil.which("git") or not shutil.which("bash"):
        missing("git or bash is absent")
    manual = (Path(__file__).parents[2] / "docs/workbench.md").read_text(encoding="utf-8")
    (set_up,) = re.findall(r"```sh\n([^`]*diff\.calib\.command[^`]*)```", manual)
    script = f"""
        git init -q .
        {set_up.replace("calib diff", f"{sys.executable} -m calib diff")}
        cp a m.cache; git add m.cache; git diff --cached; cp b m.cache; git diff"""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    out = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, check=True).stdout
    assert b"Only in B: 9" in out
    assert b"Most scales changed." in out
