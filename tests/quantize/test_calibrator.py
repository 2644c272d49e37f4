"""`Int8EntropyCalibrator.calibrate`, which needs no TensorRT."""

import numpy as np
import pytest

import calib
from calib.errors import CalibError, CalibWarning
from tests.graphs import joined_detector, residual_net
from tests.quantize import ruinous
from tests.support import gaussian, save_model

X = gaussian(400, 64)


@pytest.fixture
def model(tmp_path):
    text = "g (float[N, 64] x) => (float[N, 64] y) { a = Tanh(x) b = Sin(a) c = Mul(b, x) y = Relu(c) }"
    return save_model(tmp_path / "m.onnx", text)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "CalibrationTable"


def test_it_calibrates_on_its_window_of_the_stream_and_leaves_the_stream_alone(model, path):
    stream = calib.BatchStream([X], batch_size=100, max_batches=2)
    table = calib.Int8EntropyCalibrator(stream, 1, path).calibrate(model, method="entropy")
    assert table == calib.collect(model, [X[100:300]]).table("entropy") == calib.Table.read(path)
    assert table != calib.collect(model, stream).table("entropy")
    assert stream.first_batch == 0


@pytest.mark.slow
def test_the_readme_s_first_example_loses_nothing_and_keeps_most_of_entropy_s_ranges(path, recwarn):
    demo = calib.demo()
    stream = calib.BatchStream(demo.images, batch_size=50, max_batches=10, preprocess="unit")
    table = calib.Int8EntropyCalibrator(stream, first_batch=0, table_path=path).calibrate(demo.model)
    assert not [each for each in recwarn if each.category is CalibWarning]
    entropy = calib.collect(demo.model, stream).table("entropy")
    assert list(table) == list(entropy)
    assert len(table) / 3 < len(table.items() & entropy.items()) < len(table)
    heldout = calib.BatchStream(demo.heldout, preprocess="unit", labels=demo.heldout_labels)
    assert calib.evaluate(demo.model, table, heldout).drop <= 0.005


def test_entropy_s_range_stays_where_its_harm_is_lost_in_the_rest(tmp_path):
    """Nearly all the noise comes from the input, one of whose channels is loud."""
    sizes = np.float32([14, *[1] * 15])
    text = "m (float[N,256,16] x) => (y) { a = MatMul (x, w)  y = Relu (a) }"
    model = save_model(tmp_path / "m.onnx", text, w=gaussian(16, 16) / sizes[:, None])
    x = np.tanh(gaussian(64, 256, 16)) * sizes
    statistics, table = calib.collect(model, x), calib.Int8EntropyCalibrator(x).calibrate(model, task="none")
    assert table["a"] == statistics.table("entropy")["a"] != statistics.table("mse")["a"]


def test_a_poor_table_is_an_error_and_is_not_written(path, tmp_path):
    model, samples = ruinous.hopeless(tmp_path / "m.onnx")
    with pytest.raises(CalibError, match="calib tune"):
        calib.Int8EntropyCalibrator(samples(48, 1), table_path=path).calibrate(model)
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("as_data", [np.asarray, calib.BatchStream])
def test_a_table_from_older_weights_is_an_error_once_it_ruins_the_model(path, images, tmp_path, as_data):
    calibrator = calib.Int8EntropyCalibrator(as_data(images[:32]), table_path=path)
    old = calibrator.calibrate(residual_net(tmp_path / "m.onnx"))
    assert calibrator.calibrate(tmp_path / "m.onnx") == old
    with pytest.raises(CalibError, match=r"older weights.*read_cache=False"):
        calibrator.calibrate(residual_net(tmp_path / "m.onnx", gains=50))
    assert calib.Table.read(path) == old


@pytest.mark.slow
def test_an_existing_table_is_reused_and_it_says_so(model, path, caplog):
    old = calib.Table(
        dict.fromkeys(["x", "a", "b", "y", "x copy", "(Unnamed Layer* 1) [Shuffle]_output"], 0.03)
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
    with pytest.raises(CalibError, match="overwritten"):
        calib.Int8EntropyCalibrator(unread(), 0, model, read_cache=False).calibrate(model)


def test_a_table_with_no_lines_is_not_reused(model, path):
    calib.Table({}).write(path)
    with pytest.raises(CalibError, match=r"holds no tensors.*read_cache=False"):
        calib.Int8EntropyCalibrator([X], 0, path).calibrate(model)


@pytest.mark.slow
def test_a_detector_s_head_has_lines_only_on_request_and_then_draws_a_finding(cli, tmp_path):
    model, path = joined_detector(tmp_path / "m.onnx"), tmp_path / "m.cache"
    calibrator = calib.Int8EntropyCalibrator(gaussian(32, 3, 8, 8), table_path=path, read_cache=False)
    build = "build", model, path, "-o", tmp_path / "e", "--print-command", "--trt-version"

    assert "joined" not in calibrator.calibrate(model, max_float=0)
    assert "erased-scores" not in {each.rule for each in calib.lint(path, model=model)}
    assert "warning" not in cli(*build, "10.3").err

    assert "joined" in calibrator.calibrate(model, method="entropy", quantize_head=True)
    (finding,) = calib.lint(path, model=model)
    assert (finding.rule, finding.severity) == ("erased-scores", "error")
    assert finding.message in cli(*build, "10.3").err
    assert finding.message not in cli(*build, "11.0").err
