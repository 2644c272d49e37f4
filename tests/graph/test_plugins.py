import numpy as np
import pytest

import calib
from calib import CalibError, CalibWarning
from calib.stats.histogram import Histogram
from tests.support import save_model

SAMPLES = np.float32([[1, -2]])


@pytest.fixture(params=["Scale_TRT", "acme.Scale_TRT"])
def model(request, tmp_path):
    text = f"""g (float[N, 2] x) => (float[N, 2] y) {{
        before = Neg(x)
        scaled = {request.param}<factor = 3.0, plugin_version = "1">(before, bias)
        y = Relu(scaled)
    }}"""
    return save_model(tmp_path / "m.onnx", text, bias=np.float32(1))


@calib.plugin("Scale_TRT")
def scale(x, bias, *, factor):
    return x.astype(np.float64) * factor + bias


def test_without_a_reference_the_rest_is_calibrated(model):
    with pytest.warns(CalibWarning, match="2 tensors behind Scale_TRT node 'scaled'.*'scaled', 'y'"):
        assert list(calib.collect(model, SAMPLES).table()) == ["x", "before"]


def test_with_a_reference_calibration_runs_through_it(model):
    assert calib.collect(model, SAMPLES, plugins=[scale]).histograms["y"] == Histogram.of([0, 7])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(x): pass", "defines no plugin reference"),
        ("import absent_module", r"failed to load: ModuleNotFoundError.*line 1"),
        (
            "import calib\n@calib.plugin('Scale_TRT')\ndef f(*x, factor): return 1 / 0",
            r"ZeroDivisionError.*line 3",
        ),
        ("import calib\n@calib.plugin('Scale_TRT')\ndef f(*x, factor): pass", "must return 1 array"),
    ],
)
def test_a_faulty_file_is_explained(model, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(CalibError, match=message):
        calib.collect(model, SAMPLES, plugins=tmp_path / "mine.py")


def test_a_checkpoint_resumes_however_the_missing_reference_was_worded(model, tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0, "resume": True}
    samples = np.concatenate([SAMPLES] * 3)
    monkeypatch.setattr("calib.errors.speaks_in_flags", True)
    with pytest.warns(calib.CalibWarning, match="with --plugin"):
        whole = calib.collect(model, samples, **options)
    assert options["checkpoint"].exists()
    monkeypatch.setattr("calib.errors.speaks_in_flags", False)
    with pytest.warns(calib.CalibWarning, match="with plugins"):
        assert calib.collect(model, samples, **options).histograms == whole.histograms
