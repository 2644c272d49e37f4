import numpy as np
import pytest
from PIL import Image

import calib
from calib.data.resize import Geometry
from calib.judge.detection.boxes import Boxes
from calib.judge.detection.labels import read_labels
from tests.graphs import joined_detector
from tests.support import gaussian, save_model


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox", "letterbox-corner", "fit"])
def test_labels_land_where_preprocessing_puts_the_object(tmp_path, resize):
    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[30:72, 80:130] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    recipe = calib.Preprocess(resize=resize, size=(64, 96), crop_fraction=0.875 if resize == "crop" else 1)
    (batch,) = calib.BatchStream(tmp_path / "a.png", preprocess=recipe)
    rows, columns = np.nonzero(batch[0, 0] > 0.5)
    geometry = Geometry.of((120, 200), (64, 96), resize, recipe.crop_fraction)
    box = Boxes(np.array([[0.4, 0.25, 0.65, 0.6]]), np.zeros(1), np.ones(1)).moved(
        np.flip(geometry.scaled), np.flip(geometry.offset)
    )
    assert box.corners[0] == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.2
    )


@pytest.mark.parametrize("unit", [1, 32], ids=["pixels", "fractions"])
def test_map_from_files_through_a_letterbox(tmp_path, unit):
    """The model always sees one object, and scores it by the image's brightness."""
    text = """m (float[1,3,32,32] x) => (float[1,5,8] y) {
        mean = GlobalAveragePool (x)  score = Conv (mean, w)  row = Reshape (score, shape)
        y = Concat <axis = 1> (boxes, row) }"""
    w = np.zeros((8, 3, 1, 1), np.float32)
    w[0, 0] = 1
    boxes = np.tile(np.float32([[8], [16], [16], [8]]) / unit, (1, 1, 8))
    path = save_model(tmp_path / "m.onnx", text, w=w, shape=[1, 1, 8], boxes=boxes)
    for folder in ("images/val", "labels/val"):
        (tmp_path / folder).mkdir(parents=True)
    for name, shade in (("bright", 250), ("empty", 150), ("dim", 100)):
        Image.new("RGB", (64, 32), (shade,) * 3).save(tmp_path / f"images/val/{name}.png")
    stream = calib.BatchStream(tmp_path / "images", preprocess="yolo")
    arguments = {"labels": tmp_path / "labels", "task": "yolo"}
    with pytest.raises(calib.CalibError, match="labels for 0 of 3 images"):
        calib.evaluate(path, calib.Table({"mean": 0.01}), stream, max_drop=0.01, **arguments)
    for name in ("bright", "dim"):
        (tmp_path / f"labels/val/{name}.txt").write_text("0 0.25 0.5 0.5 0.5\n")
    fine, blind = calib.evaluate(
        path, [calib.Table({"mean": scale}) for scale in (0.01, 9)], stream, **arguments
    ).to_dict()["results"]
    # Right, wrong, right: precision is 1 up to half the recall, and 2/3 beyond.
    assert fine["map_fp32"] == fine["map_int8"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert (fine["detections_fp32"], fine["agreement"]) == (3, 1)
    assert (blind["agreement"], blind["map_int8"], blind["drop"]) == (0, 0, fine["map_fp32"])


@pytest.mark.parametrize(
    "content",
    [
        "1 0.5 0.5 0.5 1\r\n\r\n".encode("utf-16"),
        b"\xef\xbb\xbf1.0\t0,5\t0,5\t0,5\t1",
        b"1 .25 0 .75 0 .5 1\n",
        b"1 .5 .5 .5 1 .4 .4 2 0 0 0\n",
    ],
)
def test_labels_as_people_save_them(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    boxes = read_labels(tmp_path / "a.txt")
    assert (boxes.classes.tolist(), boxes.corners.tolist()) == ([1], [[0.25, 0, 0.75, 1]])


@pytest.mark.parametrize(
    "line", ["0 320 240 50 50", "cat .5 .5 .1 .1", "0 .5 .5 .1", "-1 .5 .5 .1 .1", "0 nan .5 .1 .1"]
)
def test_a_bad_label_is_named_by_its_line(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"0 .5 .5 .1 .1\n{line}\n")
    with pytest.raises(calib.CalibError, match=r"a\.txt, line 2 is not a YOLO label"):
        read_labels(tmp_path / "a.txt")


def test_tune_does_not_call_agreement_a_drop_against_a_classifiers_labels(tmp_path):
    path, x = joined_detector(tmp_path / "m.onnx"), gaussian(100, 3, 8, 8)
    with pytest.raises(calib.CalibError, match="cannot be measured with these labels"):
        calib.tune(path, x, labels=[0] * 100, max_drop=0.5)


def test_a_joined_head_loses_its_scores_as_a_cache_but_not_after_export_or_tune(tmp_path):
    path, x = joined_detector(tmp_path / "m.onnx"), gaussian(100, 3, 8, 8)
    table = calib.collect(path, x).table("minmax", quantize_head=True)
    with pytest.warns(calib.CalibWarning, match="'joined' concatenates .* round to zero"):
        full = calib.evaluate(path, table, x, task="yolo").to_dict()
    assert full["detections_fp32"] > 100
    assert full["agreement"] == full["detections_int8"] == 0
    tuned = calib.tune(path, x, task="yolo")
    assert not {"scores", "boxes", "joined", "y"} & tuned.table.keys()
    assert not tuned.model.float_layers
    frame = calib.evaluate(
        path, [calib.export(path, table), tuned.model, tuned.table], x, task="yolo"
    ).to_frame()
    assert (frame.agreement > 0.9).all()
