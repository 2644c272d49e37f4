import numpy as np
import pytest

import calib
from calib.graph.load import load_model
from calib.graph.saving import to_proto
from calib.quantize.plan.read_qdq import precisions, read_qdq
from calib.quantize.plan.write_qdq import simulated
from tests.graphs import run
from tests.support import gaussian, save_model


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ("int8", "fp32")), ({"precision": "fp8", "fp16": True}, ("fp8", "fp16"))]
)
def test_each_layer_is_reported_for_what_it_is(net, table, options, expected):
    found = precisions(*read_qdq(load_model(calib.export(net, table, exclude="fc", **options).to_proto())))
    assert list(found.values()) == [expected[0]] * 4 + [expected[1]]


def test_stored_weights_behind_a_transpose_read_back_to_the_same_function(tmp_path):
    text = """m (float[3,4] x) => (float[3,6] y) {
        q = QuantizeLinear (x, scale, zero)  d = DequantizeLinear (q, scale, zero)
        w = DequantizeLinear <axis = 0> (levels, scales)  turned = Transpose (w)  [fc] y = MatMul (d, turned) }"""
    levels, scales = np.int8(gaussian(6, 4) * 40), np.float32(np.arange(1, 7) / 100)
    path = save_model(
        tmp_path / "m.onnx", text, scale=np.float32(0.05), zero=np.int8(0), levels=levels, scales=scales
    )
    model, plan = read_qdq(load_model(path))
    assert precisions(model, plan) == {"fc": "int8"}
    x = gaussian(3, 4)
    assert run(to_proto(simulated(model, plan).ir), x=x)["y"] == pytest.approx(run(path, x=x)["y"], abs=1e-6)
