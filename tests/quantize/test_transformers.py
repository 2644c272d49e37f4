import numpy as np
import onnx
import pytest

import calib
from tests.graphs import encoder, minmax, padded, quantizers, run, sqnr, weights
from tests.support import ORT_VERSION, gaussian, save_model

LINEAR = ("q", "k", "v", "out", "up", "down")
DATA, UNSEEN = padded(100), padded(40, seed=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("encoder") / "m.onnx")


@pytest.fixture(scope="module")
def tuned(model):
    return calib.tune(model, DATA, export=model.with_name("q.onnx"))


def operators(exported):
    return [node.op_type for node in exported.to_proto().graph.node]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("fp16", [False, True])
def test_a_fully_masked_row_still_gives_zeros_without_its_guard(model, precision, fp16):
    exported = calib.export(model, minmax(model, DATA), precision=precision, fp16=fp16)
    assert not exported.float_layers
    assert "IsNaN" not in operators(exported)
    hidden = {"ids": DATA["ids"][:1], "mask": np.zeros((1, 16), np.int64)}
    proto = exported.to_proto()
    proto.graph.output.add(name="joined")
    found = run(proto, **hidden)
    assert not found["joined"].any()
    assert np.isfinite(found["y"]).all()


def test_a_finite_mask_needs_no_guard_at_all(tmp_path):
    path = encoder(tmp_path / "m.onnx", lowest=np.finfo(np.float32).min)
    exported = calib.export(path, minmax(path, DATA))
    assert operators(exported).count("Where") == 1
    places = {("s", 0), ("s", 1), ("mixed", 0), ("mixed", 1), ("o0", 0)}
    assert places <= quantizers(exported).keys()


@pytest.mark.parametrize(
    ("options", "precision", "reason"),
    [
        ({"size": 80}, "int8", "its head size is 80"),
        ({"tokens": 577}, "int8", "577 tokens, over 512"),
        ({"tokens": 577}, "fp8", None),
    ],
)
def test_a_block_that_would_not_fuse_stays_in_float_with_its_guard(tmp_path, options, precision, reason):
    path = encoder(tmp_path / "m.onnx", **options)
    exported = calib.export(
        path, minmax(path, padded(2, length=options.get("tokens", 16))), precision=precision
    )
    assert list(exported.float_layers) == (["scores", "mix"] if reason else [])
    assert all(reason in each for each in exported.float_layers.values())
    assert ("IsNaN" in operators(exported)) == bool(reason)


def test_a_block_is_quantized_whole_or_not_at_all(model):
    assert list(calib.export(model, minmax(model, DATA), exclude="mix").float_layers) == ["scores", "mix"]


@pytest.mark.skipif(ORT_VERSION < (1, 23), reason="Attention needs ONNX Runtime 1.23")
def test_opset_23s_attention_is_listed_and_its_neighbours_are_quantized(tmp_path):
    text = """m (float[1,6,32] x) => (float[1,6,32] y) { [first] q = MatMul (x, w)
        [block] a = Attention <q_num_heads = 2, kv_num_heads = 2> (q, q, q)  [last] y = MatMul (a, w) }"""
    path, x = save_model(tmp_path / "m.onnx", text, opset=23, w=weights(32, 32)), gaussian(20, 6, 32)
    exported = calib.export(path, minmax(path, x), fp16=True)
    assert (exported.int8_layers, list(exported.float_layers)) == (("first", "last"), ["block"])
    assert sqnr(run(path, x=x[:1])["y"], run(exported, x=x[:1])["y"]) > 25
    attention, linear = 2 * 6 * 6 * 32, 6 * 32 * 32
    assert calib.tune(path, gaussian(100, 6, 32)).to_dict()["float_macs_share"] == attention / (
        attention + 2 * linear
    )


def test_smoothing_folds_where_it_can_and_else_adds_a_mul(model, tuned):
    """The first norm and V take their gains. The second norm feeds a residual too, and SiLU reads its input twice."""
    assert set(LINEAR) <= set(tuned.model.int8_layers)
    inputs = {place[0]: name for place, (name, _, axis) in quantizers(tuned.model).items() if axis is None}
    assert [inputs[name] for name in ("q0", "u", "d")] == ["h", "n_smoothed", "active_smoothed"]
    assert tuned.to_dict()["multiplications_added"] == 2
    plain, found = (
        calib.evaluate(model, [minmax(model, DATA), tuned.model], UNSEEN, simulate="qdq").to_frame().sqnr_db
    )
    assert found > plain + 12


def test_a_gated_mlp_after_rms_norm_is_smoothed_with_no_new_node(tmp_path):
    text = """m (float[N,5,32] x) => (float[N,5,32] y) {
        squares = Mul (x, x)  mean = ReduceMean <axes = [-1]> (squares)  size = Sqrt (mean)  unit = Div (x, size)
        h = Mul (loud, unit)  g = MatMul (h, wg)  s = Sigmoid (g)  silu = Mul (g, s)
        u = MatMul (h, wu)  gated = Mul (silu, u)  y = MatMul (gated, wd) }"""
    loud = np.float32([40] + [1] * 31)
    parameters = {
        name: weights(32, 32, seed=seed) / loud[:, None] for seed, name in enumerate(["wg", "wu", "wd"])
    }
    path = save_model(tmp_path / "m.onnx", text, loud=loud, **parameters | {"wu": parameters["wu"] * loud})
    figures = calib.tune(path, gaussian(100, 5, 32)).to_dict()
    assert figures["multiplications_added"] == 0
    assert figures["sqnr_db"] > figures["method_sqnr_db"] + 12


def test_what_fills_the_padding_changes_nothing(model, tmp_path, monkeypatch):
    """It may change which samples count as extreme, so here none do."""
    monkeypatch.setattr("calib.quantize.samples.EXTREMES", 0)
    tuned, other = (calib.tune(model, padded(64, filler=each), export=tmp_path / "q.onnx") for each in (0, 7))
    assert other.model.to_proto() == tuned.model.to_proto()
    assert other.sqnr_db == tuned.sqnr_db


def test_attention_in_float_does_not_count_toward_max_float(tmp_path):
    floats = calib.tune(encoder(tmp_path / "m.onnx", size=24), DATA, max_float=2).model.float_layers
    assert len(floats.keys() & set(LINEAR)) == 2
    assert {"scores", "mix"} <= floats.keys()


def test_fp8_goes_through_the_same_plan(model):
    tuned = calib.tune(model, DATA, precision="fp8", fp16=False)
    assert (set(LINEAR) <= set(tuned.model.fp8_layers), tuned.model.int8_layers) == (True, ())
    assert tuned.to_frame().kept["minmax"]
    proto = tuned.model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert onnx.TensorProto.INT8 not in {each.data_type for each in proto.graph.initializer}
    figures = calib.evaluate(model, proto, UNSEEN).to_dict()
    assert (figures["layers_int8"], figures["layers_fp8"]) == (0, len(tuned.model.fp8_layers))
    assert figures["sqnr_db"] == pytest.approx(tuned.sqnr_db, abs=1)
    assert tuned.sqnr_db > 22
    with pytest.raises(calib.CalibError, match="int4"):
        calib.tune(model, DATA, precision="int4")
