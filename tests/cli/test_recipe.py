import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calib
from calib.cli.app import COMMANDS
from tests.graphs import residual_net

ROOT = Path(__file__).parents[2]
SHARED = 'model = "net.onnx"\ndata = "images"\nthreads = 1\nmethod = "entropy"\n'


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Writes a recipe into a project's folder, which is not the current one."""
    (tmp_path / "project/images").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    residual_net(tmp_path / "project/net.onnx")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(f"project/images/{number}.ppm")

    def write(text, encoding="utf-8"):
        Path("project/calib.toml").write_bytes(text.encode(encoding, "surrogateescape"))
        return "--recipe=project/calib.toml"

    return write


def preprocessing(path="project/s.npz"):
    return calib.Statistics.read(path).provenance.preprocessing


@pytest.mark.slow
def test_the_manuals_recipe_runs(cli, tmp_path, monkeypatch):
    text = (ROOT / "docs/commands.md").read_text()
    (tmp_path / "datasets").symlink_to(ROOT / "datasets")
    (tmp_path / "calib.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    for line in re.search(r"```sh\n(.*?)```", text, re.DOTALL)[1].splitlines():
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.code == 0, f"{line}\n{result.err}"
    assert (tmp_path / "fashion.int8.onnx").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_gives_what_its_flags_would(cli, recipe, encoding):
    text = (
        SHARED
        + 'mean = [0.5, 0.4, 3e-1]\nbgr = true\ntrt_version = 10.10\nexclude = "Relu"\ntolerance = 0.1\n'
    )
    given = recipe(text.replace("\n", "\r\n") + '[run]\r\noutput = "a.cache"', encoding)
    assert cli("run", given).code == 0
    flags = (
        "--mean 0.5,0.4,0.3 --bgr --trt-version 10.10 --exclude Relu --threads 1 --method entropy -o b.cache"
    )
    assert cli("run", "project/net.onnx", "project/images", *flags.split()).code == 0
    assert Path("project/a.cache").read_text() == Path("b.cache").read_text()


def test_flags_win_over_a_commands_table_and_that_over_the_shared_keys(cli, recipe):
    Path("project/p.py").write_text("def f(pixels): return pixels.transpose(2, 0, 1)")
    text = (
        SHARED.replace("entropy", "percentile")
        + 'preset = "ssd"\nsamples = 1\npercentile = 99\nstats = "s.npz"\n'
    )
    given = recipe(text + '[run]\nsamples = 2\npreprocess = "p.py:f"\nformat = "json"')
    assert json.loads(cli("run", given).out)["samples"] == 2
    assert preprocessing().startswith("function f")
    result = json.loads(cli("run", given, "--samples", 3, "--preset", "raw", "--method", "minmax").out)
    assert (result["samples"], preprocessing()) == (3, "stretch, RGB, (x / 1 - 0) / 1")


def test_typed_arguments_replace_the_recipes_from_the_first(cli, recipe):
    given = recipe(SHARED + 'preset = "unit"\nformat = "json"')
    assert json.loads(cli("run", "project/net.onnx", given).out)["samples"] == 4
    assert json.loads(cli("run", "project/net.onnx", "project/images/0.ppm", given).out)["samples"] == 1
    assert json.loads(cli("eval", "project/net.onnx", "net.cache", given).out)["results"][0]["samples"] == 4
    assert "other.onnx: no such file" in cli("eval", "other.onnx", "net.cache", given).err


def test_a_recipe_without_a_model_does_not_run_the_demo(cli, recipe):
    result = cli("run", recipe('data = "images"'))
    assert (result.code, "has no 'model'" in result.err) == (2, True)


def test_lint_knows_the_recipes_exclusions(cli, recipe):
    given = recipe(SHARED + 'preset = "unit"\nexclude = "Relu"')
    cli("run", given)
    assert "missing-tensor" in cli("lint", "net.cache", "--model", "project/net.onnx").out
    assert "missing-tensor" not in cli("lint", "net.cache", given).out


def test_a_gate_in_the_recipe_fails_the_command(cli, recipe):
    assert cli("run", recipe(SHARED + 'preset = "unit"')).code == 0
    assert cli("run", recipe(SHARED + 'preset = "raw"'), "-o", "raw.cache").code == 0
    for tolerance, code in (1000, 0), (0.5, 1):
        assert cli("diff", "net.cache", "raw.cache", recipe(f"[diff]\ntolerance = {tolerance}")).code == code


@pytest.mark.parametrize("name", [name for names in COMMANDS.values() for name in names])
def test_every_command_checks_the_whole_recipe(cli, recipe, name):
    result = cli(name, recipe("[tune]\nmax-flaot = 1"))
    assert result.code == 2
    assert "calib tune has no flag or argument 'max-flaot'. Did you mean 'max-float'?" in result.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('perset = "unit"', "'perset'. Did you mean 'preset'?"),
        ("[evl]", "[evl] is not a command. Did you mean 'eval'?"),
        ('[export]\npreset = "unit"', "go above the first [table]"),
        ('recipe = "other.toml"', "no command has a flag or argument 'recipe'"),
        ('output = "x"', "Move it under one"),
        ("preset = unit", "line 1"),
        ('model = "C:\\Users\\m.onnx"', "single quotes"),
        ('bgr = "false"', "'bgr' is a switch"),
        ("samples = true", "'samples' takes one value"),
        ("samples = 0", "'samples' cannot be used"),
        ('model = ["a", "b"]', "'model' takes one value"),
    ],
)
def test_mistakes_name_the_file_and_the_key(cli, recipe, text, message):
    result = cli("run", recipe(text))
    assert result.code == 2
    assert result.err.startswith("error: project/calib.toml")
    assert message in result.err
