"""The adapter runs on Polygraphy's ONNX Runtime runner. Only the last test runs an engine, and needs a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from calib.errors import CalibError
from calib.graph.load import load_model
from calib.runtime.engine import EngineRunner, is_engine, open_engine
from calib.trt.builder import build_engine
from calib.trt.gpus import parse_arch
from calib.trt.plan import Settings
from tests.graphs import run, sqnr
from tests.support import missing, save_model
from tests.trt.rtx import require_rtx


@contextmanager
def onnx_runtime_as_engine(path, model, outputs):
    """Like `open_engine`, for an ONNX file."""
    try:
        from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    except ImportError:
        missing("Polygraphy is absent; run: pip install polygraphy")
    with OnnxrtRunner(SessionFromOnnx(str(path))) as runner:
        yield EngineRunner(runner, "m.engine", model, outputs)


@pytest.mark.slow
def test_threads_get_their_own_results_and_then_a_latency(net, images):
    with onnx_runtime_as_engine(net, load_model(net), ["logits"]) as runner, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: runner({"x": image[None]})["logits"], images[:12]))
        assert runner.latency_ms() > 0
    np.testing.assert_allclose(np.concatenate(results), run(net, x=images[:12])["logits"], atol=1e-5)


def test_inputs_take_the_engine_s_types(tmp_path):
    text = "g ({0}[2] ids) => (float[2] y) {{ y = Cast<to = 1>(ids) }}"
    model = load_model(save_model(tmp_path / "m.onnx", text.format("int64")))
    with onnx_runtime_as_engine(
        save_model(tmp_path / "e.onnx", text.format("int32")), model, ["y"]
    ) as runner:
        assert runner.together([{"ids": np.int64([3, 4])}])[0]["y"].tolist() == [3, 4]


def test_an_engine_of_another_model_or_shape_is_refused(net, images, tmp_path, capsys):
    other = save_model(tmp_path / "m.onnx", "g (float[1] z) => (float[1] y) { y = Relu(z) }")
    with pytest.raises(CalibError, match="takes 'z', which are not the inputs"):
        onnx_runtime_as_engine(other, load_model(net), ["logits"]).__enter__()
    with onnx_runtime_as_engine(net, load_model(net), ["boxes"]) as runner:
        capsys.readouterr()
        with pytest.raises(CalibError, match=r"incompatible shape: \(1, 3, 4, 8\).*min_shapes"):
            runner({"x": images[:1, :, :4]})
        with pytest.raises(CalibError, match="has no output 'boxes'"):
            runner({"x": images[:1]})
    assert capsys.readouterr().out == ""


@pytest.fixture(scope="module")
def plan(net):
    return build_engine(require_rtx(), net, Settings(arch=parse_arch("sm_89"), typed=True)).plan.tobytes()


def test_an_engine_is_known_by_its_name_or_its_content(plan, net, table, tmp_path):
    (tmp_path / "model.bin").write_bytes(plan)
    assert [is_engine(each) for each in (tmp_path / "model.bin", "absent.engine")] == [True, True]
    (tmp_path / "yolo.bin").write_bytes(as_ultralytics_writes(plan))
    assert is_engine(tmp_path / "yolo.bin")
    assert [is_engine(each) for each in (net, table, "absent.cache")] == [False, False, False]


def as_ultralytics_writes(plan):
    metadata = b'{"task": "detect", "names": {"0": "cat"}}'
    return len(metadata).to_bytes(4, "little") + metadata + plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: as_ultralytics_writes(plan[:5000]), "is cut off after 5,000 bytes"),
        (lambda plan: plan[:5000], "is cut off after 5,000 bytes"),
        (lambda plan: plan[:10], "is cut off after 10 bytes"),
        (lambda plan: b"", "is not a TensorRT engine"),
        (lambda plan: b'{"Layers": []}', "is not a TensorRT engine"),
        (
            lambda plan: plan[:24] + bytes([1, 0, 0, 21]) + plan[28:],
            "was built by version 1.0.0.21, and this is",
        ),
    ],
)
def test_a_file_that_cannot_be_loaded_gets_its_cause(plan, net, tmp_path, damage, message):
    (tmp_path / "m.engine").write_bytes(damage(plan))
    with pytest.raises(CalibError, match=message):
        open_engine(tmp_path / "m.engine", load_model(net), ["logits"]).__enter__()


def test_a_real_engine_gives_the_model_s_outputs(net, images, cli, tmp_path):
    torch = pytest.importorskip("torch")

    # TensorRT-RTX refuses the GPUs of data centres.
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() in ((7, 0), (9, 0), (10, 0)):
        pytest.skip("no GPU here can run an engine")
    assert cli("build", net, "-o", tmp_path / "m.engine").code == 0
    with open_engine(tmp_path / "m.engine", load_model(net), ["logits"]) as runner:
        assert sqnr(run(net, x=images[:1])["logits"], runner({"x": images[:1]})["logits"]) > 40
        assert runner.latency_ms() > 0
