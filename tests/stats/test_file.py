import json
from pathlib import Path

import numpy as np
import pytest

import calib
from calib import CalibError, Statistics
from tests.support import gaussian, save_model

# Each is from the first release of its version. Never write them again: later releases must open them as they are.
STORED = Path(__file__).parent / "stored"


def test_version_1_opens_whole():
    statistics = Statistics.read(STORED / "version-1.npz")
    assert [(each.name, each.op, each.inputs, each.scale_from) for each in statistics.tensors] == [
        ("x", "Input", (), None),
        ("r", "Relu", ("x",), None),
        ("y", "Flatten", ("r",), "r"),
    ]
    x = statistics.histograms["x"]
    assert (x.minimum, x.maximum, x.total, x.zeros, x.negative_infinities) == (-8, 7.75, 64, 1, 1)
    assert (statistics.samples, statistics.provenance.replay_batch_size) == (13, 4)
    assert statistics.table().to_bytes() == (STORED / "version-1.cache").read_bytes()


def test_version_2_opens_whole():
    statistics, older = (Statistics.read(STORED / f"version-{version}.npz") for version in (2, 1))
    assert statistics.halves == older.halves
    assert statistics.table().to_bytes() == (STORED / "version-1.cache").read_bytes()
    samples = np.load(STORED / "samples.npy")
    assert statistics.extremes == {
        "x": np.abs(samples).max(1).argmax(),
        **dict.fromkeys("ry", samples.max(1).argmax()),
    }
    assert sorted(statistics.summaries.positions) == list(range(13))
    assert older.extremes == {}


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_resumes(tmp_path, version):
    (tmp_path / "c").write_bytes((STORED / f"version-{version}.checkpoint").read_bytes())
    assert Statistics.read(tmp_path / "c").provenance.parts[0].resume_at == 12
    stream = calib.BatchStream(STORED / "samples.npy", 4)
    resumed = calib.collect(
        STORED / "model.onnx", stream, match_tensorrt=True, checkpoint=tmp_path / "c", resume=True
    )
    assert resumed.extremes == Statistics.read(STORED / f"version-{version}.npz").extremes
    assert resumed.halves == Statistics.read(STORED / "version-1.npz").halves
    assert resumed.table().to_bytes() == (STORED / "version-1.cache").read_bytes()


def test_the_tensors_inside_fused_kernels_are_stored(tmp_path):
    text = "g (float[N, 4] x) => (float[N, 4] y) { product = MatMul(x, w)  y = Relu(product) }"
    calib.collect(save_model(tmp_path / "m.onnx", text, w=gaussian(4, 4)), gaussian(3, 4)).write(
        tmp_path / "s"
    )
    assert "product" in Statistics.read(tmp_path / "s").fused
    assert "x" not in Statistics.read(tmp_path / "s").fused


def test_writing_and_reading_lose_nothing(tmp_path):
    before = calib.collect(
        calib.demo().model, calib.BatchStream(calib.demo().images, preprocess="ssd", samples=1)
    )
    before.write(tmp_path / "no-suffix")
    after = Statistics.read(tmp_path / "no-suffix")
    assert (after.tensors, after.halves, after.provenance) == (
        before.tensors,
        before.halves,
        before.provenance,
    )


def test_numpy_alone_opens_it():
    with np.load(STORED / "version-1.npz", allow_pickle=False) as file:
        assert json.loads(file["about"].tobytes())["version"] == 1
        assert file["counts"][: file["bins"][0].sum()].sum() == 64


def edited_about(**changes):
    return lambda arrays: np.frombuffer(
        json.dumps(json.loads(arrays["about"].tobytes()) | changes).encode(), np.uint8
    )


@pytest.mark.parametrize(
    ("key", "edit", "message"),
    [
        ("about", edited_about(version=3), "Upgrade calib"),
        ("about", edited_about(format="other"), "not a statistics file"),
        ("about", edited_about(tensors=[{"name": 3}]), "int where str belongs"),
        ("about", lambda arrays: np.array([{}]), "pickled"),
        ("keys", lambda arrays: arrays["keys"][::-1], "damaged"),
        ("counts", lambda arrays: -arrays["counts"], "count is out of range"),
        ("extremes", lambda arrays: arrays["extremes"] * 2, "contradict"),
        ("bins", lambda arrays: arrays["bins"] + 1, "wrong shape"),
        ("levels", lambda arrays: arrays["levels"] * np.nan, "summary is out of range"),
        ("about", edited_about(summarised=["r", "y", "z"]), "lacks its summary"),
    ],
)
def test_a_file_that_is_not_as_written_is_refused(tmp_path, key, edit, message):
    arrays = dict(np.load(STORED / "version-2.npz"))
    np.savez(tmp_path / "s.npz", **arrays | {key: edit(arrays)})
    with pytest.raises(CalibError, match=f"s.npz.*{message}"):
        Statistics.read(tmp_path / "s.npz")


def test_it_shows_itself_in_a_notebook():
    statistics = Statistics.read(STORED / "version-1.npz")
    assert statistics.to_frame().loc["r", "maximum"] == 7.75
    assert "3 tensors over 13 samples" in statistics._repr_html_()
