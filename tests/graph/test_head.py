import pytest

import calib
from calib.graph.load import load_model
from calib.graph.patterns.head import before_head, head_of
from tests.graphs import joined_detector, weights
from tests.support import gaussian, save_model

YOLOX = calib.Preprocess.preset("yolo", divide=1, bgr=True, resize="letterbox-corner")
DETECTORS = {
    "yolov5n_320": ("yolo", 3),
    "yolov8n_320": ("yolo", 6),
    "yolox_nano": (YOLOX, 9),
    "ultraface_RFB-320": (calib.Preprocess(divide=1, mean=127, std=128), 8),
}


@pytest.mark.parametrize("name", DETECTORS)
def test_a_real_detectors_head_is_all_that_follows_its_last_convolutions(data, name, caplog):
    caplog.set_level("INFO", "calib")
    (recipe, last_layers), model = DETECTORS[name], load_model(data / f"models/{name}.onnx")
    statistics = calib.collect(
        model, calib.BatchStream(data / "coco128/images", preprocess=recipe, samples=2)
    )
    whole, table = statistics.table("minmax", quantize_head=True), statistics.table("minmax")
    head = [each for each in whole if each not in table]
    assert caplog.text.count("The head stays in float") == 1
    assert head == head_of(model.ir.graph)
    assert set(model.outputs) <= set(head)
    assert table.items() <= whole.items()
    assert [model.operators[each] for each in before_head(model.ir.graph)] == ["Conv"] * last_layers
    assert not calib.export(model, table).float_layers
    assert not [
        each for each in calib.lint(table, model=model) if each.rule in ("missing-tensor", "erased-scores")
    ]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat <axis = 1> (a, b)",
        "s = Sigmoid (b)  y = Concat <axis = 1> (a, s)",
        "g = Sigmoid (a)  silu = Mul (a, g)  s = Sigmoid (b)  y = Concat <axis = 1> (silu, s)",
        "p = Mul (a, two)  q = Mul (b, two)  y = Concat <axis = 1> (p, q)",
        "r = Add (a, b)  s = Sigmoid (b)  y = Concat <axis = 1> (r, s)",
        "n = ReduceL2 <axes = [1]> (a)  unit = Div (a, n)  s = Softmax (b)  y = Concat <axis = 1> (unit, s)",
        "s = Softmax <axis = 1> (a)  c = Conv (s, w)  y = Add (c, b)",
    ],
)
def test_other_endings_keep_every_line(tmp_path, nodes):
    text = f"m (float[1,2,4,4] x) => (y) {{ a = Conv (x, w)  b = Conv (a, w)  {nodes} }}"
    path = save_model(tmp_path / "m.onnx", text, w=weights(2, 2, 1, 1), two=weights(1) + 2)
    statistics = calib.collect(path, gaussian(4, 2, 4, 4))
    assert list(statistics.table()) == [tensor.name for tensor in statistics.tensors]


def test_a_head_that_ends_in_an_nms_plugin_is_the_same_in_the_graph_and_in_statistics(tmp_path):
    text = """m (float[1,2,4,4] x) => (float[1,9,4] kept) {
        a = Conv (x, w)  b = Conv (a, w)
        near = Sub (two, b)  far = Add (two, b)  boxes = Concat <axis = 1> (near, far)
        c = Conv (a, w)  scores = Sigmoid (c)
        kept = OwnNMS_TRT (boxes, scores)
    }"""
    model = load_model(save_model(tmp_path / "m.onnx", text, w=weights(2, 2, 1, 1), two=weights(1) + 2))
    assert head_of(model.ir.graph) == ["near", "far", "boxes", "scores", "kept"]
    with pytest.warns(calib.CalibWarning):
        assert list(calib.collect(model, gaussian(4, 2, 4, 4)).table()) == ["x", "a", "b", "c"]


def test_stored_statistics_and_the_flags_that_bring_the_head_back(cli, tmp_path):
    path, x = joined_detector(tmp_path / "m.onnx"), gaussian(8, 3, 8, 8)
    calib.collect(path, x).write(tmp_path / "s.npz")
    assert "y" in calib.collect(path, x, match_tensorrt=True).table()
    for flags, has_head in (((), False), (("--quantize-head",), True)):
        assert cli("table", tmp_path / "s.npz", "--method", "mse", "-o", tmp_path / "t", *flags).code == 0
        assert ("y" in calib.Table.read(tmp_path / "t")) == has_head
        assert cli("lint", tmp_path / "t", "--model", path).code == int(has_head)


def test_class_numbers_joined_to_scores_are_a_head(tmp_path):
    text = """rtdetr (float[1,20,8] x) => (float[1,20,6] y) {
        raw_boxes = MatMul (x, w0)  boxes = Sigmoid (raw_boxes)
        raw_scores = MatMul (x, w1)  scores = Sigmoid (raw_scores)
        best, label = TopK (scores, one)  number = Cast <to = 1> (label)
        y = Concat <axis = 2> (boxes, best, number)
    }"""
    path = save_model(tmp_path / "m.onnx", text, w0=weights(8, 4), w1=weights(8, 80), one=[1])
    assert set(head_of(load_model(path).ir.graph)) == {"boxes", "scores", "best", "y"}
    assert "y" not in calib.collect(path, gaussian(4, 20, 8)).table("minmax")
