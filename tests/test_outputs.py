"""No output destroys a file of the user's, and none is ever half written."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import calib
from calib import CalibError, Statistics, Table
from calib.files import read_bytes
from calib.outputs import together
from calib.table.formats.detect import WRITERS

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")

STATISTICS = Path(__file__).parent / "stats/stored/version-1.npz"
OLD, NEW = Table({"x": 1.0}), Table({"x": 2.0})
# Several of these would parse as a table of ranges.
TEXTS = {
    "recipe.toml": 'model = "net.onnx"\nthreads = 1\n',
    "labels.txt": "a.png 3\nb.png 1\n",
    "classes.txt": "1\n0\n",
    "boxes.txt": "0 0.5 0.5 0.25 0.25\n",
    "labels.json": '{"a.png": [0, 1]}',
    "data.yaml": "nc: 3\n",
    "index.html": "<!doctype html><p>Mine</p>",
}
USERS_FILES = [*TEXTS, "net.onnx", "trained.onnx", "weights.bin", "x.npy", "x.npz", "sample.png"]


@pytest.fixture(scope="module")
def template(tmp_path_factory, net, images, table):
    folder = tmp_path_factory.mktemp("project")
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    shutil.copy(net, folder)
    onnx.save(onnx.load(net), folder / "split.onnx", save_as_external_data=True, location="weights.bin")
    np.save(folder / "x.npy", images[:40])
    np.savez(folder / "x.npz", about=images[:2])
    Image.new("RGB", (8, 8)).save(folder / "sample.png")
    table.write(folder / "t.cache")
    calib.collect(net, images[:4]).write(folder / "s.npz")
    calib.export(net, table, folder / "q.onnx")
    # A Q/DQ model as quantization-aware training leaves it.
    trained = onnx.load(folder / "q.onnx")
    del trained.metadata_props[:]
    (folder / "trained.onnx").write_bytes(trained.SerializeToString().replace(b"_qdq", b"_out"))
    return folder


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    """Returns a function that gives every file's content."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda: {path.name: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    "line",
    [
        "run net.onnx x.npy -o",
        "run net.onnx x.npy --stats",
        "run net.onnx x.npy --report",
        "run q.onnx x.npy --float-model",
        "tune net.onnx x.npy -o",
        "tune net.onnx x.npy --export",
        "table s.npz --method mse -o",
        "merge s.npz -o",
        "export --recipe recipe.toml net.onnx t.cache -o",
        "eval net.onnx t.cache x.npy --report",
        "diff t.cache t.cache --html",
        "convert t.cache --to ort-cache -o",
        "plot t.cache -o",
    ],
)
def test_no_command_replaces_a_file_of_the_user(cli, project, line):
    before = project()
    for name in USERS_FILES:
        result = cli(*line.split(), name)
        assert (result.code, name in result.err, "Traceback" in result.err) == (2, True, False), result.err
        assert project() == before


@pytest.mark.parametrize(
    "write",
    [
        *(lambda path, format=format: NEW.write(path, format) for format in WRITERS),
        lambda path: Statistics.read("s.npz").write(path),
        lambda path: calib.export("net.onnx", "t.cache", path),
    ],
    ids=[*WRITERS, "statistics", "model"],
)
def test_a_writer_replaces_only_what_it_could_have_written(project, write):
    Path("empty").touch()
    for name in "new", "new", "empty":
        write(name)
    before = project()
    for name in USERS_FILES:
        with pytest.raises(CalibError, match=f"{name} .*would be overwritten"):
            write(name)
    assert project() == before


@pytest.mark.parametrize("name", ["x.npy", "labels.txt", "net.onnx"])
def test_the_calibrator_keeps_no_table_in_a_file_of_the_user(project, name):
    before = project()
    with pytest.raises(CalibError, match=name):
        calib.Int8EntropyCalibrator(calib.BatchStream("x.npy"), table_path=name).calibrate("net.onnx")
    assert project() == before


@pytest.mark.parametrize(
    "line",
    [
        "run net.onnx x.npy -o q.onnx",
        "run trained.onnx x.npy --float-model q.onnx",
        "run net.onnx x.npy -o same --stats same",
        "export net.onnx q.onnx -o q.onnx",
        "export net.onnx t.cache -o t.cache",
        "merge s.npz -o s.npz",
    ],
)
def test_an_output_replaces_no_input_and_no_output_of_another_kind(cli, project, line):
    before = project()
    assert "would be overwritten" in cli(*line.split()).err
    assert project() == before


@pytest.mark.parametrize(
    "line",
    [
        "run q.onnx x.npy --method mse --float-model float.onnx -o dla.cache",
        "table s.npz --method mse -o t.cache --report r.html",
        "plot t.cache -o plot.png",
        "plot t.cache -o plot.svg",
        "plot t.cache -o plot.pdf",
    ],
)
def test_a_command_can_be_repeated(cli, project, line):
    for _ in range(2):
        result = cli(*line.split())
        assert result.code == 0, result.err


@pytest.mark.parametrize("old", [b"TRT-8601-EntropyCalibration2\nz: 3c0", b"1\r\nz: 3c010a14\r\n"])
def test_a_cache_is_replaced_even_if_damaged_or_for_another_model(tmp_path, old):
    (tmp_path / "t").write_bytes(old)
    NEW.write(tmp_path / "t")
    assert Table.read(tmp_path / "t") == NEW


def test_files_that_belong_together_appear_together_or_not_at_all(tmp_path):
    def write_both(second):
        with together():
            NEW.write(first)
            assert Table.read(first) == OLD
            NEW.write(second)

    OLD.write(first := tmp_path / "first")
    with pytest.raises(CalibError, match="folder does not exist"):
        write_both(tmp_path / "absent/second")
    assert (Table.read(first), list(tmp_path.iterdir())) == (OLD, [first])
    write_both(tmp_path / "second")
    assert Table.read(first) == Table.read(tmp_path / "second") == NEW


@pytest.mark.slow
def test_a_run_that_stops_at_its_second_output_leaves_the_first_as_it_was(cli, project, monkeypatch):
    flushed = []

    def stop_at_the_second(descriptor):
        flushed.append(descriptor)
        if len(flushed) == 2:
            raise KeyboardInterrupt

    before = project()
    monkeypatch.setattr("os.fsync", stop_at_the_second)
    assert cli("tune", "net.onnx", "x.npy", "--export", "q.onnx", "-o", "t.cache").code == 130
    assert project() == before


def test_a_report_that_fails_does_not_cost_the_table(cli, project, monkeypatch):
    monkeypatch.setattr("jinja2.Template.render", lambda *_, **__: 1 / 0)
    assert cli("run", "net.onnx", "x.npy", "--method", "mse", "-o", "new", "--report", "r.html").code == 2
    assert "x" in Table.read("new")


WRITE = "import calib, sys; s = calib.Statistics.read(sys.argv[1]); what = {what}; {sabotage}; what.write(sys.argv[2])"
# A limit on file size fails a write partway, as a full disk does.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))"
KILL = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "content"),
    [("s", STATISTICS.read_bytes()), ("s.table()", OLD.to_bytes())],
    ids=["statistics", "table"],
)
@pytest.mark.parametrize("sabotage", [FULL_DISK, KILL], ids=["full disk", "kill"])
def test_a_failed_write_leaves_the_old_file_whole(tmp_path, what, content, sabotage):
    (old := tmp_path / "old").write_bytes(content)
    command = [sys.executable, "-B", "-c", WRITE.format(what=what, sabotage=sabotage), STATISTICS, old]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(calib.__file__).parent.parent)
    assert old.read_bytes() == content
    if sabotage == KILL:
        assert result.returncode == -9
    else:
        assert "old cannot be written (File too large)" in result.stderr
        assert list(tmp_path.iterdir()) == [old]


def test_a_link_and_the_permissions_survive_a_write(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    NEW.write(link)
    assert (link.is_symlink(), Table.read(real), real.stat().st_mode & 0o777) == (True, NEW, 0o600)


def test_standard_output_that_leads_to_a_log_adds_to_it(capfd):
    print("earlier", flush=True)
    NEW.write("/dev/stdout")
    assert capfd.readouterr().out == f"earlier\n{NEW.to_bytes().decode()}"


def test_a_file_above_the_limit_is_refused(tmp_path):
    (tmp_path / "big").write_bytes(bytes(2**20 + 1))
    with pytest.raises(CalibError, match="limit of 1 MiB"):
        read_bytes(tmp_path / "big", 2**20)
