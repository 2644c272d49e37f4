import numpy as np
import onnx
import pytest

import calib
from calib.graph import saving
from tests.graphs import (
    attention,
    joined_detector,
    minmax,
    quantizers,
    run,
    sentences,
    sqnr,
    weights,
)
from tests.support import gaussian, save_model


def activations(exported):
    return {
        place: (name, float(scale))
        for place, (name, scale, axis) in quantizers(exported).items()
        if axis is None
    }


def test_inputs_of_layers_skips_and_average_pools_get_the_tables_scales(net, table):
    exported = calib.export(net, table)
    onnx.checker.check_model(exported.to_proto(), full_check=True)
    places = {
        ("s", 0): "x",
        ("c1", 0): "p",
        ("skip", 0): "p",
        ("c2", 0): "a",
        ("sum", 1): "skip",
        ("mean", 0): "out",
        ("logits", 0): "flat",
    }
    assert activations(exported) == {place: (name, table[name]) for place, name in places.items()}
    assert exported.int8_layers == ("stem", "first", "second", "shortcut", "fc")
    assert not exported.float_layers


def test_a_table_survives_the_round_trip(net, table, tmp_path):
    calib.export(net, table, tmp_path / "q.onnx")
    back = calib.Table.read(tmp_path / "q.onnx")
    assert dict(back) == {name: table[name] for name in ("x", "p", "a", "skip", "out", "flat")}
    assert calib.export(net, back).to_proto() == onnx.load(tmp_path / "q.onnx")


@pytest.mark.parametrize(
    ("node", "given", "shape", "index", "axis"),
    [
        ("Conv (x, w)", (2, 4, 5, 5), (6, 4, 3, 3), 1, 0),
        ("Conv <group = 4> (x, w)", (2, 4, 5), (4, 1, 3), 1, 0),
        ("ConvTranspose (x, w)", (2, 4, 5, 5), (4, 6, 2, 2), 1, 1),
        ("Gemm <transB = 1> (x, w)", (2, 4), (6, 4), 1, 0),
        ("Gemm <alpha = 2.0> (x, w)", (2, 4), (4, 6), 1, 1),
        ("Gemm (w, x)", (2, 4), (6, 2), 0, 0),
        ("MatMul (x, w)", (2, 3, 4), (4, 6), 1, 1),
        ("MatMul (x, w)", (2, 3, 4), (2, 4, 6), 1, 2),
        ("MatMul (w, x)", (2, 3, 4), (6, 3), 0, 0),
    ],
)
def test_weights_have_a_scale_an_output_channel(tmp_path, node, given, shape, index, axis):
    w, x = gaussian(*shape), gaussian(*given, seed=1)
    path = save_model(tmp_path / "m.onnx", f"m (float{list(given)} x) => (y) {{ y = {node} }}", w=w)
    exported = calib.export(path, calib.Table({"x": np.abs(x).max() / 127}))
    _, scales, found_axis = quantizers(exported)["y", index]
    assert found_axis == axis
    assert np.array_equal(
        scales, np.abs(np.moveaxis(w, axis, 0)).reshape(shape[axis], -1).max(1) / np.float32(127)
    )
    assert 30 < sqnr(run(path, x=x)["y"], run(exported, x=x)["y"]) < 60


def test_the_inputs_of_a_concat_share_the_scale_after_it(tmp_path):
    text = """m (float[1,2,4,4] x) => (y) {
        a = Conv (x, w)  b = Relu (x)  both = Concat <axis = 1> (a, b)  y = Conv (both, v) }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(2, 2, 1, 1), v=weights(2, 4, 1, 1))
    exported = calib.export(path, calib.Table({"x": 0.5, "a": 0.25, "b": 1, "both": 2, "y": 4}))
    assert activations(exported) == {("a", 0): ("x", 0.5), ("y", 0): ("both", 2)}


@pytest.mark.parametrize(
    ("layer", "shape", "given"),
    [
        ("Conv", (4, 4, 1, 1), (2, 4, 3, 3)),
        ("ConvTranspose <group = 2>", (4, 2, 2, 2), (2, 4, 3, 3)),
        ("Gemm <transB = 1>", (4, 4), (2, 4)),
    ],
)
def test_batch_norm_folds_and_old_opsets_rise_under_the_same_names(tmp_path, layer, shape, given):
    text = f"""m (float{list(given)} x) => (y) {{
        raw = {layer} (x, w, b)  normal = BatchNormalization (raw, gamma, beta, mean, variance)
        y = {layer} (normal, w, b) }}"""
    parameters = {name: gaussian(4, seed=seed) for seed, name in enumerate(["b", "gamma", "beta", "mean"])}
    path = save_model(
        tmp_path / "m.onnx", text, opset=9, w=weights(*shape), variance=np.float32([1, 2, 3, 4]), **parameters
    )
    x = gaussian(*given, seed=9)
    table = minmax(path, x)
    exported = calib.export(path, table)
    assert exported.to_proto().opset_import[0].version == 13
    assert "BatchNormalization" not in {node.op_type for node in exported.to_proto().graph.node}
    assert activations(exported)["y", 0] == ("normal", table["normal"])
    assert sqnr(run(path, x=x)["y"], run(exported, x=x)["y"]) > 30


@pytest.mark.parametrize(("fill", "is_folded"), [(0, True), (1, False)])
def test_only_zero_padding_folds_into_a_convolution(tmp_path, fill, is_folded):
    text = "m (float[1,2,5,5] x) => (y) { padded = Pad (x, pads, fill)  y = Conv <pads = [1, 0, 0, 0]> (padded, w) }"
    path = save_model(
        tmp_path / "m.onnx", text, pads=[0, 0, 0, 1, 0, 0, 2, 3], fill=np.float32(fill), w=weights(2, 2, 3, 3)
    )
    x = gaussian(1, 2, 5, 5)
    exported = calib.export(path, minmax(path, x))
    assert activations(exported)["y", 0][0] == ("x" if is_folded else "padded")
    assert sqnr(run(path, x=x)["y"], run(exported, x=x)["y"]) > 30


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        (None, "no scale for its input 'a'"),
        (0, "'a' is 0"),
        (np.inf, "is inf"),
        (np.nan, "is nan"),
        (-1, "is -1"),
        (1e-45, "e-45"),
    ],
)
def test_a_layer_without_a_sound_scale_stays_in_float_and_is_listed(net, table, scale, reason):
    scales = {name: each for name, each in {**table, "a": scale}.items() if each is not None}
    with pytest.warns(calib.CalibWarning, match="left 1 layer in float: 'second'"):
        exported = calib.export(net, calib.Table(scales))
    assert list(exported.float_layers) == ["second"]
    assert reason in exported.float_layers["second"]
    assert not {("c2", 0), ("c2", 1), ("sum", 1)} & quantizers(exported).keys()


@pytest.mark.parametrize(
    ("pattern", "floats"),
    [
        ("first", ["first"]),
        ("c1", ["first"]),
        ("s*", ["stem", "second", "shortcut"]),
        ("Gemm", ["fc"]),
        ("p", ["first", "shortcut"]),
        ("Add", []),
    ],
)
def test_exclusions_by_name_pattern_and_operator(net, table, pattern, floats):
    exported = calib.export(net, table, exclude=pattern)
    assert list(exported.float_layers) == floats
    assert (("sum", 1) in quantizers(exported)) == (pattern not in ("Add", "s*"))


def test_an_exclusion_that_matches_nothing_is_an_error(net, table):
    with pytest.raises(calib.CalibError, match=r"'secnd' matches nothing.*Did you mean 'second'"):
        calib.export(net, table, exclude=["first", "secnd"])


def test_an_all_zero_filter_gets_a_positive_scale_and_a_note(tmp_path, caplog):
    caplog.set_level("INFO", "calib")
    w = weights(3, 2, 1, 1)
    w[1] = 0
    path = save_model(tmp_path / "m.onnx", "m (float[1,2,2,2] x) => (y) { [dead] y = Conv (x, w) }", w=w)
    for fp16 in (False, True):
        assert all(
            (scales > 0).all()
            for _, scales, _ in quantizers(calib.export(path, calib.Table({"x": 1}), fp16=fp16)).values()
        )
    assert "1 filter with all weights at or near zero" in caplog.text
    assert "'dead'" in caplog.text


def test_a_joined_head_stays_in_float_and_says_why(tmp_path, caplog):
    path, x = joined_detector(tmp_path / "m.onnx"), gaussian(8, 3, 8, 8)
    exported = calib.export(path, calib.collect(path, x).table("minmax", quantize_head=True))
    assert "The head stays in float: 'joined' concatenates" in caplog.text
    assert sqnr(run(path, x=x[:1])["y"][:, 4:], run(exported, x=x[:1])["y"][:, 4:]) > 20


def test_attention_is_quantized_on_both_sides_but_never_its_mask(tmp_path):
    path, data = attention(tmp_path / "m.onnx"), sentences(20)
    exported = calib.export(path, minmax(path, data))
    assert {name for name, _ in activations(exported).values()} == {"h", "q", "kt", "attention", "v"}


def test_plugin_nodes_pass_through_an_opset_change_untouched(tmp_path):
    text = """m (float[1,2,2,2] x) => (float[1,2,2,2] y) {
        a = Conv (x, w)  [own] b = Own_TRT <gain = 2.0> (a)  y = Conv (b, w) }"""
    path = save_model(tmp_path / "m.onnx", text, opset=11, w=weights(2, 2, 1, 1))
    exported = calib.export(path, calib.Table({"x": 1, "b": 2}))
    before, after = (
        [(n.domain, n.op_type, n.input, n.output, n.attribute) for n in model.graph.node if n.name == "own"]
        for model in (onnx.load(path), exported.to_proto())
    )
    assert before == after != []
    assert activations(exported)["y", 0] == ("b", 2)


def test_fp8_gets_headroom_over_a_table_that_clips(net, table, images):
    clipping = calib.Table({name: scale / 5 for name, scale in table.items()})
    int8, fp8 = (calib.export(net, clipping, precision=each) for each in ("int8", "fp8"))
    exact = run(net, x=images)["logits"]
    assert sqnr(exact, run(fp8, x=images)["logits"]) > 22 > 12 > sqnr(exact, run(int8, x=images)["logits"])


def test_mismatched_arguments_are_refused(net, table, tmp_path):
    with pytest.raises(calib.CalibError, match="belongs to another model"):
        calib.export(net, calib.Table({"stranger": 1}))
    with pytest.raises(calib.CalibError, match="already has Q/DQ nodes"):
        calib.export(calib.export(net, table).to_proto(), table)
    with pytest.raises(calib.CalibError, match="is also an input"):
        calib.export(net, table, net)
    with pytest.raises(calib.CalibError, match="has no Conv"):
        calib.export(
            save_model(tmp_path / "m.onnx", "m (float[1] x) => (y) { y = Relu (x) }"), calib.Table({"x": 1})
        )


@pytest.mark.parametrize("limit", [2**31, 100])
def test_external_weights_travel_with_the_export(net, table, images, tmp_path, monkeypatch, limit):
    source = tmp_path / "source" / "m.onnx"
    source.parent.mkdir()
    onnx.save(onnx.load(net), source, save_as_external_data=True, location="weights", size_threshold=0)
    expected = run(calib.export(net, table), x=images)["logits"]
    monkeypatch.setattr(saving, "ONE_FILE_BYTES", limit)
    with pytest.raises(calib.CalibError, match="is also an input"):
        calib.export(source, table, source.with_name("weights"))
    calib.export(source, table, tmp_path / "q.onnx")
    source.with_name("weights").unlink()
    assert (tmp_path / "q.onnx.data").exists() == (limit == 100)
    assert np.array_equal(run(tmp_path / "q.onnx", x=images)["logits"], expected)


def test_tensorrts_own_lenet_cache_loses_at_most_half_a_point(data):
    folder = data / "tensorrt_truth/lenet_mnist"
    cache, heldout = calib.Table.read(folder / "tensorrt.cache"), np.load(folder / "heldout.npz")
    exported = calib.export(folder / "model.onnx", cache)
    assert [scale for _, scale in activations(exported).values()] == [
        cache[name] for name in ("data", "pool1", "pool2", "ip1")
    ]
    answers = run(exported, data=heldout["images"][:, None] / np.float32(255))["prob"].argmax(1)
    assert (answers == heldout["labels"]).mean() >= 0.970 - 0.005


@pytest.mark.parametrize(
    ("size", "precision", "floats"), [(7, "fp8", ["a"]), (5, "fp8", []), (7, "int8", [])]
)
@pytest.mark.filterwarnings("ignore:.*left 1 layer in float")
def test_a_kernel_that_tensorrt_cannot_run_in_fp8_stays_in_float(tmp_path, size, precision, floats):
    text = "m (float[N, 3, 8, 8] x) => (float[N, 4, H, W] y) { [a] h = Conv(x, w)  [b] y = Conv(h, v) }"
    path = save_model(tmp_path / "m.onnx", text, w=gaussian(4, 3, size, size), v=gaussian(4, 4, 1, 1))
    exported = calib.export(path, minmax(path, gaussian(100, 3, 8, 8)), precision=precision)
    assert list(exported.float_layers) == floats
    assert all("a kernel of 49 elements" in reason for reason in exported.float_layers.values())
    assert len(exported.int8_layers + exported.fp8_layers) == 2 - len(floats)
