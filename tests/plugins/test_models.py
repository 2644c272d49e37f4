"""Models with plugin nodes, from calibration to export."""

import json

import numpy as np
import onnx
import pytest

import calib
from calib.bundled import bundled
from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from tests.plugins.test_references import onnx_detections
from tests.support import gaussian, save_model

TEMPLATE = bundled("plugins") / "template.py"
FACES = ["--divide", 1, "--mean", 127, "--std", 128, "--samples", 4, "--method", "percentile"]


@pytest.fixture(params=["", "com.example"])
def clipped(request, tmp_path, monkeypatch):
    """m.onnx, with the template's plugin between two layers, and x.npy to feed it."""
    monkeypatch.chdir(tmp_path)
    operator = f"{request.param}.ScaledClip_TRT".lstrip(".")
    text = f"""g (float[N, 16] x) => (float[N, 16] y, float[N, 16] side) {{
        [first] a = MatMul(x, v)
        [clip] b = {operator}<limit = 2.5, gain = 3.0, plugin_version = "1">(a)
        [second] y = MatMul(b, w)
        side = Tanh(a)
    }}"""
    save_model(
        "m.onnx", text, domains=filter(None, [request.param]), v=gaussian(16, 16), w=gaussian(16, 16, seed=1)
    )
    np.save("x.npy", gaussian(200, 16, seed=2))


def test_without_a_reference_the_rest_is_calibrated(cli, clipped):
    outcome = cli("run", "m.onnx", "x.npy", "-o", "t.cache")
    assert outcome.code == 0
    assert set(calib.Table.read("t.cache")) == {"x", "a", "side"}
    assert all(word in outcome.out + outcome.err for word in ("ScaledClip_TRT", "'clip'", "'b'", "'y'"))


@pytest.mark.slow
def test_the_template_carries_calibration_and_evaluation_through_the_node(cli, clipped):
    assert (
        cli("run", "m.onnx", "x.npy", "-o", "t.cache", "--method", "minmax", "--plugin", TEMPLATE).code == 0
    )
    table = calib.Table.read("t.cache")
    y = np.clip(np.load("x.npy") @ gaussian(16, 16) * 3, -2.5, 2.5) @ gaussian(16, 16, seed=1)
    assert [table["b"] * 127, table["y"] * 127] == pytest.approx([2.5, np.abs(y).max()], rel=1e-5)

    assert cli("export", "m.onnx", "t.cache", "-o", "q.onnx").code == 0
    for quantized in ("t.cache", "q.onnx"):
        outcome = cli("eval", "m.onnx", quantized, "x.npy", "--plugin", TEMPLATE, "--format", "json")
        assert 10 < json.loads(outcome.out)["sqnr_db"] < 50


@pytest.mark.parametrize("flags", [[], ["--fp16"]])
def test_export_keeps_the_node_as_it_is(cli, clipped, flags):
    calib.Table(dict.fromkeys(["x", "a", "b", "y"], 0.1)).write("t.cache")
    assert cli("export", "m.onnx", "t.cache", "-o", "q.onnx", *flags).code == 0
    (before,), (after,) = (
        [n for n in onnx.load(path).graph.node if n.name == "clip"] for path in ("m.onnx", "q.onnx")
    )
    assert (after.op_type, after.domain, after.attribute) == (before.op_type, before.domain, before.attribute)
    assert dict(calib.Table.read("q.onnx")) == pytest.approx({"x": 0.1, "b": 0.1}, rel=1e-3)


def test_the_classic_ssd_head_calibrates_through_the_stock_references(tmp_path):
    text = """ssd (float[N, 4, 2, 2] x) => (float[N, 1, 5, 7] NMS, float[N, 1, 1, 1] NMS_1) {
        small = MaxPool<kernel_shape = [2, 2]>(x)
        loc0 = Conv(x, l0) loc1 = Conv(small, l1) conf0 = Conv(x, c0) conf1 = Conv(small, c1)
        loc = FlattenConcat_TRT<axis = 1, ignoreBatch = 0>(loc0, loc1)
        conf = FlattenConcat_TRT<axis = 1, ignoreBatch = 0>(conf0, conf1)
        fine, coarse = GridAnchor_TRT<
            numLayers = 2, aspectRatios = [1.0, 2.0, 0.5], featureMapShapes = [2, 1], variance = [0.1, 0.1, 0.2, 0.2]>()
        priors = Concat<axis = 2>(fine, coarse)
        NMS, NMS_1 = NMS_TRT<numClasses = 3, backgroundLabelId = 0, topK = 16, keepTopK = 5, confSigmoid = 1,
            confidenceThreshold = 0.1, nmsThreshold = 0.6, inputOrder = [0, 2, 1]>(loc, priors, conf)
    }"""
    filters = {"l0": 12, "l1": 16, "c0": 9, "c1": 12}
    model = save_model(
        tmp_path / "ssd.onnx", text, **{name: gaussian(n, 4, 1, 1, seed=n) for name, n in filters.items()}
    )
    table = calib.collect(model, [gaussian(40, 4, 2, 2)]).table("minmax")
    assert table["loc"] == max(table["loc0"], table["loc1"])
    assert table["NMS"] * 127 == pytest.approx(2)
    assert 0 < table["NMS_1"] < 1e-30  # The count is int32 bits, read as a float.


def ultraface_with_nms(data, path):
    model = onnx.load(data / "models/ultraface_RFB-320.onnx")
    outputs = {"count": 6, "kept_boxes": 1, "kept_scores": 1, "kept_classes": 6}
    fields = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_output_boxes": 100, "background_class": 0}
    model.graph.node.append(
        onnx.helper.make_node(
            "EfficientNMS_TRT", ["boxes", "scores"], outputs, "nms", plugin_version="1", **fields
        )
    )
    del model.graph.output[:]
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()
    )
    onnx.save(model, path)
    return path


@pytest.mark.slow
def test_ultraface_has_the_same_upstream_scales_with_and_without_the_reference(
    cli, data, tmp_path, monkeypatch
):
    model = ultraface_with_nms(data, tmp_path / "nms.onnx")

    def run(model):
        outcome = cli("run", model, data / "coco128", *FACES, "--quantize-head", "-o", tmp_path / "t.cache")
        assert outcome.code == 0
        return dict(calib.Table.read(tmp_path / "t.cache")), outcome.out + outcome.err

    plain, _ = run(data / "models/ultraface_RFB-320.onnx")
    with_reference, _ = run(model)
    monkeypatch.setattr("calib.graph.load.stock_references", dict)
    without, summary = run(model)
    assert without == plain
    assert all(word in summary for word in ("EfficientNMS_TRT", "kept_boxes", "kept_scores"))
    assert with_reference.keys() - plain.keys() == {"kept_boxes", "kept_scores"}
    assert {name: with_reference[name] for name in plain} == plain


def test_ultraface_s_boxes_agree_with_onnx_s_suppression(data, tmp_path):
    model = load_model(ultraface_with_nms(data, tmp_path / "nms.onnx"))
    run = OrtRunner(model, ["boxes", "scores", "count", "kept_boxes"])
    stream = calib.BatchStream(
        data / "coco128", samples=24, preprocess=calib.Preprocess(divide=1, mean=127, std=128)
    )
    kept = suppressed = 0
    for image in stream.for_inputs(model.inputs):
        found = run({"input": image})
        faces = found["scores"][..., 1:]
        ((rows, _),) = onnx_detections(found["boxes"], faces, iou=0.4, threshold=0.3)
        np.testing.assert_array_equal(
            found["kept_boxes"][0, : found["count"].item()], found["boxes"][0, rows]
        )
        kept, suppressed = kept + len(rows), suppressed + (faces > 0.3).sum() - len(rows)
    assert min(kept, suppressed) > 10
