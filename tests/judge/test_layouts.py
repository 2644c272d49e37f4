"""One scene, written the way each family of detectors writes it, must read back the same."""

import numpy as np
import onnx
import pytest
from scipy.special import logit

import calib
from calib.data.batching import Batch
from calib.data.sample import Sample
from calib.graph.load import load_model
from calib.judge.detection.boxes import suppress
from calib.judge.panel import Panel
from calib.judge.rules import Rules

SIZE = (192, 320)
CORNERS = np.float32([[16, 24, 80, 120], [150, 40, 300, 170], [90, 130, 120, 150]])
SCORES = np.float32([0.9, 0.7, 0.4])
RANDOM = np.random.default_rng(0)


def centres(corners):
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def fractions(boxes):
    return boxes / np.float32(SIZE[::-1] * 2)


def cells(strides=(8, 16, 32)):
    return np.float32([(x, y, s) for s in strides for y in range(SIZE[0] // s) for x in range(SIZE[1] // s)])


def labels(classes):
    return np.array([classes - 1, 0, classes // 2])


class Scene:
    """Three objects, each at the anchor nearest to it, among anchors that see only background."""

    def __init__(self, classes, strides=(8, 16, 32), repeats=1, queries=None):
        self.cells = np.tile(cells(strides), (repeats, 1))
        if queries:
            self.cells = self.cells[RANDOM.permutation(len(self.cells))[:queries]]
        middles, count = (self.cells[:, :2] + 0.5) * self.cells[:, 2:], len(self.cells)
        reach = RANDOM.uniform(0.2, 2, (count, 2)) * self.cells[:, 2:]
        self.corners = np.hstack([middles - reach, middles + reach])
        self.rows = [np.abs(middles - centre[:2]).sum(1).argmin() for centre in centres(CORNERS)]
        self.corners[self.rows] = CORNERS
        self.centres = centres(self.corners)
        self.scores = RANDOM.uniform(1e-6, 1e-4, (count, classes))
        self.scores[self.rows, labels(classes)] = SCORES

    def with_objectness(self):
        given_an_object = RANDOM.uniform(0.02, 0.3, self.scores.shape)
        given_an_object[self.rows] = np.eye(self.scores.shape[1])[labels(self.scores.shape[1])]
        return np.hstack([self.scores.max(1, keepdims=True), given_an_object])

    def offsets(self):
        strides = self.cells[:, 2:]
        return np.hstack(
            [self.centres[:, :2] / strides - self.cells[:, :2], np.log(self.centres[:, 2:] / strides)]
        )

    def background(self):
        return 1 - self.scores.sum(1, keepdims=True)

    def noise(self, columns, scale=1):
        return RANDOM.normal(0, scale, (len(self.cells), columns))


def joined(*columns):
    return np.hstack(columns)[None]


def flipped(*columns):
    return np.hstack(columns).T[None]


def padded(*columns, fill=0):
    rows = np.column_stack(columns)
    return np.vstack([rows, np.full((97, rows.shape[1]), fill)])[None]


def layouts(classes):
    """The name that calib gives each layout, and its outputs."""
    free, p6, p2 = Scene(classes), Scene(classes, (8, 16, 32, 64)), Scene(classes, (4, 8, 16, 32))
    v5, v5p6 = Scene(classes, repeats=3), Scene(classes, (8, 16, 32, 64), repeats=3)
    few, label, three = Scene(classes, queries=100), labels(classes), np.int32([[3]])
    protos = RANDOM.normal(size=(1, 32, 48, 80))
    chances = np.hstack([few.scores, few.background()])
    return {
        "v5": ("YOLOv5", [joined(v5.centres, v5.with_objectness())]),
        "v5 P6": ("YOLOv5", [joined(v5p6.centres, v5p6.with_objectness())]),
        "v5 transposed": ("YOLOv5", [flipped(v5.centres, v5.with_objectness())]),
        "v5 in fractions": ("YOLOv5", [joined(fractions(v5.centres), v5.with_objectness())]),
        "v5 segmentation": ("YOLOv5", [joined(v5.centres, v5.with_objectness(), v5.noise(32)), protos]),
        "v6": ("YOLOv5", [joined(free.centres, np.ones((len(free.cells), 1)), free.scores)]),
        "v8": ("YOLOv8", [flipped(free.centres, free.scores)]),
        "v8 P2": ("YOLOv8", [flipped(p2.centres, p2.scores)]),
        "v8 transposed": ("YOLOv8", [joined(free.centres, free.scores)]),
        "v8 in fractions": ("YOLOv8", [flipped(fractions(free.centres), free.scores)]),
        "v8 with corners": ("YOLOv8", [flipped(free.corners, free.scores)]),
        "v8 segmentation": ("YOLOv8", [protos, flipped(free.centres, free.scores, free.noise(32))]),
        "v8 pose": ("YOLOv8", [flipped(free.centres, free.scores, 100 + free.noise(51, 30))]),
        "YOLOX": ("YOLOX", [joined(free.offsets(), free.with_objectness())]),
        "YOLOX P6": ("YOLOX", [joined(p6.offsets(), p6.with_objectness())]),
        "YOLOX transposed": ("YOLOX", [flipped(free.offsets(), free.with_objectness())]),
        "YOLOX decoded": ("YOLOv5", [joined(free.centres, free.with_objectness())]),
        "RT-DETR": ("RT-DETR", [joined(fractions(few.centres), few.scores)]),
        "RT-DETR's rows": (
            "end-to-end",
            [joined(fractions(few.centres), few.scores.max(1)[:, None], few.scores.argmax(1)[:, None])],
        ),
        "v10": ("end-to-end", [padded(CORNERS, SCORES, label)]),
        "v10 unpadded": ("end-to-end", [np.column_stack([CORNERS, SCORES, label])]),
        "v10 segmentation": (
            "end-to-end",
            [padded(CORNERS, SCORES, label, RANDOM.normal(size=(3, 32))), protos],
        ),
        "v7 end to end": ("end-to-end", [np.column_stack([np.zeros(3), CORNERS, label, SCORES])]),
        "class first": ("end-to-end", [np.column_stack([label, SCORES, CORNERS])]),
        "NMS_TRT": (
            "end-to-end",
            [padded(np.zeros(3), label, SCORES, fractions(CORNERS), fill=-1)[None], three],
        ),
        "argmax": (
            "end-to-end",
            [joined(free.corners, free.scores.max(1)[:, None], free.scores.argmax(1)[:, None])],
        ),
        "MMDeploy": ("end-to-end", [padded(CORNERS, SCORES), padded(label)[..., 0].astype(int)]),
        "torchvision": ("end-to-end", [CORNERS, label, SCORES]),
        "EfficientNMS": (
            "EfficientNMS",
            [
                three,
                padded(CORNERS, fill=9),
                padded(SCORES, fill=0.8)[..., 0],
                padded(label)[..., 0].astype("i"),
            ],
        ),
        "classes before scores": (
            "EfficientNMS",
            [padded(fractions(CORNERS)), padded(label)[..., 0], padded(SCORES)[..., 0], np.float32([3])],
        ),
        "SSD": ("SSD", [joined(v5.background(), v5.scores), joined(fractions(v5.corners))]),
        "SSD logits": ("SSD", [joined(v5.corners), np.log(joined(v5.background(), v5.scores)) + 3]),
        "YOLO-NAS": ("SSD", [joined(free.corners), joined(free.scores)]),
        "PP-YOLOE": ("SSD", [joined(free.corners), flipped(free.scores)]),
        "DETR": (
            "DETR",
            [joined(np.log(chances) + 5), joined(fractions(few.centres)), joined(few.noise(256))],
        ),
        "Deformable DETR": ("DETR", [joined(fractions(few.centres)), joined(logit(few.scores))]),
    }


def named(arrays):
    return {f"o{n}": each.astype("f") if each.dtype.kind == "f" else each for n, each in enumerate(arrays)}


def settle(outputs, **choices):
    """The first judge of a model that gave these outputs."""
    nodes = " ".join(f"{name} = Identity (x)" for name in outputs)
    text = f'<ir_version: 8, opset_import: ["": 17]> m (float[1,3,192,320] x) => ({", ".join(outputs)}) {{ {nodes} }}'
    batch = Batch((Sample("a", dict),), {"x": np.zeros((1, 3, *SIZE), "f")}, 1, (None,))
    return Panel.seat(load_model(onnx.parser.parse_model(text)), Rules(**choices), [(batch, outputs)]).judges[
        0
    ]


def check_finds_the_scene(layout, outputs, classes):
    found = suppress(layout.read(outputs, SIZE, 0.25), 0.5, 100)
    np.testing.assert_allclose(found.corners, CORNERS, atol=1e-2)
    np.testing.assert_allclose(found.scores, SCORES, atol=1e-4)
    assert found.classes.tolist() == labels(classes).tolist()


LAYOUTS = {classes: layouts(classes) for classes in (1, 2, 3, 4, 80)}


@pytest.mark.parametrize("classes", LAYOUTS)
@pytest.mark.parametrize("family", LAYOUTS[1])
def test_auto_reads_the_scene_from_every_layout(family, classes):
    name, arrays = LAYOUTS[classes][family]
    rules = settle(named(arrays))
    assert (rules.task, rules.layout.name) == ("detect", name)
    check_finds_the_scene(rules.layout, named(arrays), classes)


def test_only_a_row_for_every_anchor_gives_anchors():
    for family, rows in {"v5": 3780, "YOLOX": 1260, "SSD": 3780, "v10": None, "DETR": None}.items():
        outputs = named(LAYOUTS[3][family][1])
        anchors = settle(outputs).layout.anchors(outputs, SIZE)
        assert (anchors and [each.shape for each in anchors]) == (rows and [(rows, 4), (rows, 3)])


def test_two_classes_that_a_v8_head_confuses_are_not_an_objectness():
    scene = Scene(2)
    scene.scores[scene.rows] = 0.6
    assert settle(named([flipped(scene.centres, scene.scores)])).layout.name == "YOLOv8"


def test_ssd_is_taken_at_its_word_about_the_background():
    scene = Scene(3)
    outputs = named([joined(0 * scene.background(), scene.scores), joined(scene.corners)])
    check_finds_the_scene(settle(outputs, task="ssd").layout, outputs, 3)


@pytest.mark.parametrize(
    "arrays",
    [
        [RANDOM.dirichlet(np.ones(37), (1, 80))],
        [RANDOM.dirichlet(np.ones(6), (1, 80))],
        [RANDOM.uniform(0, 0.1, (1, 200, 20))],
        [RANDOM.normal(size=(1, 50, 9))],
        [RANDOM.random((1, 1, *SIZE))],
        [RANDOM.random((1, *SIZE))],
        [RANDOM.normal(size=(1, 900, 4)), RANDOM.dirichlet(np.ones(3), (1, 900))],
        [np.zeros((0, 16))],
        [RANDOM.uniform(0.2, 0.8, (1, 68, 6))],
        [RANDOM.uniform(0, 0.2, (1, 1, 96, 160)) + 0.1],
        [each for n in (960, 240, 60) for each in (RANDOM.uniform(0, 4, (n, 4)), RANDOM.random((n, 1)) ** 9)],
    ],
    ids=[
        *("text", "few letters", "sounds", "tags", "matte", "depth", "undecoded SSD", "nothing"),
        *("landmarks", "small matte", "a head for each stride"),
    ],
)
def test_other_models_are_not_taken_for_detectors(arrays):
    assert settle(named(arrays)).kind != "detections"


@pytest.mark.parametrize(
    ("task", "family"), [("yolo", "SSD"), ("yolo", "DETR"), ("ssd", "v8"), ("ssd", "YOLOX")]
)
def test_a_layout_that_does_not_fit_the_task_is_an_error(task, family):
    with pytest.raises(calib.CalibError, match=rf"The task {task} needs .* gives 'o0' \[1, .*decode"):
        settle(named(LAYOUTS[80][family][1]), task=task)


def test_decode_gives_anchors_or_detections_and_cannot_harm_the_outputs():
    scene = Scene(3)
    outputs = named([fractions(scene.corners), scene.scores])

    def in_place(outputs, size):
        outputs["o0"] *= size[::-1] * 2
        return outputs["o0"], outputs["o1"]

    for decode in (in_place, lambda *_: (CORNERS[::-1].tolist(), SCORES[::-1], labels(3)[::-1])):
        layout = settle(outputs, decode=decode).layout
        check_finds_the_scene(layout, outputs, 3)
        assert layout.needs_nms == (decode is in_place)
    assert not len(settle(outputs, decode=lambda *_: ([], [], [])).layout.read(outputs, SIZE, 0.25))


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (lambda outputs, size: outputs["absent"], "failed: KeyError"),
        (lambda outputs: 0, "failed: TypeError"),
        (lambda *_: None, "failed: TypeError"),
        (lambda *_: (CORNERS, SCORES), r"returned \[3, 4\], \[3\]\."),
    ],
)
def test_a_decode_function_that_fails_is_told_its_contract(decode, message):
    with pytest.raises(calib.CalibError, match=rf"{message}.*decode\(outputs, \(height, width\)\)"):
        settle(named([CORNERS]), decode=decode)
