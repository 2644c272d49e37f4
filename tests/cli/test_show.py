import json

import pytest

from calib import Table


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "t.cache"
    path.write_bytes(
        b"TRT-8601-MinMaxCalibration\nl10: 3f800000\nl2 [red]\x1b[2J: 3f000000\nmask: 7f800000\n"
    )
    return path


def names(outcome):
    return [tensor["name"][:3] for tensor in json.loads(outcome.out)["tensors"]]


def test_text_explains_the_header_and_keeps_names_as_text(cli, table):
    lines = cli("show", table).out.splitlines()
    assert "TensorRT 8.6.1, the min/max calibrator" in lines[0]
    assert lines[2:4] == [
        "Ranges      63.5 to 127, median 127",
        "Bad scales  1 infinite (`calib lint` lists them)",
    ]
    assert lines[-2] == r" 63.5    0.5  3f000000  l2 [red]\x1b[2J"


def test_json_is_strict_and_is_itself_a_table(cli, table):
    out = cli("show", table, "--format", "json").out
    assert json.loads(out)["tensors"][2] == {"name": "mask", "hex": "7f800000", "scale": None, "range": None}
    assert Table.from_bytes(out.encode()) == Table.read(table)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--sort name", ["l2 ", "l10", "mas"]),
        ("--sort range --reverse --top 2", ["mas", "l10"]),
        ("--filter l* --filter ask", ["l10", "l2 ", "mas"]),
        ("--filter [red]", ["l2 "]),
    ],
)
def test_sorting_and_filtering(cli, table, options, expected):
    assert names(cli("show", table, "--format", "json", *options.split())) == expected


def test_a_filter_that_matches_nothing_is_an_error(cli, table):
    outcome = cli("show", table, "--filter", "masks")
    assert (outcome.code, outcome.err) == (2, "error: 'masks' matches no tensor. Did you mean 'mask'?\n")


@pytest.mark.parametrize(
    "command", ["show {}", "lint {}", "diff {0} {0}", "convert {} -o out", "plot {} -o o.png"]
)
def test_a_missing_table_is_an_error(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*command.format("gone.cache").split())
    assert (outcome.code, outcome.err) == (2, "error: gone.cache: no such file. Check the path.\n")
    assert not list(tmp_path.iterdir())
