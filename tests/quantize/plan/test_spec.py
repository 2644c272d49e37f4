import numpy as np
import pytest

from calib.quantize.plan.spec import FORMATS, Spec
from tests.graphs import run
from tests.support import gaussian, save_model


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_fake_quantize_is_what_a_qdq_pair_computes(tmp_path, format):
    x = gaussian(4, 5000) * np.exp(3 * gaussian(4, 5000, seed=1))
    spec = Spec(format, np.float32([0.01, 0.1, 1, 3]), 0)
    text = """m (float[4,5000] x) => (float[4,5000] y) {
        q = QuantizeLinear <axis = 0> (x, scales, zeros)  y = DequantizeLinear <axis = 0> (q, scales, zeros) }"""
    path = save_model(
        tmp_path / "m.onnx", text, opset=19, scales=spec.scales, zeros=np.zeros(4, format.dtype.numpy())
    )
    assert np.array_equal(spec.fake_quantize(x), run(path, x=x)["y"])
