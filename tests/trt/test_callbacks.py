"""`tensorrt()` under NVIDIA's real 10.x bindings, called from C++ through its virtual methods.

Each test of batches runs twice: with host memory in the place of a GPU's, and on a GPU where there is one.
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import calib
from calib.errors import CalibError, CalibWarning
from calib.runtime.tensorrt import callbacks
from calib.runtime.tensorrt.bindings import logger_for
from tests.support import gaussian, save_model

CACHE = b"TRT-101601-EntropyCalibration2\nx: 3c010a14\ny: 1\n"
X, IDS = gaussian(7, 2, 3), np.arange(14).reshape(7, 2)


class HostBuffers:
    def __init__(self):
        self.arrays = []

    def upload(self, batch):
        self.arrays = [array.copy() for array in batch.values()]
        return [array.ctypes.data for array in self.arrays]

    def free(self):
        self.arrays = []


@pytest.fixture(params=["host", "gpu"])
def read(request, monkeypatch):
    """Reads the bytes at an address that the calibrator gave out."""
    if request.param == "host":
        monkeypatch.setattr(callbacks, "DeviceBuffers", HostBuffers)
        return ctypes.string_at
    cuda = pytest.importorskip("pycuda.driver", reason="needs PyCUDA and a GPU", exc_type=ImportError)
    try:
        cuda.init()
    except cuda.Error:
        pytest.skip("needs a GPU")

    def from_device(address, size):
        # The primary context is where TensorRT reads.
        context, host = cuda.Device(0).retain_primary_context(), bytearray(size)
        context.push()
        try:
            cuda.memcpy_dtoh(host, address)
        finally:
            context.pop()
        return bytes(host)

    return from_device


def two_inputs(folder, batch="N"):
    text = (
        f"g (float[{batch}, 2, 3] x, int32[{batch}, 2] ids) => (float[{batch}, 2, 3] y, int32[{batch}, 2] z)"
    )
    return save_model(folder / "m.onnx", text + "{ y = Relu(x) z = Abs(ids) }")


@pytest.mark.parametrize(
    ("model_batch", "first_batch", "rows"),
    [
        ("N", 0, [[0, 1, 2], [3, 4, 5], [6, 6, 6]]),
        ("N", 1, [[3, 4, 5], [6, 6, 6]]),
        (4, 0, [[0, 1, 2, 3], [4, 5, 6, 4]]),
        (1, 2, [[6]]),
    ],
)
def test_buffers_hold_the_batches_by_name_in_the_model_s_types(
    drive, read, tmp_path, model_batch, first_batch, rows
):
    stream = calib.BatchStream([{"x": X.astype(np.float64), "ids": IDS}], batch_size=3)
    calibrator = calib.Int8EntropyCalibrator(stream, first_batch, tmp_path / "t.cache")
    with calibrator.tensorrt(two_inputs(tmp_path, model_batch)) as native:
        builder = drive(native)
        assert (builder.batch_size(), builder.read_cache()) == (1, None)
        for chosen in rows:
            expected = [IDS[chosen].astype(np.int32), X[chosen]]
            for address, array in zip(builder.batch("ids", "x"), expected, strict=True):
                assert read(address, array.nbytes) == array.tobytes()
        assert builder.batch("ids", "x") is None
        builder.write_cache(CACHE)
        assert builder.read_cache() == CACHE
    assert (tmp_path / "t.cache").read_bytes() == CACHE


def test_buffers_hold_the_demo_s_images(drive, read):
    demo = calib.demo()
    stream = calib.BatchStream(demo.images, batch_size=50, max_batches=4, preprocess=demo.preprocess)
    with calib.Int8EntropyCalibrator(stream).tensorrt(demo.model) as native:
        builder = drive(native)
        for batch in stream:
            assert read(*builder.batch("image"), batch.nbytes) == batch.tobytes()
        assert (stream.batches_read, builder.batch("image")) == (4, None)


def test_without_a_model_it_says_what_it_feeds(drive, read):
    native = calib.Int8EntropyCalibrator(calib.BatchStream([X.astype(np.float64)], batch_size=7)).tensorrt()
    with pytest.warns(CalibWarning, match="'data' as 7x2x3 float32"):
        assert read(*drive(native).batch("data"), X.nbytes) == X.tobytes()


def test_a_network_gives_the_shape_and_type(rtx, drive, read, install, trt10):
    network = rtx.Builder(logger_for(rtx)).create_network()
    network.add_input("x", rtx.float16, (2, 2, 3))
    install(trt10)
    native = calib.Int8EntropyCalibrator([X]).tensorrt(network)
    assert read(*drive(native).batch("x"), 24) == X[:2].astype(np.float16).tobytes()


def failing(error):
    yield {"x": X[:1], "ids": IDS[:1]}
    raise error


@pytest.mark.parametrize(
    ("data", "names", "interrupt", "raised", "message"),
    [
        (lambda: failing(ZeroDivisionError("mine")), ["x"], False, ZeroDivisionError, "mine"),
        (lambda: failing(KeyboardInterrupt()), ["x"], False, KeyboardInterrupt, None),
        (lambda: [{"x": X, "ids": IDS}], ["x"], True, KeyboardInterrupt, None),
        (lambda: [{"x": X, "ids": IDS}], ["x", "id"], False, CalibError, "Did you mean 'ids'"),
        (lambda: [{"x": X * np.nan, "ids": IDS}], ["x"], False, CalibError, "holds NaN"),
        (lambda: iter([]), ["x"], False, CalibError, "no (batch|samples)"),
    ],
)
def test_after_a_failure_nothing_is_written_and_it_is_raised(
    drive, read, tmp_path, data, names, interrupt, raised, message
):
    table = tmp_path / "t.cache"
    calib.Table({"old": 1.0}).write(table)
    native = calib.Int8EntropyCalibrator(data(), 0, table, read_cache=False).tensorrt(two_inputs(tmp_path))
    builder, finished = drive(native), []

    def build():
        while builder.batch(*names, interrupt=interrupt):
            pass
        builder.write_cache(CACHE)
        finished.append(builder.read_cache())

    with pytest.raises(raised, match=message), native:
        build()
    assert (finished, list(calib.Table.read(table))) == ([None], ["old"])


def test_a_ctrl_c_that_the_bindings_swallow_writes_nothing(drive, read, tmp_path):
    native = calib.Int8EntropyCalibrator([{"x": X, "ids": IDS}], 0, tmp_path / "t").tensorrt(
        two_inputs(tmp_path)
    )
    builder = drive(native)
    assert builder.batch("x")
    assert builder.batch("x", interrupt=True) is None
    builder.write_cache(CACHE)
    assert not (tmp_path / "t").exists()
    with pytest.raises(CalibError, match="stopped after 1 batch,"):
        native.check()


def test_samples_of_another_size_never_overrun_a_buffer(drive, read, tmp_path):
    model = save_model(tmp_path / "m.onnx", "g (float[N, W] x) => (float[N, W] y) { y = Relu(x) }")
    native = calib.Int8EntropyCalibrator([gaussian(1, 4), gaussian(1, 9)]).tensorrt(model)
    assert [drive(native).batch("x") is None for _ in range(2)] == [False, True]
    with pytest.raises(CalibError, match="changes from 1x4 float32 to 1x9"):
        native.check()


@pytest.mark.parametrize(
    ("header", "asked", "served", "kind"),
    [
        ("TRT-8601-EntropyCalibration2", None, "EntropyCalibration2", "IInt8EntropyCalibrator2"),
        ("1", None, "EntropyCalibration", "IInt8EntropyCalibrator"),
        ("1", "entropy2", "EntropyCalibration2", "IInt8EntropyCalibrator2"),
        ("TRT-7200-EntropyCalibration2", "minmax", "MinMaxCalibration", "IInt8MinMaxCalibrator"),
        ("0 3ff0000000000000 3fefff2e48e8a71e", None, "EntropyCalibration2", "IInt8EntropyCalibrator2"),
    ],
)
def test_a_table_is_served_with_no_data_and_no_pycuda(
    trt10, drive, tmp_path, monkeypatch, header, asked, served, kind
):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    path, saved = tmp_path / "t.cache", f"{header}\r\na: b: 3c010a14\r\n".encode("utf-8-sig")
    path.write_bytes(saved)
    with calib.Int8EntropyCalibrator(table_path=path).tensorrt(algorithm=asked) as native:
        builder = drive(native)
        major, minor, patch = map(int, trt10.__version__.split(".")[:3])
        assert builder.read_cache() == f"TRT-{major}{minor:02}{patch:02}-{served}\na: b: 3c010a14\n".encode()
        assert isinstance(native, getattr(trt10, kind))
        assert (
            builder.algorithm()
            == ["EntropyCalibration", "EntropyCalibration2", "MinMaxCalibration"].index(served) + 1
        )
        assert builder.batch("x") is None
        builder.write_cache(CACHE)
    assert path.read_bytes() == saved


def test_feeding_without_pycuda_is_refused_before_the_build(trt10, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(CalibError, match=r"needs pycuda\.driver"):
        calib.Int8EntropyCalibrator([X]).tensorrt()


def test_tensorrt_11_is_told_to_export(install):
    install(SimpleNamespace(__name__="tensorrt", __version__="11.4.0.106", Builder=None))
    with pytest.raises(
        CalibError, match=r"TensorRT 11\.4\.0\.106 has no calibrators.*calib\.export.*calib build"
    ):
        calib.Int8EntropyCalibrator([X]).tensorrt()


@pytest.mark.parametrize("read", ["gpu"], indirect=True)
def test_the_caller_s_own_pycuda_context_is_used_and_kept(drive, read, tmp_path):
    import pycuda.driver as cuda

    context, host = cuda.Device(0).make_context(), np.empty_like(X)
    try:
        stream = calib.BatchStream([{"x": X, "ids": IDS}], batch_size=7)
        with calib.Int8EntropyCalibrator(stream).tensorrt(two_inputs(tmp_path)) as native:
            cuda.memcpy_dtoh(host, *drive(native).batch("x"))
        assert cuda.Context.get_current() == context
    finally:
        context.pop()
    np.testing.assert_array_equal(host, X)


def test_a_build_that_never_calibrated_is_pointed_out(trt10, read, caplog):
    with calib.Int8EntropyCalibrator([X]).tensorrt():
        pass
    assert "TensorRT asked for no batch" in caplog.text


@pytest.mark.parametrize(("missing", "is_told"), [((), False), (("a",), True)])
def test_a_served_table_with_float_layers_asks_for_fp16(
    trt10, net, table, tmp_path, caplog, missing, is_told
):
    calib.Table({name: scale for name, scale in table.items() if name not in missing}).write(tmp_path / "t")
    calib.Int8EntropyCalibrator(table_path=tmp_path / "t").tensorrt(net)
    assert ("'first', 'second'. Set BuilderFlag.FP16" in caplog.text) == is_told
    assert ("FP16" in caplog.text) == is_told
