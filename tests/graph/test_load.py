"""Models as people really export them."""

import numpy as np
import onnx
import pytest

import calib
from calib import CalibError, CalibWarning
from calib.graph.load import load_model
from calib.stats.histogram import Histogram
from tests.support import gaussian, save_model

DENSE = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"


def with_external_weights(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = save_model(folder / "m.onnx", DENSE, w=gaussian(64, 64))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"hello, world", "damaged, cut off or of another kind"),
        (b"ptrt\0\0\0\0", "engine"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04....", "PyTorch"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(CalibError, match=f"m.onnx is not an ONNX model: .*{message}"):
        load_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "reads 'ghost', which nothing computes"),
        ("y = MatMul(x, x, x)", "ONNX Runtime cannot load"),
    ],
)
def test_broken_graphs_are_refused(tmp_path, body, message):
    model = save_model(tmp_path / "m.onnx", f"g (float[N, 2] x) => (float[N, 2] y) {{ {body} }}")
    with pytest.raises(CalibError, match=message):
        calib.collect(model, gaussian(1, 2))


def test_a_quantized_model_is_refused(tmp_path):
    text = "g (float[N] x) => (float[N] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    with pytest.raises(CalibError, match="already quantized"):
        calib.collect(save_model(tmp_path / "m.onnx", text, s=np.float32(1)), gaussian(2))


def test_external_weights_count_toward_the_models_identity(tmp_path):
    external, inline = (
        with_external_weights(tmp_path),
        save_model(tmp_path / "i.onnx", DENSE, w=gaussian(64, 64)),
    )
    assert (
        calib.collect(external, gaussian(2, 64)).histograms
        == calib.collect(inline, gaussian(2, 64)).histograms
    )
    before = load_model(external).sha256
    (tmp_path / "weights.bin").write_bytes(gaussian(64, 64, seed=1).tobytes())
    assert load_model(external).sha256 != before


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../secret.bin", "outside its folder"),
        ("{root}/secret.bin", "outside its folder"),
        ("link.bin", "outside its folder"),
        ("absent.bin", "is missing"),
        ("short.bin", "is cut off"),
    ],
)
def test_external_weights_must_be_whole_and_inside_the_folder(tmp_path, location, message):
    path = with_external_weights(tmp_path / "model", location.format(root=tmp_path))
    (tmp_path / "secret.bin").write_bytes(bytes(64 * 64 * 4))
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "secret.bin")
    (tmp_path / "model/short.bin").write_bytes(bytes(10))
    with pytest.raises(CalibError, match=message):
        load_model(path)


def test_a_model_in_memory_is_left_as_it_was(tmp_path):
    text = (
        "g (float[N, 2] x) => (float[N, 2] y) { c = Constant<value = float {2}>() d = Neg(c) y = Mul(x, d) }"
    )
    proto = onnx.load(save_model(tmp_path / "m.onnx", text))
    before = proto.SerializeToString()
    assert list(calib.collect(proto, gaussian(2, 2)).table()) == ["x", "y"]
    assert proto.SerializeToString() == before


def test_float16_volumes_and_signals(tmp_path):
    text = """g (float16[N, 1, 4, 4, 4] volume, float16[N, 1, L] signal)
        => (float16[N, 2, 3, 3, 3] a, float16[N, 2, L] b) {
        c = Conv(volume, w3)
        a = Relu(c)
        b = Conv(signal, w1)
    }"""
    model = save_model(
        tmp_path / "m.onnx",
        text,
        w3=np.ones((2, 1, 2, 2, 2), np.float16),
        w1=np.full((2, 1, 1), 3, np.float16),
    )
    batches = [
        {"volume": np.ones((1, 1, 4, 4, 4)), "signal": np.full((1, 1, length), -2)} for length in (5, 9)
    ]
    histograms = calib.collect(model, batches).histograms
    assert histograms["a"] == Histogram.of([8] * 108)
    assert histograms["b"] == Histogram.of([-6] * 28)


def test_integer_inputs_have_a_range_but_no_line(tmp_path):
    text = """g (int64[N, L] ids, int64[N, L] kinds) => (float[N, L, 4] y) {
        words = Gather(w, ids)
        types = Gather(w, kinds)
        y = Add(words, types)
    }"""
    model = save_model(tmp_path / "m.onnx", text, w=gaussian(9, 4))
    statistics = calib.collect(model, {"kinds": np.zeros((2, 3), np.int32), "ids": [[1, 2, 3], [4, 5, 8]]})
    assert list(statistics.table()) == ["words", "types", "y"]
    assert statistics.provenance.input_ranges == {"ids": (1, 8), "kinds": (0, 0)}
    with pytest.raises(
        CalibError, match=r"ONNX Runtime cannot run .*out of data bounds.*The sample was batch 0, sample 0"
    ):
        calib.collect(model, {"kinds": [[0]], "ids": [[9]]})


@pytest.mark.parametrize("tail", ["MatMul(flat, w)", "Softmax(flat)"])
@pytest.mark.parametrize("baked", [1, 4])
def test_a_batch_size_baked_into_a_reshape(tmp_path, baked, tail):
    text = f"g (float[N, 2, 4] x) => (float[N, K] y) {{ flat = Reshape(x, shape) y = {tail} }}"
    baked_in, free = (
        save_model(tmp_path / f"{shape[0]}.onnx", text, shape=shape, w=np.eye(8, dtype=np.float32))
        for shape in ([baked, -1], [-1, 8])
    )
    assert load_model(baked_in).batch == baked
    assert (
        calib.collect(baked_in, gaussian(6, 2, 4)).histograms
        == calib.collect(free, gaussian(6, 2, 4)).histograms
    )


def test_a_reshape_into_heads_is_no_baked_batch(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 8] y) { heads = Reshape(x, split) s = Sin(heads) y = Reshape(s, back) }"
    assert load_model(save_model(tmp_path / "m.onnx", text, split=[4, -1], back=[-1, 8])).batch is None


def test_a_tensor_that_is_empty_for_some_samples(tmp_path):
    text = "g (float[N, 3] x) => (float[K] y) { keep = Greater(x, zero) k = Reshape(keep, all) y = Compress(x, k) }"
    model = save_model(tmp_path / "m.onnx", text, zero=np.float32(0), all=[-1])
    assert calib.collect(model, np.float32([[-1, -1, -1], [2, -1, 3]])).histograms["y"] == Histogram.of(
        [2, 3]
    )
    assert calib.collect(model, np.float32([[-1, -1, -1]])).table()["y"] > 0


def test_old_opsets_keep_their_arguments_in_attributes(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 4] y) {
        c = Clip<min = -1.0, max = 0.5>(x)
        y = Pad<pads = [0, 1, 0, 1]>(c)
    }"""
    histograms = calib.collect(
        save_model(tmp_path / "m.onnx", text, opset=7), np.float32([[-3, 2]])
    ).histograms
    assert histograms["y"] == Histogram.of([0, -1, 0.5, 0])


def test_the_tensors_of_local_functions_are_calibrated(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) { y = local.Swish(x) }
    <domain: "local", opset_import: ["": 17]> Swish (a) => (b) { gate = Sigmoid(a) b = Mul(a, gate) }"""
    table = calib.collect(save_model(tmp_path / "m.onnx", text, domains=["local"]), gaussian(2, 2)).table()
    assert list(table) == ["x", "gate", "y"]


def test_bodies_run_and_their_tensors_are_named_as_left_out(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y, float[N, 2] z) {
        outer = Neg(x)
        peak = ReduceMax<keepdims = 0>(x)
        large = Greater(peak, one)
        y = If(large) <
            then_branch = a () => (float[N, 2] doubled) { doubled = Add(outer, outer) },
            else_branch = b () => (float[N, 2] shifted) { two = Add(one, one) shifted = Add(outer, two) }>
        z = Loop(times, , y) <body = c (int64 i, bool go, float[N, 2] v) => (bool on, float[N, 2] next) {
            on = Identity(go)
            next = Add(v, one)
        }>
    }"""
    model = save_model(tmp_path / "m.onnx", text, one=np.float32(1), times=np.int64(3))
    with pytest.warns(CalibWarning) as caught:
        statistics = calib.collect(model, np.float32([[5, 0], [0.5, 0]]), memory=1)
    assert statistics.histograms["z"] == Histogram.of([-7, 3, 4.5, 5])
    in_if, in_loop = (str(each.message) for each in caught if "Left out" in str(each.message))
    assert "inside If node 'y'" in in_if
    assert "'doubled'" in in_if
    assert "'next'" in in_loop


def test_sequences_and_operators_outside_the_standard_pass_through(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) {
        gelu = com.microsoft.Gelu(x)
        size = Shape(gelu)
        pieces = SplitToSequence<axis = 1>(gelu)
        joined = ConcatFromSequence<axis = 1>(pieces)
        y = Reshape(joined, size)
    }"""
    model = save_model(tmp_path / "m.onnx", text, domains=["com.microsoft"])
    assert list(calib.collect(model, gaussian(2, 2), memory=1).table()) == ["x", "gelu", "joined", "y"]


def test_an_output_cannot_replace_the_weights(tmp_path, cli):
    np.save(tmp_path / "x.npy", gaussian(1, 64))
    result = cli("run", with_external_weights(tmp_path), tmp_path / "x.npy", "-o", tmp_path / "weights.bin")
    assert (result.code, (tmp_path / "weights.bin").stat().st_size) == (2, 64 * 64 * 4)


def test_bfloat16_is_named_inside_and_refused_as_an_input(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) {
        brain = Cast<to = 16>(x)
        back = Cast<to = 1>(brain)
        rough = Cast<to = 16>(w)
        weight = Cast<to = 1>(rough)
        y = Mul(back, weight)
    }"""
    with pytest.warns(CalibWarning, match="in bfloat16.*'brain'"):
        assert (
            "y"
            in calib.collect(save_model(tmp_path / "m.onnx", text, w=np.float32(2)), gaussian(1, 2)).table()
        )
    text = "g (bfloat16[N, 2] x) => (float[N, 2] y) { y = Cast<to = 1>(x) }"
    with pytest.raises(CalibError, match="Export the model in float32"):
        calib.collect(save_model(tmp_path / "m.onnx", text), gaussian(1, 2))
