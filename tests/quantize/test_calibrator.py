"""`Int8EntropyCalibrator.calibrate`, which needs no TensorRT."""

import pytest

import calib
from calib.errors import CalibError, CalibWarning
from tests.graphs import joined_detector
from tests.support import gaussian, save_model

X = gaussian(400, 64)


@pytest.fixture
def model(tmp_path):
    text = "g (float[N, 64] x) => (float[N, 64] y) { a = Exp(x) b = Sin(a) c = Mul(b, x) y = Relu(c) }"
    return save_model(tmp_path / "m.onnx", text)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "CalibrationTable"


def test_it_calibrates_on_its_window_of_the_stream_and_leaves_the_stream_alone(model, path):
    stream = calib.BatchStream([X], batch_size=100, max_batches=2)
    table = calib.Int8EntropyCalibrator(stream, 1, path).calibrate(model)
    assert table == calib.collect(model, [X[100:300]]).table("entropy") == calib.Table.read(path)
    assert table != calib.collect(model, stream).table("entropy")
    assert stream.first_batch == 0


def test_an_existing_table_is_reused_and_it_says_so(model, path, caplog):
    old = calib.Table(
        dict.fromkeys(["x", "a", "b", "y", "x copy", "(Unnamed Layer* 1) [Shuffle]_output"], 0.5)
    )
    old.write(path)
    assert calib.Int8EntropyCalibrator([X], 0, path).calibrate(model) == old
    assert f"Reusing {path}" in caplog.text

    new = calib.Int8EntropyCalibrator([X], 0, path, read_cache=False).calibrate(model)
    assert old != new == calib.Table.read(path)


@pytest.mark.parametrize("names", [["x", "conv1", "prob"], ["(Unnamed Layer* 0) [Convolution]_output"]])
def test_another_model_s_table_is_refused_and_kept(model, path, names):
    calib.Table(dict.fromkeys(names, 0.5)).write(path)
    with pytest.raises(CalibError, match=r"belongs to another model.*read_cache=False"):
        calib.Int8EntropyCalibrator([X], 0, path).calibrate(model)
    assert list(calib.Table.read(path)) == names


def test_a_table_that_covers_little_is_reused_with_a_warning(model, path):
    calib.Table({"x": 0.5}).write(path)
    with pytest.warns(CalibWarning, match="covers only 1 of the 5 tensors"):
        calib.Int8EntropyCalibrator(table_path=path).calibrate(model)


def test_trouble_comes_before_any_work(model, path):
    def unread():
        pytest.fail("the data was read")
        yield

    with pytest.raises(CalibError, match="CalibrationTable: no such file"):
        calib.Int8EntropyCalibrator(table_path=path).calibrate(model)
    with pytest.raises(CalibError, match="its folder does not exist"):
        calib.Int8EntropyCalibrator(unread(), 0, path / "below").calibrate(model)
    with pytest.raises(CalibError, match="is also an input"):
        calib.Int8EntropyCalibrator(unread(), 0, model, read_cache=False).calibrate(model)


def test_a_table_with_no_lines_is_not_reused(model, path):
    calib.Table({}).write(path)
    with pytest.raises(CalibError, match=r"holds no tensors.*read_cache=False"):
        calib.Int8EntropyCalibrator([X], 0, path).calibrate(model)


def test_a_detector_s_head_has_lines_only_on_request_and_then_draws_a_finding(cli, tmp_path):
    model, path = joined_detector(tmp_path / "m.onnx"), tmp_path / "m.cache"
    calibrator = calib.Int8EntropyCalibrator(gaussian(16, 3, 8, 8), table_path=path, read_cache=False)
    build = "build", model, path, "-o", tmp_path / "e", "--print-command", "--trt-version"

    assert "joined" not in calibrator.calibrate(model)
    assert (calib.lint(path, model=model), cli(*build, "10.3").err) == ((), "")

    assert "joined" in calibrator.calibrate(model, quantize_head=True)
    (finding,) = calib.lint(path, model=model)
    assert (finding.rule, finding.severity) == ("erased-scores", "error")
    assert finding.message in cli(*build, "10.3").err
    assert finding.message not in cli(*build, "11.0").err
