import numpy as np

from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from tests.support import gaussian, save_model


def quantizer(path, source, scale):
    text = f"m (float16[N] x) => (int8[N] y) {{ a = {source}  y = QuantizeLinear (a, scale, zero) }}"
    return load_model(save_model(path, text, opset=19, scale=np.float16(scale), zero=np.int8(0)))


def test_float16_is_quantized_to_the_nearest_level(tmp_path):
    runner = OrtRunner(quantizer(tmp_path / "m.onnx", "Identity (x)", 1), ["y"])
    found = runner({"x": np.float16([0.4, 0.5, 0.6, 1.5, 1.9, 2.5, -0.6, -1.9, 300])})
    assert found["y"].tolist() == [0, 0, 1, 2, 2, 2, -1, -2, 127]


def test_a_watched_float16_tensor_is_the_very_one_that_is_quantized(tmp_path):
    """The GPU's check compares each operator on equal inputs, and relies on this."""
    runner = OrtRunner(quantizer(tmp_path / "m.onnx", "Sigmoid (x)", 1 / 128), ["a", "y"], optimise=False)
    found = runner({"x": gaussian(10_000).astype(np.float16)})
    assert np.array_equal(found["y"], np.rint(found["a"].astype(np.float32) * 128).clip(-128, 127))


def test_two_pairs_of_qdq_nodes_in_a_row_both_round(tmp_path):
    text = """m (float[3] x) => (float[3] y) {
        a = QuantizeLinear (x, coarse, zero)  b = DequantizeLinear (a, coarse, zero)
        c = QuantizeLinear (b, fine, zero)  d = DequantizeLinear (c, fine, zero)  y = Neg (d)
    }"""
    path = save_model(
        tmp_path / "m.onnx", text, coarse=np.float32(1), fine=np.float32(1 / 32), zero=np.int8(0)
    )
    assert OrtRunner(load_model(path), ["y"])({"x": np.float32([0.3, 1.3, 9])})["y"].tolist() == [
        0,
        -1,
        -127 / 32,
    ]
