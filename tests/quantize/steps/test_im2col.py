import numpy as np
import pytest

from calib.graph.load import load_model
from calib.graph.weights import read_matrix
from calib.quantize.steps.im2col import sample_columns
from tests.graphs import run
from tests.support import gaussian, save_model


@pytest.mark.parametrize(
    ("node", "given", "shape"),
    [
        ("Conv <pads = [2, 0, 1, 1], strides = [2, 1], dilations = [1, 2]>", (2, 4, 7, 6), (6, 4, 3, 2)),
        ('Conv <group = 2, auto_pad = "SAME_UPPER", strides = [2, 2]>', (1, 4, 8, 8), (6, 2, 3, 3)),
        ('Conv <auto_pad = "SAME_LOWER">', (1, 2, 9), (3, 2, 4)),
        ("Conv <group = 3>", (1, 3, 4, 4, 4), (3, 1, 2, 2, 2)),
        (
            "ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 1]>",
            (2, 3, 4, 4),
            (3, 5, 3, 4),
        ),
        ('ConvTranspose <strides = [2, 2], auto_pad = "SAME_UPPER">', (1, 3, 4, 4), (3, 2, 3, 3)),
        ("Gemm", (30, 4), (4, 6)),
        ("Gemm <transB = 1>", (3, 4), (6, 4)),
        ("MatMul", (2, 15, 4), (4, 6)),
    ],
)
def test_weights_times_patches_are_the_layers_outputs(tmp_path, node, given, shape):
    path = save_model(
        tmp_path / "m.onnx", f"m (float{list(given)} x) => (y) {{ y = {node} (x, w) }}", w=gaussian(*shape)
    )
    x, layer = gaussian(*given, seed=1), load_model(path).ir.graph[0]
    columns = sample_columns(layer, x, run(path, x=x)["y"], 20, np.random.default_rng(0))
    matrix = read_matrix(layer)
    assert columns.outputs.any()
    assert matrix.reshape(*matrix.shape[:2], -1) @ columns.patches == pytest.approx(columns.outputs, abs=1e-4)
