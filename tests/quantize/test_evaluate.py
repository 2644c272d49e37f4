import numpy as np
import pytest

import calib
from calib.judge.intervals import drop_interval, share_interval
from tests.graphs import attention, minmax, residual_net, run, sentences, sqnr, weights
from tests.support import gaussian, save_model


@pytest.fixture(scope="module")
def coarse(table):
    """Bad enough to change some answers."""
    return calib.Table({name: scale * 24 for name, scale in table.items()})


def test_figures_match_a_plain_computation(net, coarse, images):
    fp32, int8 = (run(model, x=images)["logits"] for model in (net, calib.export(net, coarse)))
    labels = np.where(np.arange(120) % 3, fp32.argmax(1), np.arange(120) % 10)
    found = calib.evaluate(net, coarse, images, labels=labels, simulate="qdq").to_dict()
    assert found["agreement"] == (fp32.argmax(1) == int8.argmax(1)).mean() < 1
    for side, logits in (("fp32", fp32), ("int8", int8)):
        assert found[f"top1_{side}"] == (logits.argmax(1) == labels).mean()
        assert found[f"top5_{side}"] == (np.argsort(-logits)[:, :5] == labels[:, None]).any(1).mean()
    assert found["drop"] == pytest.approx(found["top1_fp32"] - found["top1_int8"])
    assert found["sqnr_db"] == pytest.approx(
        sqnr(*(each - each.mean(1, keepdims=True) for each in (fp32, int8))), abs=0.01
    )
    assert found["outputs"] == [
        {
            "name": "logits",
            "sqnr_db": pytest.approx(sqnr(fp32, int8), abs=0.01),
            "cosine": pytest.approx(
                np.vdot(fp32, int8) / np.linalg.norm(fp32) / np.linalg.norm(int8), abs=1e-4
            ),
            "minkowski": pytest.approx(np.linalg.norm(fp32 - int8, 3, axis=1).mean(), rel=1e-3),
        }
    ]


def test_intervals_match_published_values_and_cover_the_truth():
    # Newcombe, Statistics in Medicine 17 (1998), table I.
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    draws = np.random.default_rng(0).multinomial(500, [0.03, 0.01, 0.96], 2000)
    covered = [low <= 0.02 <= high for low, high in (drop_interval(lost, won, 500) for lost, won, _ in draws)]
    assert 0.94 < np.mean(covered) < 0.98


@pytest.mark.slow
def test_tables_and_models_stand_side_by_side(net, table, coarse, images, tmp_path):
    exported = calib.export(net, table, tmp_path / "no-suffix")
    given = {
        "table": table,
        "model": exported,
        "file": tmp_path / "no-suffix",
        "proto": exported.to_proto(),
        "coarse": coarse,
    }
    frame = calib.evaluate(net, given, images, simulate="qdq").to_frame()
    assert list(frame.index) == list(given)
    assert frame.sqnr_db.iloc[:4].nunique() == 1
    assert frame.sqnr_db["table"] > frame.sqnr_db["coarse"] + 15


def test_only_the_cache_feels_a_tensor_that_no_layer_reads(net, table, images):
    ruined = table.with_ranges({"r": 0.01})
    assert (
        calib.evaluate(net, ruined, images).sqnr_db
        < 10
        < calib.evaluate(net, ruined, images, simulate="qdq").sqnr_db
    )


def test_a_fixed_batch_counts_every_sample_once(net, coarse, images, tmp_path):
    fixed = calib.evaluate(residual_net(tmp_path / "m.onnx", batch=4), coarse, images[:6]).to_dict()
    free = calib.evaluate(net, coarse, images[:6]).to_dict()
    assert (fixed["samples"], fixed["agreement"]) == (6, free["agreement"])
    assert fixed["sqnr_db"] == pytest.approx(free["sqnr_db"], abs=0.01)


def test_a_transformer_with_integer_inputs_of_varying_length(tmp_path):
    path, data = attention(tmp_path / "m.onnx"), sentences(30)
    exported = calib.export(path, minmax(path, data))
    fp32, int8 = (
        np.concatenate([run(model, **each)["y"][0, :-1] for each in data]) for model in (path, exported)
    )
    result = calib.evaluate(path, exported, data, task="none")
    assert result.sqnr_db == pytest.approx(sqnr(fp32 - fp32.mean(0), int8 - fp32.mean(0)), abs=0.1)
    assert (result.agreement, result.drop) == (None, None)


def test_a_users_metric_is_averaged_for_both_sides(net, coarse, images):
    def closeness(outputs, sample):
        return sample.label - np.abs(outputs["logits"] - sample.fp32["logits"]).max()

    found = calib.evaluate(
        net, coarse, images[:4], labels=[1, 2, 3, 4], metric=closeness, simulate="qdq"
    ).to_dict()
    fp32, int8 = (run(model, x=images[:4])["logits"] for model in (net, calib.export(net, coarse)))
    assert found["metric_fp32"] == 2.5
    assert found["drop"] == pytest.approx(np.abs(fp32 - int8).max(1).mean(), rel=1e-3)
    with pytest.raises(calib.CalibError, match="sample 0: the metric failed: KeyError"):
        calib.evaluate(net, coarse, images, metric=lambda outputs, _: outputs["absent"])


@pytest.mark.slow
def test_plugin_references_run_in_both_models(tmp_path):
    @calib.plugin("Double_TRT")
    def double(x):
        return 2 * x

    text = (
        "m (float[N,4,3,3] x) => (float[N,4,3,3] y) { a = Conv (x, w)  b = Double_TRT (a)  y = Conv (b, w) }"
    )
    path, x = save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1)), gaussian(100, 4, 3, 3)
    tuned = calib.tune(path, x, plugins=double)
    assert 30 < calib.evaluate(path, tuned.table, x, plugins=double).sqnr_db < 50
    assert len(calib.sensitivity(path, tuned.table, x, plugins=double).to_frame()) == 2
    without = calib.evaluate(path, tuned.table, x).outcomes[0].evaluation
    assert [each.name for each in without.outputs] == ["a"]
    assert "A plugin node hides 'y'" in without.notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [10] * 120, "max_drop": 0.1}, "classes run from 0 to 9"),
        ({"labels": [1, 2]}, "2 labels for"),
        ({"labels": ".", "max_drop": 0.1}, "No output was read as what they label"),
        ({"labels": ".", "task": "classify"}, "Set task to detect"),
        ({"labels": [1] * 120, "task": "detect"}, "a folder with one YOLO text file per image"),
        ({"decode": print, "task": "embed"}, "decode reads a detector's outputs"),
        ({"task": "yolo"}, r"the model gives 'logits' \[1, 10\]"),
        ({"task": "ssd"}, "needs two outputs"),
        ({"task": "yollo"}, "Did you mean 'yolo'"),
        ({"simulate": "engine"}, "Choose cache or qdq"),
        ({"p": 0}, "above 0"),
    ],
)
def test_mistakes_are_named(net, table, images, tmp_path, arguments, message):
    np.save(tmp_path / "x.npy", images)
    with pytest.raises(calib.CalibError, match=message):
        calib.evaluate(net, table, tmp_path / "x.npy", **arguments)


def test_a_model_of_another_graph_or_without_qdq_is_noticed(net, images, tmp_path):
    with pytest.raises(calib.CalibError, match=r"inputs or outputs of .* differ"):
        calib.evaluate(net, attention(tmp_path / "m.onnx"), images)
    itself = calib.evaluate(net, net, images)
    assert (itself.sqnr_db, itself.verdict.grade) == (np.inf, "poor")


def test_a_sample_that_the_model_fails_on_is_named_or_skipped(tmp_path):
    text = "m (int64[N,2] ids) => (y) { rows = Gather (words, ids)  y = MatMul (rows, w) }"
    path = save_model(tmp_path / "m.onnx", text, words=weights(5, 4), w=weights(4, 3))
    np.save(tmp_path / "x.npy", [[0, 1], [2, 99], [3, 4]])
    table = calib.Table({"rows": 0.01, "y": 0.01})
    with pytest.raises(calib.CalibError, match=r"The sample was .*x\.npy"):
        calib.evaluate(path, table, tmp_path / "x.npy")
    with pytest.warns(calib.CalibWarning, match="Skipped"):
        found = calib.evaluate(path, table, calib.BatchStream(tmp_path / "x.npy", skip_bad=True))
    assert found.to_dict()["samples"] == 2
