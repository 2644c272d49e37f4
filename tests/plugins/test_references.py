"""The stock references, against ONNX's own suppression and figures worked out from NVIDIA's formulas."""

import numpy as np
import onnx
import onnxruntime
import pytest

from calib.graph.plugins import stock_references


def call(operator, *inputs, **fields):
    return stock_references()[operator](*(np.asarray(each, np.float32) for each in inputs), **fields)


def onnx_detections(boxes, scores, *, iou, threshold):
    """Each image's (box index, class) pairs by ONNX's NonMaxSuppression, best score first."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        nms (float[N, B, 4] boxes, float[N, C, B] scores) => (int64[K, 3] kept)
        <int64[1] most = {{100000}}, float[1] iou = {{{iou}}}, float[1] threshold = {{{threshold}}}>
        {{ kept = NonMaxSuppression(boxes, scores, most, iou, threshold) }}""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (kept,) = session.run(None, {"boxes": boxes, "scores": scores.transpose(0, 2, 1).copy()})
    kept = kept[np.argsort(-scores[kept[:, 0], kept[:, 2], kept[:, 1]], kind="stable")]
    return [(kept[kept[:, 0] == image, 2], kept[kept[:, 0] == image, 1]) for image in range(len(boxes))]


@pytest.mark.parametrize("most", [10, 900])
@pytest.mark.parametrize("operator", ["EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
def test_suppression_agrees_with_onnx(operator, most):
    random = np.random.default_rng(1)
    boxes, scores = random.random((2, 300, 4), np.float32), random.random((2, 300, 3), np.float32)
    fields = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_output_boxes": most}
    fields |= {"scoreThreshold": 0.3, "iouThreshold": 0.4, "keepTopK": most, "topK": 900, "numClasses": 3}
    counts, found, found_scores, classes = call(operator, boxes[:, :, None], scores, **fields)

    assert counts.shape == ((2,) if operator == "BatchedNMS_TRT" else (2, 1))
    for image, (rows, labels) in enumerate(onnx_detections(boxes, scores, iou=0.4, threshold=0.3)):
        assert 10 < len(rows) < (scores[image] > 0.3).sum()
        rows, labels, count = rows[:most], labels[:most], counts[image].item()
        np.testing.assert_array_equal(found[image, :count], boxes[image, rows])
        np.testing.assert_array_equal(found_scores[image, :count], scores[image, rows, labels])
        np.testing.assert_array_equal(classes[image, :count], labels)
        assert not found[image, count:].any()
        assert (classes[image, count:] == (0 if operator == "EfficientNMS_TRT" else -1)).all()


EFFICIENT = {"score_threshold": 0.5, "iou_threshold": 0.5, "max_output_boxes": 3}
TWINS = [[[0, 0, 1, 1], [0, 0, 1, 0.9]]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 1]),
        ({"class_agnostic": 1}, [0]),
        ({"background_class": 0}, [1]),
        ({"score_threshold": 1}, []),
    ],
)
def test_efficient_classes(fields, expected):
    count, _, _, classes = call("EfficientNMS_TRT", TWINS, [[[0.9, 0], [0, 0.8]]], **EFFICIENT | fields)
    assert classes[0, : count.item()].tolist() == expected


def test_efficient_decodes_against_anchors_and_applies_the_sigmoid():
    offsets, anchors = [[[0.5, -0.25, np.log(2), 0]]], [[[10, 20, 4, 8]]]
    _, boxes, scores, _ = call(
        "EfficientNMS_TRT", offsets, [[[np.log(3)]]], anchors, box_coding=1, score_activation=1, **EFFICIENT
    )
    np.testing.assert_allclose(boxes[0, 0], [8, 14, 16, 22], rtol=1e-6)
    np.testing.assert_allclose(scores[0], [0.75, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(("twins", "kept"), [(4999, 2), (5000, 1)])
def test_efficient_looks_at_5000_candidates(twins, kept):
    boxes, scores = [[0, 0, 1, 1]] * twins + [[2, 2, 3, 3]], [[0.9]] * twins + [[0.8]]
    assert call("EfficientNMS_TRT", [boxes], [scores], **EFFICIENT)[0] == kept


def test_efficient_takes_a_box_for_each_class():
    _, boxes, _, _ = call("EfficientNMS_TRT", [[[[0, 0, 1, 1], [2, 2, 3, 3]]]], [[[0.1, 0.9]]], **EFFICIENT)
    assert boxes[0, 0].tolist() == [2, 2, 3, 3]


BATCHED = {"numClasses": 1, "topK": 2, "keepTopK": 2, "scoreThreshold": 0.1, "iouThreshold": 0.3}


def test_batched_looks_only_at_the_top_k_of_a_class_and_clips():
    boxes = [[[-0.1, 0, 1, 1.2], [0, 0, 1, 1], [2, 2, 3, 3]]]
    count, found, _, _ = call("BatchedNMS_TRT", boxes, [[0.9, 0.8, 0.7]], **BATCHED)
    assert (count.item(), found[0, 0].tolist()) == (1, [0, 0, 1, 1])


@pytest.mark.parametrize(("normalized", "expected"), [(1, 2), (0, 1)])
def test_batched_boxes_in_pixels_include_their_edges(normalized, expected):
    # These touch: an overlap of 0 as areas, and of 2/6 as pixels.
    boxes = [[[0, 0, 1, 1], [1, 0, 2, 1]]]
    assert call("BatchedNMS_TRT", boxes, [[0.9, 0.8]], isNormalized=normalized, **BATCHED)[0] == expected


@pytest.mark.parametrize(
    ("fields", "offsets", "expected"),
    [
        ({"codeType": 0}, [1, 0, 0, -0.5], [0.3, 0.2, 0.4, 0.5]),
        ({"codeType": 0, "varianceEncodedInTarget": 1}, [0.1, 0, 0, 0.9], [0.3, 0.2, 0.4, 1]),
        ({"codeType": 1}, [1, 0, 5 * np.log(2), 0], [0.12, 0.2, 0.52, 0.6]),
        ({"codeType": 2}, [1, 1, 1, 1], [0.22, 0.24, 0.44, 0.68]),
        ({}, [0, 1, 0, 5 * np.log(2)], [0.12, 0.2, 0.52, 0.6]),
    ],
)
def test_detection_output_decodes(fields, offsets, expected):
    priors = np.reshape([0.2, 0.2, 0.4, 0.6, 0.1, 0.1, 0.2, 0.2], (1, 2, 4, 1))
    scores = np.reshape([0.9, 0.1, 0.2, 0.8], (2, 2, 1, 1))
    fields |= {"numClasses": 2, "topK": 2, "keepTopK": 2, "confidenceThreshold": 0.5, "nmsThreshold": 0.5}
    rows, counts = call(
        "NMS_TRT", np.reshape(offsets * 2, (2, 4, 1, 1)), priors, scores, backgroundLabelId=0, **fields
    )
    assert (counts.dtype, counts.view(np.int32).tolist()) == (np.float32, [[[[0]]], [[[1]]]])
    np.testing.assert_allclose(rows[1, 0], [[1, 1, 0.8, *expected], [1, -1, 0, 0, 0, 0, 0]], atol=1e-6)


def test_grid_anchor_makes_the_1917_priors_of_ssd_300():
    maps = call(
        "GridAnchor_TRT",
        aspectRatios=[1, 2, 0.5, 3, 0.33],
        featureMapShapes=[19, 10, 5, 3, 2, 1],
        variance=[0.1, 0.1, 0.2, 0.2],
    )
    corners, variances = np.concatenate(maps, axis=2).reshape(2, 1917, 4)
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    np.testing.assert_allclose(centres[[0, 3, 57, -1]] * 38, [[1, 1], [3, 1], [1, 3], [19, 19]], atol=1e-5)
    np.testing.assert_allclose(sizes[:3], [[0.1, 0.1], [0.28284, 0.14142], [0.14142, 0.28284]], atol=1e-5)
    np.testing.assert_allclose(sizes[[1083, 1088, -1], 0], [0.35, 0.41833, 0.97468], atol=1e-5)
    assert (variances == np.float32([0.1, 0.1, 0.2, 0.2])).all()


def test_only_the_rect_plugin_takes_heights_and_widths():
    fields = {"aspectRatios": [1, 2, 0.5], "featureMapShapes": [2, 4], "variance": [1] * 4, "numLayers": 1}
    (priors,) = call("GridAnchorRect_TRT", **fields)
    np.testing.assert_allclose(priors.reshape(2, 24, 4)[0, 0], [0.075, 0.2, 0.175, 0.3], atol=1e-6)
    with pytest.raises(ValueError, match="GridAnchorRect_TRT"):
        call("GridAnchor_TRT", **fields)


def test_flatten_concat_keeps_samples_apart():
    joined = call("FlattenConcat_TRT", np.arange(8).reshape(2, 1, 2, 2), [[[[8]]], [[[9]]]])
    assert joined.shape == (2, 5, 1, 1)
    assert joined[..., 0, 0].tolist() == [[0, 1, 2, 3, 8], [4, 5, 6, 7, 9]]
