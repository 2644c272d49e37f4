"""Files that released commits wrote still open. Never write those in tests/stored again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import calib
from calib import Statistics, Table

STORED = Path(__file__).parent / "stored"
SOURCES = {"folder": "images", "list": "list.txt", "array": "samples.npy"}


def write_samples(folder):
    """The data behind the stored statistics and checkpoints."""
    pixels = (np.arange(24 * 48) ** 2 % 251).astype(np.uint8).reshape(24, 4, 4, 3)
    (folder / "images").mkdir()
    for number, image in enumerate(pixels):
        (folder / f"images/{number}.ppm").write_bytes(b"P6 4 4 255 " + image.tobytes())
    (folder / "list.txt").write_bytes(b"".join(b"images/%d.ppm\n" % number for number in range(24)))
    np.save(folder / "samples.npy", pixels.transpose(0, 3, 1, 2).astype(np.float32).copy() / 256)


@pytest.fixture(params=["0.1.0-50d7695", "0.1.0-f452a9c"])
def project(request, tmp_path, monkeypatch):
    shutil.copytree(STORED / request.param, tmp_path, dirs_exist_ok=True)
    shutil.copy(STORED / "model.onnx", tmp_path)
    write_samples(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["table.json", "table.csv", "int8.onnx"])
def test_every_form_of_a_table_gives_its_scales(project, name):
    cache, other = Table.read("table.cache"), Table.read(name)
    assert cache["x"] == pytest.approx(249 / 255 / 127)
    assert other["x"] == cache["x"]
    assert name == "int8.onnx" or dict(other) == dict(cache)


def test_statistics_give_the_table_that_they_gave(project):
    statistics = Statistics.read("statistics.npz")
    assert statistics.samples == 24
    assert statistics.table("minmax") == Table.read("table.cache")


@pytest.mark.parametrize("source", SOURCES)
def test_a_checkpoint_resumes(project, source):
    assert 0 < Statistics.read(f"{source}.checkpoint").samples < 24
    stream = calib.BatchStream(SOURCES[source], preprocess=None if source == "array" else "unit")
    resumed = calib.collect("model.onnx", stream, checkpoint=f"{source}.checkpoint", resume=True)
    assert resumed.samples == 24
    assert resumed.histograms["x"] == calib.collect("model.onnx", stream).histograms["x"]


def test_a_command_runs_again_over_what_it_wrote(project, cli):
    for line in (
        "run model.onnx images --preset unit --method minmax -o table.cache --stats statistics.npz",
        "convert table.cache -o table.csv --to csv",
        "convert table.cache -o table.json --to json",
        "export model.onnx table.cache -o int8.onnx",
    ):
        result = cli(*line.split())
        assert result.code == 0, result.err


@pytest.mark.slow
def test_the_recipe_of_the_first_manual_runs(cli, tmp_path, monkeypatch):
    shutil.copy(STORED / "0.1.0-f452a9c/calib.toml", tmp_path)
    (tmp_path / "datasets").symlink_to(STORED.parents[1] / "datasets")
    monkeypatch.chdir(tmp_path)
    for line in ("run", "lint", "eval", "export", "table --method minmax -o minmax.cache"):
        result = cli(*line.split(), "--recipe", "calib.toml")
        assert result.code == 0, f"{line}\n{result.err}"
    assert Table.read("fashion.int8.onnx")["image"] == Table.read("fashion.cache")["image"]
