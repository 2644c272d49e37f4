import numpy as np
import pytest

import calib
from tests.graphs import minmax, run, weights
from tests.support import gaussian, save_model


def encoder(path, width, ending="y = Identity (b)", shape="N, 8"):
    text = f"m (float[{shape}] x) => (y) {{ a = MatMul (x, v)  r = Tanh (a)  b = MatMul (r, w)  {ending} }}"
    return save_model(path, text, v=weights(8, 12), w=weights(12, width, seed=1), gain=np.ones(width, "f"))


def coarse(path, x):
    return calib.export(path, calib.Table({name: 12 * scale for name, scale in minmax(path, x).items()}))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def nearest(vectors):
    return (unit(vectors) @ unit(vectors).T - 9 * np.eye(len(vectors))).argmax(1)


def test_figures_match_a_plain_computation(tmp_path):
    path, x = encoder(tmp_path / "m.onnx", 128), gaussian(600, 8)
    quantized = coarse(path, x)
    fp32, int8 = (run(model, x=x)["y"] for model in (path, quantized))
    found, cosines = calib.evaluate(path, quantized, x).to_dict(), (unit(fp32) * unit(int8)).sum(1)
    assert found["task"] == "embed"
    assert (found["cosine"], found["cosine_min"]) == pytest.approx((cosines.mean(), cosines.min()), abs=1e-4)
    assert found["agreement"] == pytest.approx((nearest(fp32) == nearest(int8)).mean(), abs=0.005)
    assert found["agreement"] < 0.9


@pytest.mark.parametrize(
    ("width", "ending", "shape", "task"),
    [
        (384, "y = Identity (b)", "N, 8", "embed"),
        (100, "y = LpNormalization (b)", "N, 8", "embed"),
        (100, "n = ReduceL2 <axes = [1]> (b)  y = Div (b, n)", "N, 8", "embed"),
        (40, "y = LayerNormalization (b, gain)", "N, 5, 8", "embed"),
        (
            40,
            "n = LayerNormalization (b, gain)  y = ReduceMean <axes = [1], keepdims = 0> (n)",
            "N, 5, 8",
            "embed",
        ),
        (1000, "y = Identity (b)", "N, 8", "classify"),
        (100, "y = Div (b, gain)", "N, 8", "classify"),
        (256, "y = Softmax (b)", "N, 8", "classify"),
        (9, "y = Identity (b)", "N, 5, 8", "positions"),
    ],
)
def test_auto_tells_an_embedding_from_class_scores(tmp_path, width, ending, shape, task):
    path, x = encoder(tmp_path / "m.onnx", width, ending, shape), gaussian(6, *map(int, shape.split(",")[1:]))
    assert calib.evaluate(path, minmax(path, x), x).to_dict()["task"] == task


def test_labels_make_a_classifier_of_any_width(tmp_path):
    path, x = encoder(tmp_path / "m.onnx", 256), gaussian(6, 8)
    assert calib.evaluate(path, minmax(path, x), x, labels=range(6)).to_dict()["task"] == "classify"


@pytest.mark.parametrize(("ending", "judged"), [("Tanh", "tokens"), ("LpNormalization", "pooled")])
def test_neighbours_are_those_of_a_pooled_output_unless_it_is_berts_pooler(tmp_path, ending, judged):
    text = f"""m (float[N,5,8] x) => (tokens, pooled) {{
        tokens = MatMul (x, v)  first = Gather <axis = 1> (tokens, zero)  d = MatMul (first, w)  pooled = {ending} (d)
    }}"""
    path = save_model(
        tmp_path / "m.onnx", text, v=weights(8, 128), w=weights(128, 128, seed=1), zero=np.array(0, np.int64)
    )
    # The first tokens are nearly alike, so the two outputs keep very different shares of their neighbours.
    x = gaussian(200, 5, 8)
    x[:, 0] = 1 + 0.1 * x[:, 0]
    quantized = coarse(path, x)
    fp32, int8 = (run(model, x=x) for model in (path, quantized))
    kept = {
        "tokens": (nearest(fp32["tokens"].mean(1)) == nearest(int8["tokens"].mean(1))).mean(),
        "pooled": (nearest(fp32["pooled"]) == nearest(int8["pooled"])).mean(),
    }
    assert kept["tokens"] > kept["pooled"] + 0.3
    assert calib.evaluate(path, quantized, x).agreement == pytest.approx(kept[judged], abs=0.02)


def test_duplicates_may_trade_places(tmp_path):
    path, x = encoder(tmp_path / "m.onnx", 128), np.tile(gaussian(5, 8), (3, 1))
    assert calib.evaluate(path, calib.export(path, minmax(path, x)), x).agreement == 1


def test_padded_positions_count_in_no_figure(tmp_path):
    text = "m (float[N,T,8] x, int64[N,T] attention_mask) => (y) { y = MatMul (x, w) }"
    path, x = save_model(tmp_path / "m.onnx", text, w=weights(8, 128)), gaussian(20, 3, 8)
    bare = {"x": x, "attention_mask": np.ones((20, 3), int)}
    # The padding lies far outside the range, so it would be clipped hard.
    padded = {"x": np.hstack([x, 50 * x]), "attention_mask": np.tile([1, 1, 1, 0, 0, 0], (20, 1))}
    quantized = calib.export(path, minmax(path, bare))
    without, with_padding = (calib.evaluate(path, quantized, each).to_dict() for each in (bare, padded))
    for key in ("cosine", "cosine_min", "agreement", "sqnr_db"):
        assert with_padding[key] == pytest.approx(without[key])
    assert with_padding["sqnr_db"] > 30


def test_the_task_embed_needs_vectors(tmp_path):
    path, x = encoder(tmp_path / "m.onnx", 4, shape="N, 2, 5, 8"), gaussian(3, 2, 5, 8)
    with pytest.raises(calib.CalibError, match=r"embed needs .* gives 'y' \[1, 2, 5, 4\]"):
        calib.evaluate(path, minmax(path, x), x, task="embed")
