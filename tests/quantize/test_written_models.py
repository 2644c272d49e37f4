"""Whatever calib writes is valid, loads, and measures what calib says it does. CALIB_SEEDS=2000 runs it long."""

import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import calib
from tests.graphs import minmax, run, sqnr, weights
from tests.quantize.composed import composed
from tests.support import ORT_VERSION, gaussian, save_model

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")

ort.set_default_logger_severity(3)
SAMPLES = gaussian(20, 4, 8, 8)


def outputs(model, samples):
    return np.concatenate([next(iter(run(model, x=sample[None]).values())) for sample in samples])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CALIB_SEEDS", 30))))
def test_a_composed_model(seed, tmp_path):
    model, blocks = composed(seed)
    opset = model.opset_import[0].version
    if opset >= 23 and ORT_VERSION < (1, 23):
        pytest.skip("opset 23 needs ONNX Runtime 1.23")
    fp16, precision = bool(seed % 2), "fp8" if seed % 5 == 4 else "int8"
    options = {"task": "none", "device": "cpu", "threads": 1}
    tuned = calib.tune(model, SAMPLES, export=tmp_path / "q.onnx", fp16=fp16, precision=precision, **options)
    table = calib.collect(model, SAMPLES, device="cpu", threads=1).table("minmax")
    exported = calib.export(model, table, fp16=not fp16, precision=precision)
    checked = SAMPLES[:5]

    for node in (each for graph in graphs_of(model.graph) for each in graph.node):
        node.name = ""  # ONNX Runtime refuses equal names.
    expected = outputs(model, checked)
    said = {
        each: calib.evaluate(model, each, checked, **options).to_dict()["outputs"][0]["sqnr_db"]
        for each in (tuned.model, exported)
    }
    for written, said_db in said.items():
        proto = written.to_proto()
        onnx.checker.check_model(proto, full_check=True)
        # Older runtimes break FP8, and INT8 from opset 21 on, as they optimise it.
        if ORT_VERSION >= (1, 30) or (precision == "int8" and opset < 21):
            (optimised,) = ort.InferenceSession(proto.SerializeToString()).run(None, {"x": checked[:1]})
            assert optimised.shape == expected[:1].shape
        found = outputs(proto, checked)
        assert found.shape == expected.shape
        assert np.isfinite(found).all()
        assert said_db > 5, blocks
        is_float16 = fp16 == (written is tuned.model)
        if is_float16 and ORT_VERSION < (1, 30):
            continue  # Its own float16 QuantizeLinear truncates, which calib works around.
        # ONNX Runtime emulates float16, and where it rounds depends on its optimisations.
        slack = (0.02 if precision == "fp8" else 0.01) if is_float16 else 1e-6
        assert error(sqnr(expected, found)) == pytest.approx(error(said_db), rel=0.1, abs=slack), blocks


@pytest.mark.parametrize("clamp", ["Relu (a)", "Clip (a, low, high)"])
@pytest.mark.parametrize("between", ["Identity", "MaxPool <kernel_shape = [2, 2]>"])
def test_a_clamp_before_fp8_survives_onnx_runtimes_optimisations(tmp_path, clamp, between):
    text = (
        f"m (float[N,4,8,8] x) => (y) {{ a = Conv (x, w)  r = {clamp}  p = {between} (r)  y = Conv (p, w) }}"
    )
    path = save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1), low=np.float32(0), high=np.float32(6))
    exported = calib.export(path, minmax(path, SAMPLES), precision="fp8")
    (found,) = ort.InferenceSession(exported.to_proto().SerializeToString()).run(None, {"x": SAMPLES})
    assert sqnr(run(path, x=SAMPLES)["y"], found) > 22
    assert calib.evaluate(path, exported, SAMPLES).sqnr_db > 22


def error(sqnr_db):
    return 10 ** (-sqnr_db / 20)


def graphs_of(graph):
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from graphs_of(attribute.g)
