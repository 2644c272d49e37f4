import numpy as np

import calib
from calib.graph.load import load_model
from calib.graph.patterns.layers import find_layers
from calib.graph.queries import name_of
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.plan import value_at
from tests.graphs import weights
from tests.support import gaussian, save_model


def as_cache(path, scales):
    """The tensors that are rounded, and the layers in INT8."""
    model = load_model(path)
    plan = place_as_cache(model, find_layers(model.ir.graph), scales)
    tensors = dict.fromkeys(name_of(value_at(model, edge)) for edge in plan.activations)
    return list(tensors), [layer.name for layer in plan.quantized_layers]


def test_a_cache_rounds_what_survives_fusion(net, table):
    tensors, layers = as_cache(net, table)
    assert (tensors, len(layers)) == (["x", "r", "p", "a", "skip", "out", "mean", "flat"], 5)
    assert as_cache(net, {name: table[name] for name in table if name != "a"})[1] == [
        "stem",
        "shortcut",
        "fc",
    ]


def test_an_activation_in_several_nodes_fuses_unless_one_is_read_elsewhere(tmp_path):
    for outputs, stored in (("y", ["x", "silu"]), ("y, gate", ["x", "a", "gate", "silu"])):
        text = f"""m (float[1,2,2,2] x) => ({outputs}) {{
            a = Conv (x, w)  gate = Sigmoid (a)  silu = Mul (a, gate)  y = Conv (silu, w) }}"""
        path = save_model(tmp_path / "m.onnx", text, w=weights(2, 2, 1, 1))
        assert as_cache(path, dict.fromkeys(["x", "a", "gate", "silu", "y"], 1))[0] == stored


def test_a_flatten_needs_no_line(net, table, images):
    shorter = calib.Table({name: table[name] for name in table if name != "flat"})
    assert calib.evaluate(net, shorter, images[:4]).to_dict()["layers_int8"] == 5


def test_an_input_that_the_graph_normalises_is_spared_by_dropping_the_next_line(tmp_path):
    units = np.float32(10.0 ** np.linspace(-2, 4, 8))
    text = """net (float[N, 8] x) => (float[N, 1] y) {
        n = Div(x, units)  a = MatMul(n, first)  b = Relu(a)  c = MatMul(b, second)  d = Relu(c)  y = MatMul(d, last)
    }"""
    shapes = {"first": (8, 64), "second": (64, 64), "last": (64, 1)}
    matrices = {name: gaussian(*shape, seed=seed) / 8 for seed, (name, shape) in enumerate(shapes.items())}
    path = save_model(tmp_path / "net.onnx", text, units=units, **matrices)
    result = calib.calibrate(path, gaussian(200, 8, seed=5) * units)
    assert (result.verdict.grade, "x" in result.table, "n" in result.table) == ("good", True, False)
