import numpy as np
import pytest

import calib
from calib.graph.load import load_model
from calib.quantize.reference import Reference
from tests.graphs import minmax, quantizers, run, sqnr, weights
from tests.support import gaussian, save_model

X = gaussian(20, 4, 3, 3)


def model(tmp_path, nodes, **constants):
    text = f"m (float[N,4,3,3] x) => (y) {{ [first] a = Conv (x, w)  {nodes} }}"
    return save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1), **constants)


def test_a_mismatch_names_the_first_node_that_differs(tmp_path):
    nodes = "[middle] b = {} (a)  c = Neg (b)  y = Conv (c, w)"
    reference = Reference.on_generated_inputs(load_model(model(tmp_path, nodes.format("Relu"))), {})
    assert reference.mismatch(reference.model) is None
    mismatch = reference.mismatch(load_model(model(tmp_path, nodes.format("Abs"))))
    assert str(mismatch).startswith("the output of Relu node 'middle' changes by")


def test_noise_that_the_model_draws_itself_is_no_mismatch(tmp_path):
    path = model(tmp_path, "noise = RandomUniform <shape = [4, 3, 3]> ()  y = Add (a, noise)")
    reference = Reference(load_model(path), [{"x": X[:1]}, {"x": X[1:2]}])
    assert reference.mismatch(reference.model) is None
    other = model(tmp_path, "noise = RandomUniform <shape = [4, 3, 3], seed = 1.0> ()  y = Add (a, noise)")
    assert reference.mismatch(load_model(other)) is None


def test_a_fold_that_would_change_the_function_is_undone(tmp_path, caplog):
    """The inputs are small, but the weights times the gain overflow float16."""
    text = """m (float16[N,4,3,3] x) => (y) {
        a = Conv (x, w)  y = BatchNormalization (a, gain, zero, zero, one) }"""
    ones = np.ones(4, np.float16)
    w = (weights(4, 4, 1, 1) * 1000).astype(np.float16)
    path = save_model(tmp_path / "m.onnx", text, w=w, gain=ones * 1e3, zero=ones * 0, one=ones)
    exported = calib.export(path, minmax(path, X / 1000))
    assert "BatchNormalization is not folded" in caplog.text
    assert "BatchNormalization" in {node.op_type for node in exported.to_proto().graph.node}


def test_a_model_that_takes_no_generated_input_is_said_to_be_unchecked(tmp_path):
    text = "m (float[1,4,H,W] x) => (y) { a = Conv (x, w)  y = Add (a, b) }"
    path = save_model(tmp_path / "m.onnx", text, opset=11, w=weights(4, 4, 3, 3), b=gaussian(5, 7))
    with pytest.warns(calib.CalibWarning, match="it is unchecked"):
        calib.export(path, calib.Table({"x": 1}))


def test_float16_leaves_an_epsilon_in_float32(tmp_path):
    nodes = "r = Relu (a)  n = ReduceL2 <axes = [1]> (r)  k = Clip (n, eps)  y = Div (r, k)"
    path = model(tmp_path, nodes, eps=np.float32(1e-12))
    assert np.isfinite(run(calib.export(path, minmax(path, X), fp16=True), x=X)["y"]).all()


def test_float16_leaves_shape_arithmetic_in_float32(tmp_path):
    nodes = (
        """s = Shape (a)  f = Cast <to = 1> (s)  k = Div (wanted, f)  r = Resize (a, , k)  y = Conv (r, w)"""
    )
    path = model(tmp_path, nodes, wanted=np.float32([1, 4, 1, 1]))
    assert run(calib.export(path, minmax(path, X), fp16=True), x=X[:1])["y"].shape == (1, 4, 1, 1)


def test_a_convolution_that_a_branch_reads_keeps_its_pairs_in_float16(tmp_path):
    nodes = """top = ReduceMax <keepdims = 0> (x)  big = Greater (top, zero)
        y = If (big) <then_branch = t () => (float[N,4,3,3] p) { p = Neg (a) },
                      else_branch = e () => (float[N,4,3,3] q) { q = Abs (a) }>"""
    path = model(tmp_path, nodes, zero=np.float32(0))
    exported = calib.export(path, calib.Table({"x": 0.03}), fp16=True)
    assert [quantizers(exported)["a", index][1].dtype for index in (0, 1)] == [np.float16] * 2
    assert sqnr(run(path, x=X)["y"], run(exported, x=X)["y"]) > 30


def test_layers_that_cannot_be_quantized_are_listed_with_the_true_reason(tmp_path):
    path = model(tmp_path, '[mixer] y = Einsum <equation = "nchw,cd->ndhw"> (a, v)', v=weights(4, 4))
    with pytest.warns(calib.CalibWarning, match="'mixer', it is one Einsum node"):
        assert calib.export(path, minmax(path, X)).int8_layers == ("first",)
    text = """m (float[N,4,3,3] x, bool c) => (y) { [choice] y = If (c) <
        then_branch = t () => (float[N,4,3,3] p) { p = Conv (x, w) },
        else_branch = e () => (float[N,4,3,3] q) { q = Abs (x) }> }"""
    with pytest.raises(calib.CalibError, match="it lies inside If node 'choice'"):
        calib.export(save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1)), calib.Table({"x": 1}))


@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_tune_finishes_when_some_samples_leave_a_second_stage_no_rows(tmp_path):
    text = """m (float[1,8,4] x) => (float[K,4] y) { a = MatMul (x, w)  rows = Squeeze (a, zero)
        top = ReduceMax <axes = [1], keepdims = 0> (rows)  keep = Greater (top, limit)
        kept = Compress <axis = 0> (rows, keep)  y = Gemm (kept, w) }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(4, 4), zero=[0], limit=np.float32(1))
    x = gaussian(40, 8, 4) * np.float32([1, 0.01] * 20)[:, None, None]
    assert len(calib.tune(path, x).model.int8_layers) == 2
