import numpy as np
import pytest

import calib
from calib.graph.ort_runner import OrtRunner
from tests.graphs import attention, minmax, sentences


@pytest.mark.slow
def test_the_costly_layer_leads_and_its_figure_is_that_of_quantizing_it_alone(net, table, images):
    ruined = table.with_ranges({"a": 300})
    frame = calib.sensitivity(net, ruined, images[:16], simulate="qdq").to_frame().set_index("layer")
    assert frame.index[0] == "second"
    assert frame.activations_sqnr_db["second"] < frame.weights_sqnr_db["second"] - 15
    for name, row in frame.iterrows():
        alone = calib.export(net, ruined, exclude=[other for other in frame.index if other != name])
        both = -10 * np.log10(10 ** (-row.weights_sqnr_db / 10) + 10 ** (-row.activations_sqnr_db / 10))
        assert calib.evaluate(net, alone, images[:16], task="none").to_dict()["outputs"][0][
            "sqnr_db"
        ] == pytest.approx(both, abs=1.5)
    assert frame.macs.to_dict() == {
        "stem": 64 * 8 * 27,
        "first": 16 * 8 * 72,
        "second": 16 * 8 * 72,
        "shortcut": 16 * 64,
        "fc": 80,
    }


def test_the_work_does_not_grow_with_the_data(net, table, images, monkeypatch):
    calls, run = [], OrtRunner.__call__
    monkeypatch.setattr(OrtRunner, "__call__", lambda self, feeds: calls.append(1) or run(self, feeds))
    counts = []
    for data in (images[:8], images):
        calls.clear()
        assert calib.sensitivity(net, table, data, samples=8, device="cpu").samples == 8
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_weights_that_tune_has_rounded_have_no_figure(net, images):
    tuned = calib.tune(net, images[:64])
    assert tuned.to_frame().kept["weights"]
    frame = calib.sensitivity(net, tuned.model, images).to_frame()
    assert (frame.weights_sqnr_db.isna().any(), np.isinf(frame.weights_sqnr_db).any()) == (True, False)


@pytest.mark.slow
def test_a_product_of_two_activations_has_no_weights(tmp_path):
    path, data = attention(tmp_path / "m.onnx"), sentences(8)
    result = calib.sensitivity(path, minmax(path, data), data)
    frame = result.to_frame().set_index("layer")
    assert set(frame.index[frame.weights_sqnr_db.isna()]) == {"scores", "mix"}
    assert np.isfinite(frame.activations_sqnr_db).all()
    assert [each.get_text() for each in calib.plot.sensitivity(result).get_yticklabels()] == list(frame.index)
