import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import calib
from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from calib.quantize.float16 import float16_model
from tests.graphs import attention, minmax, quantizers, run, sentences, sqnr, weights
from tests.support import gaussian, save_model


def checked(exported):
    proto = exported.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def test_the_rest_becomes_float16_behind_the_same_inputs_and_outputs(net, table, images):
    proto = checked(calib.export(net, table, fp16=True, exclude="first"))
    assert proto.opset_import[0].version == 19
    assert {each.data_type for each in proto.graph.initializer} == {
        onnx.TensorProto.FLOAT16,
        onnx.TensorProto.INT8,
    }
    assert quantizers(proto)["c2", 0][:2] == ("a", np.float16(table["a"]))
    (logits,) = ReferenceEvaluator(proto).run(["logits"], {"x": images})  # Older runtimes round it wrongly.
    assert logits.dtype == np.float32
    assert sqnr(run(net, x=images)["logits"], logits) > 30


def test_a_mask_stays_finite(tmp_path):
    path, data = attention(tmp_path / "m.onnx"), sentences(20)
    proto = checked(calib.export(path, minmax(path, data), fp16=True))
    assert sqnr(run(path, **data[0])["y"], run(proto, **data[0])["y"]) > 10


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Resize (a, , doubling)",
        """mean = ReduceMean <axes = [1]> (a)  centred = Sub (a, mean)  squares = Pow (centred, two)
           variance = ReduceMean <axes = [1]> (squares)  safe = Add (variance, two)  spread = Sqrt (safe)
           y = Div (centred, spread)""",
        """total = ReduceMax <keepdims = 0> (a)  big = Greater (total, two)
           y = If (big) <then_branch = t () => (float[1,4,3,3] p) { p = Neg (a) },
                         else_branch = e () => (float[1,4,3,3] q) { q = Abs (a) }>""",
    ],
    ids=["resize", "norm with large squares", "branches"],
)
@pytest.mark.filterwarnings("ignore:Left out 2 tensors inside If")
def test_what_needs_float32_keeps_it(tmp_path, nodes):
    text = f"m (float[1,4,3,3] x) => (float[1,4,?,?] y) {{ a = Conv (x, w)  {nodes} }}"
    path = save_model(
        tmp_path / "m.onnx",
        text,
        w=weights(4, 4, 1, 1) * 1000,
        doubling=np.float32([1, 1, 2, 2]),
        two=np.float32(2),
    )
    x = gaussian(1, 4, 3, 3, seed=3)
    proto = checked(calib.export(path, minmax(path, x), fp16=True))
    assert sqnr(run(path, x=x)["y"], run(proto, x=x)["y"]) > 25
    makers = {node.output[0]: node for node in onnx.shape_inference.infer_shapes(proto).graph.node}
    types = {
        each.name: each.type.tensor_type.elem_type
        for each in onnx.shape_inference.infer_shapes(proto).graph.value_info
    }
    assert all(
        types[name] == onnx.TensorProto.FLOAT for name in ("squares", "variance", "safe") if name in makers
    )


def test_a_float16_model_exports_evaluates_and_tunes(tmp_path):
    text = "m (float16[N,4,3,3] x) => (float16[N,4,3,3] y) { a = Conv (x, w)  r = Relu (a)  y = Conv (r, w) }"
    path = save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1).astype(np.float16))
    x = gaussian(100, 4, 3, 3)
    table = minmax(path, x)
    assert quantizers(checked(calib.export(path, table)))["y", 0][1] == np.float16(table["r"])
    plain = calib.evaluate(path, table, x).sqnr_db
    tuned = calib.tune(path, x).model
    checked(tuned)
    assert 30 < plain < calib.evaluate(path, tuned, x).sqnr_db + 0.5


@pytest.mark.parametrize("optimise", [True, False])
def test_the_simulation_of_float16_rounds_and_overflows(tmp_path, optimise):
    text = """m (float[2] x) => (float[2] y) {
        h = Cast <to = 10> (x)  a = Mul (h, k)  b = Mul (a, k)  r = Relu (b)  c = Div (r, k)  y = Cast <to = 1> (c)
    }"""
    k, x = np.float16(300), np.float32([1, 0.1234567])
    model = load_model(save_model(tmp_path / "m.onnx", text, k=k))
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16) * k * k / k
    assert OrtRunner(model, ["y"], optimise=optimise)({"x": x})["y"].tolist() == expected.tolist()


def test_only_the_layer_that_overflows_stays_float32_and_is_named(tmp_path, caplog):
    text = """m (float[N,8] x) => (float[N,8] y) {
        [first] a = MatMul (x, w)  [loud] b = MatMul (a, big)  c = Tanh (b)  [last] y = MatMul (c, w)
    }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(8, 8), big=weights(8, 8, seed=1) * 3e4)
    x = gaussian(16, 8)
    result = float16_model(load_model(path), [{"x": x}])
    assert (list(result.kept), list(result.float32_layers)) == (["b"], ["loud"])
    assert "'loud'" in caplog.text
    assert sqnr(run(path, x=x)["y"], OrtRunner(result.model, ["y"])({"x": x})["y"]) > 40


def test_a_difference_that_float16_would_lose_stays_float32(tmp_path):
    text = """m (float[N,8] x) => (float[N,8] y) {
        [first] a = MatMul (x, w)  high = Add (a, offset)  low = Sub (high, offset)  [last] y = MatMul (low, w)
    }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(8, 8), offset=np.float32(4000))
    x = gaussian(16, 8)
    result = float16_model(load_model(path), [{"x": x}])
    assert "high" in result.kept
    assert sqnr(run(path, x=x)["y"], OrtRunner(result.model, ["y"])({"x": x})["y"]) > 40


def test_layers_that_read_no_input_become_float16_too(tmp_path):
    text = """m (float[N,8] x) => (float[N,8] y) {
        size = Shape (x)  queries = Expand (row, size)  [query] q = MatMul (queries, w)  y = Add (q, x)
    }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(8, 8), row=gaussian(1, 8))
    assert not float16_model(load_model(path)).float32_layers
