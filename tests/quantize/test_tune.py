import numpy as np
import pytest
from onnx.numpy_helper import to_array

import calib
from calib.stats.methods.method import METHODS
from tests.graphs import attention, minmax, quantizers, residual_net, run, sentences, sqnr, weights
from tests.support import gaussian, save_model

UNSEEN = gaussian(200, 3, 8, 8, seed=11)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return residual_net(
        tmp_path_factory.mktemp("uneven") / "m.onnx", gains=np.float32([60, 1, 1, 1, 1, 1, 1, 1])
    )


@pytest.fixture(scope="module")
def tuned(uneven, images):
    return calib.tune(uneven, images, max_float=0)


@pytest.mark.slow
def test_it_beats_every_plain_method_on_unseen_samples(uneven, images, tuned):
    statistics = calib.collect(uneven, images)
    plain = calib.evaluate(uneven, [statistics.table(method) for method in METHODS], UNSEEN, simulate="qdq")
    found = calib.evaluate(uneven, tuned.model, UNSEEN).sqnr_db
    assert found > plain.to_frame().sqnr_db.max() + 10
    assert found == pytest.approx(tuned.sqnr_db, abs=4)
    assert not tuned.model.float_layers
    assert tuned.to_frame().kept["equalization"]


def test_the_model_has_its_weights_on_their_grid_and_one_scale_across_a_pool(tuned):
    constants = {each.name: to_array(each) for each in tuned.model.to_proto().graph.initializer}
    for name, scale, axis in quantizers(tuned.model).values():
        if axis is not None:
            levels = np.moveaxis(constants[name], axis, -1) / scale
            assert levels == pytest.approx(np.clip(levels.round(), -127, 127), abs=1e-3)
    assert tuned.table.get("r") == tuned.table.get("p")


def test_the_json_keeps_the_keys_that_programs_read(tuned):
    released = """table export precision sqnr_db agreement drop met table_sqnr_db method method_sqnr_db samples_fitted
        samples_held_out multiplications_added float_layers float_macs_share steps verdict missed"""
    figures = tuned.to_dict()
    assert figures.keys() >= set(released.split())
    assert figures["steps"][0].keys() >= {"step", "sqnr_db", "agreement", "drop", "kept"}
    assert (figures["samples_fitted"], figures["samples_held_out"]) == (90, 30)
    assert f"{tuned.sqnr_db:.1f}" in tuned._repr_html_()


@pytest.mark.slow
def test_threads_do_not_change_the_result(uneven, images, tuned):
    assert calib.tune(uneven, images, max_float=0, threads=3).model.to_proto() == tuned.model.to_proto()


@pytest.mark.slow
def test_held_out_samples_are_never_fitted_to(net, images, tmp_path):
    """Two of them change places, which leaves the statistics as they were. A swap with another changes the fit."""
    judged = []
    options = {"export": tmp_path / "q.onnx", "task": "none", "max_float": 0}
    first = calib.tune(net, images, metric=lambda _, sample: judged.append(sample.index) or 0, **options)
    held_out = list(dict.fromkeys(reversed(judged)))[: first.to_dict()["samples_held_out"]]
    assert np.any(first.to_frame().kept["weights"])
    other = next(index for index in range(len(images)) if index not in judged)

    def with_swapped(*pair):
        swapped = images.copy()
        swapped[list(pair)] = images[list(pair)[::-1]]
        return calib.tune(net, swapped, metric=lambda *_: 0, **options).model.to_proto()

    assert with_swapped(*held_out[:2]) == first.model.to_proto() != with_swapped(held_out[0], other)


@pytest.mark.slow
def test_a_model_that_is_exact_in_int8_stays_exact(tmp_path):
    """These weights and inputs lie on their grids already, so any change is for the worse."""
    w = np.float32(np.random.default_rng(0).integers(-127, 128, (8, 8)))
    w[0] = 127
    x = np.float32(np.random.default_rng(1).integers(-127, 128, (100, 8)))
    x[:, 0] = 127
    path = save_model(tmp_path / "m.onnx", "m (float[N,8] x) => (float[N,8] y) { y = MatMul (x, w) }", w=w)
    result = calib.tune(path, x)
    assert "weights" in result.to_frame().index
    assert np.array_equal(run(result.model, x=x)["y"], x @ w)


@pytest.mark.slow
def test_no_fit_is_reported_where_no_layer_can_be_fitted(tmp_path):
    text = "m (float[N,4,6,6] x) => (y) { y = ConvTranspose <group = 2> (x, w) }"
    path = save_model(tmp_path / "m.onnx", text, w=gaussian(4, 2, 3, 3))
    assert "weights" not in calib.tune(path, gaussian(100, 4, 6, 6)).to_frame().index


@pytest.mark.slow
def test_a_range_follows_the_outputs_not_the_values(tmp_path):
    """One feature has huge values that nothing depends on. No plain method can know that."""
    w = weights(8, 8)
    w[0] = 0
    path = save_model(
        tmp_path / "m.onnx", "m (float[N,50,8] x) => (float[N,50,8] y) { y = MatMul (x, w) }", w=w
    )
    x = gaussian(100, 50, 8) * np.float32([30, 1, 1, 1, 1, 1, 1, 1])
    result = calib.tune(path, x, export=tmp_path / "q.onnx")
    assert result.sqnr_db > result.to_frame().sqnr_db[list(METHODS)].max() + 15


def test_ranges_that_would_ruin_a_cache_stay_out_of_the_table(tmp_path):
    """As above, but a residual needs the huge values, and a cache would clip them for it too."""
    w = weights(8, 8)
    w[0] = 0
    text = "m (float[N,50,8] x) => (float[N,50,8] y) { a = MatMul (x, w)  y = Add (a, x) }"
    path = save_model(tmp_path / "m.onnx", text, w=w)
    x = gaussian(100, 50, 8) * np.float32([30, 1, 1, 1, 1, 1, 1, 1])
    result = calib.tune(path, x)
    assert result.table["x"] > np.abs(x).max() / 127 / 2
    assert result.sqnr_db > result.to_dict()["table_sqnr_db"] + 15


def test_decoding_that_a_cache_would_spoil_gets_no_line(tmp_path):
    text = """m (float[N,50,8] x) => (float[N,8,50] y) {
        a = MatMul (x, w)  offsets = Transpose <perm = [0, 2, 1]> (a)  y = Add (offsets, anchors) }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(8, 8), anchors=np.arange(50, dtype=np.float32))
    table = calib.tune(path, gaussian(100, 50, 8)).table
    assert ({"x", "a"} <= table.keys(), "y" in table) == (True, False)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A classifier whose middle layer reads features on a large offset, which no scale can resolve."""
    text = """m (float[N,8] x) => (float[N,8] y) {
        [first] a = Gemm (x, w, offset)  shown = Neg (a)
        [middle] b = Gemm (shown, eye, offset)  [last] y = Gemm (b, v) }"""
    path = tmp_path_factory.mktemp("fragile") / "m.onnx"
    return save_model(
        path,
        text,
        w=weights(8, 8),
        v=weights(8, 8, seed=1),
        eye=np.eye(8, dtype=np.float32),
        offset=np.full(8, 200, np.float32),
    )


def test_max_float_spends_its_layers_where_they_help(fragile):
    x = gaussian(200, 8, seed=5)
    none, one = (calib.tune(fragile, x, max_float=count) for count in (0, 1))
    assert not none.model.float_layers
    assert one.sqnr_db > none.sqnr_db + 15
    assert list(one.model.float_layers) == ["middle"]
    assert one.to_dict()["float_macs_share"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("limits", "floats", "met"),
    [
        ({}, ["middle"], None),
        ({"max_drop": 0.1}, ["middle"], True),
        ({"max_drop": 0.1, "max_float": 0}, [], False),
    ],
)
def test_the_fewest_layers_that_meet_the_goal_stay_in_float(fragile, limits, floats, met):
    result = calib.tune(fragile, gaussian(200, 8, seed=5), **limits)
    assert (list(result.model.float_layers), result.to_dict()["met"]) == (floats, met)


def test_a_transformer_gains_and_its_mask_gets_no_line(tmp_path):
    path, data, unseen = attention(tmp_path / "m.onnx"), sentences(100), sentences(40, seed=1)
    result = calib.tune(path, data)
    assert not {"penalty", "spread", "masked"} & result.table.keys()
    frame = calib.evaluate(path, [result.model, minmax(path, data)], unseen, simulate="qdq").to_frame()
    assert frame.sqnr_db.iloc[0] > frame.sqnr_db.iloc[1] + 6


def test_a_fixed_batch_and_little_memory(images, tmp_path):
    path = residual_net(tmp_path / "m.onnx", batch=7, gains=np.float32([60, 1, 1, 1, 1, 1, 1, 1]))
    result = calib.tune(path, images, exclude="fc", fp16=True, memory=300_000)
    assert result.to_dict()["samples_fitted"] == 90
    assert list(result.model.float_layers) == ["fc"]
    assert calib.evaluate(path, result.model, UNSEEN).sqnr_db > result.to_dict()["method_sqnr_db"] + 6


@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
@pytest.mark.parametrize("ending", ["y = ArgMax <axis = 1> (a)", "y = Unknown_TRT (a)"])
def test_a_model_may_end_in_a_node_that_picks_or_cannot_run(tmp_path, ending):
    text = f"m (float[N,8] x) => (y) {{ a = Gemm (x, w)  {ending} }}"
    result = calib.tune(save_model(tmp_path / "m.onnx", text, w=weights(8, 8)), gaussian(100, 8))
    assert result.verdict.grade == "good"
    assert result.model.to_proto().graph.node[-1].output == ["y"]


def test_queries_that_a_top_k_reorders_are_neither_fitted_nor_judged_by_their_places(tmp_path):
    """The scores all but tie, so quantizing shuffles the rows and changes little else."""
    text = """m (float[1,24,16] x) => (float[1,24,16] y) {
        tokens = MatMul (x, w0)
        first = ReduceMax <axes = [2], keepdims = 0> (tokens)
        fast = Mul (first, thousand)  scores = Sin (fast)
        best, places = TopK (scores, k)
        flat = Reshape (places, k)
        queries = Gather <axis = 1> (tokens, flat)
        y = MatMul (queries, w1)
    }"""
    constants = {"w0": weights(16, 16), "w1": weights(16, 16, seed=1), "thousand": np.float32(1000)}
    path = save_model(tmp_path / "m.onnx", text, k=np.int64([24]), **constants)
    result, unseen = calib.tune(path, gaussian(100, 24, 16)), gaussian(8, 24, 16, seed=5)
    exact, rounded = (np.sort(run(each, x=unseen[:1])["y"], axis=1) for each in (path, result.model))
    assert sqnr(exact, rounded) > 30
    assert result.sqnr_db > 30
    assert calib.evaluate(path, result.model, unseen).sqnr_db > 30


def test_a_cnn_with_one_attention_block_is_not_taken_for_a_transformer(tmp_path, caplog):
    text = """m (float[1,16,16] x) => (y) {
        q = Conv (x, w)  k = Conv (q, w)  scores = MatMul (q, k)  p = Softmax (scores)  y = MatMul (p, x)
    }"""
    path = save_model(tmp_path / "m.onnx", text, w=weights(16, 16, 1))
    assert len(calib.export(path, minmax(path, gaussian(8, 16, 16))).int8_layers) == 4
    assert "transformer" not in caplog.text


@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
@pytest.mark.parametrize("position", [0, 19])
def test_clipping_what_one_sample_holds_does_not_pass_for_a_gain(tmp_path, position):
    path = save_model(
        tmp_path / "m.onnx", "m (float[N,2048] x) => (y) { y = Gemm (x, w) }", w=weights(2048, 8)
    )
    x = gaussian(20, 2048)
    x[position, 0] = 100
    calib.tune(path, x, export=tmp_path / "q.onnx", max_float=0)
    assert calib.collect(path, x).table("percentile")["x"] < 10 / 127
    assert calib.Table.read(tmp_path / "q.onnx")["x"] > 50 / 127


def test_a_model_with_no_fp8_kernel_is_pointed_to_int8(tmp_path):
    text = "m (float[N, 3, 8, 8] x) => (float[N, 4, 2, 2] y) { y = Conv(x, w) }"
    path, x = save_model(tmp_path / "m.onnx", text, w=gaussian(4, 3, 7, 7)), gaussian(100, 3, 8, 8)
    with pytest.raises(calib.CalibError, match=r"kernel of 49 elements.*precision to int8"):
        calib.tune(path, x, precision="fp8")
    assert len(calib.tune(path, x, precision="int8").model.int8_layers) == 1


def test_mistakes_are_named_before_the_search(net, images):
    with pytest.raises(calib.CalibError, match="max_drop has no accuracy to measure"):
        calib.tune(net, images, task="none", max_drop=0.01)
    with pytest.raises(calib.CalibError, match="is left to quantize"):
        calib.tune(net, images, exclude="*")
    for data, arguments, message in (
        (images, {"max_float": -1}, "0 or more"),
        (images, {"max_drop": float("nan")}, "Give a fraction"),
        (images, {"exclude": "absent"}, "matches nothing"),
    ):
        with pytest.raises(calib.CalibError, match=message):
            calib.tune(net, data, **arguments)


def test_a_layer_that_the_user_excluded_keeps_its_weights(tmp_path):
    text = "m (float[N,16] x) => (float[N,16] y) { a = MatMul (x, w)  y = MatMul (a, v) }"
    v = gaussian(16, 16, seed=3)
    path = save_model(tmp_path / "m.onnx", text, w=weights(16, 16), v=v)
    on_the_grid = np.float32(np.random.default_rng(0).integers(-127, 128, (400, 2))).repeat(8, 1)
    result = calib.tune(path, on_the_grid, exclude="y")
    assert result.to_frame().kept["weights"]
    constants = {each.name: to_array(each) for each in result.model.to_proto().graph.initializer}
    assert np.array_equal(constants["v"], v)
