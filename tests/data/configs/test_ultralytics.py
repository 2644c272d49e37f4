import numpy as np
import onnx
import pytest
from PIL import Image

import calib
from calib import BatchStream, CalibError
from calib.data.configs.ultralytics import Stated
from calib.graph.load import load_model
from tests.support import gaussian, save_model

# As Ultralytics 8.4 writes it.
METADATA = {
    "description": "Ultralytics YOLO11n model trained on rtdetr/coco.yaml",
    "task": "detect",
    "head": "Detect",
    "imgsz": "[16, 16]",
    "names": "{0: 'cat', 1: \"dog's toy\"}",
    "args": "{'batch': 1, 'nms': None, 'dynamic': True}",
    "end2end": "False",
}
OLDER = {key: METADATA[key] for key in ("description", "task", "imgsz", "names")}
DYNAMIC = "batch, 3, height, width"


@pytest.fixture
def photos(tmp_path):
    """Twice as wide as high, and white but for a black eighth at the left, which a centre crop removes."""
    pixels = np.full((32, 64, 3), 255, np.uint8)
    pixels[:, :8] = 0
    (tmp_path / "photos").mkdir()
    Image.fromarray(pixels).save(tmp_path / "photos/0.png")
    return tmp_path / "photos"


@pytest.fixture
def export(tmp_path):
    def save(metadata=METADATA, shape=DYNAMIC):
        text = f"g (float[{shape}] images) => (float[b, 6, h, w] output0) {{ output0 = Conv(images, w) }}"
        model = onnx.load(save_model(tmp_path / "yolo.onnx", text, w=gaussian(6, 3, 1, 1)))
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / "yolo.onnx")
        return tmp_path / "yolo.onnx"

    return save


def red_plane(model, photos, preprocess=None):
    (batch,) = BatchStream(photos, preprocess=preprocess).for_inputs(load_model(model).inputs)
    return np.rint(batch[0, 0] * 255)


def test_what_the_metadata_states():
    pose = METADATA | {"task": "pose", "imgsz": "[48, 64]", "kpt_shape": "[17, 3]", "args": "{'nms': True}"}
    names = {0: "cat", 1: "dog's toy"}
    assert Stated.read(pose) == Stated("pose", names, (48, 64), nms=True, kpt_shape=(17, 3))
    assert Stated.read(METADATA | {"end2end": "True"}).end2end
    assert Stated.read(OLDER | {"names": "{0: 'ca"}) == Stated("detect", {}, (16, 16))
    assert Stated.read({"stride": "32", "names": METADATA["names"]}) is None


@pytest.mark.parametrize("shape", [DYNAMIC, "1, 3, 16, 16"])
@pytest.mark.parametrize(
    ("metadata", "top", "left"),
    [
        *((METADATA | {"task": task}, 114, 0) for task in ("detect", "segment", "pose", "obb")),
        (OLDER, 114, 0),
        (METADATA | {"head": "RTDETRDecoder"}, 255, 0),
        (OLDER | {"description": "Ultralytics rt-detr-l model trained on coco.yaml"}, 255, 0),
        (METADATA | {"task": "classify"}, 255, 255),
    ],
)
def test_each_task_is_fed_as_its_predictor_feeds_it(export, photos, shape, metadata, top, left):
    plane = red_plane(export(metadata, shape), photos)
    assert (plane.shape, plane[0, 8], plane[8, 0]) == ((16, 16), top, left)


def test_the_users_choices_come_first_and_the_metadata_fills_in_the_rest(export, photos):
    stretched, larger = (red_plane(export(), photos, given) for given in ("unit", {"size": 32}))
    assert (stretched.shape, stretched[0, 8]) == ((16, 16), 255)
    assert (larger.shape, larger[0, 8]) == ((32, 32), 114)


@pytest.mark.parametrize("metadata", [{}, METADATA | {"task": "a later task"}])
def test_preprocessing_that_nothing_states_is_not_guessed(export, photos, metadata):
    with pytest.raises(CalibError, match="need preprocessing"):
        calib.collect(export(metadata), BatchStream(photos, preprocess={"size": 16}, skip_bad=True))


def test_python_and_the_command_line_need_no_options(cli, export, photos, tmp_path):
    recorded = calib.collect(export(), photos).provenance.preprocessing
    assert "letterbox, size (16, 16)" in recorded
    run = ("run", export(), photos, "--method", "minmax", "-o", tmp_path / "t.cache", "--threads", 1)
    assert cli(*run).code == cli(*run, "--size", 32).code == 0


@pytest.mark.parametrize("preset", ["yolo", "imagenet"])
def test_a_resize_with_no_size_to_aim_at_is_refused(cli, export, photos, tmp_path, preset):
    outcome = cli("run", export({}), photos, "--preset", preset, "-o", tmp_path / "t.cache")
    assert (outcome.code, "--size" in outcome.err) == (2, True)
