import json

import pytest

import calib
from tests.judge import coco
from tests.judge.painted import BLIND, FINE, detector, paint


def labels_of(objects, ids, categories=None, folder=""):
    annotations = [
        each
        for n, (_, label, corners) in enumerate(objects)
        for each in coco.entries(n, corners, [ids[label]])
    ]
    return coco.document({folder + name: (128, 128) for name, *_ in objects}, annotations, categories or ids)


def evaluate(tmp_path, labels, preprocess="unit", table=FINE, **gates):
    stream = calib.BatchStream(tmp_path / "images", preprocess=preprocess)
    return calib.evaluate(detector(tmp_path / "m.onnx"), table, stream, labels=labels, **gates).to_dict()


@pytest.mark.parametrize(
    ("ids", "categories"),
    [
        ([1, 5, 90], None),
        ([0, 1, 2], None),
        ([1, 2, 3], [0, 1, 2, 3]),
        ([1, 2, 3], [3, 1, 2]),
        ([7, 3, 5], None),
    ],
    ids=["gaps", "from 0", "a placeholder first", "unsorted", "in file order"],
)
def test_coco_categories_meet_the_models_classes(tmp_path, ids, categories):
    (tmp_path / "a.json").write_text(json.dumps(labels_of(paint(tmp_path), ids, categories)))
    found = evaluate(tmp_path, tmp_path / "a.json")
    assert (found["task"], found["map_fp32"], found["drop"]) == ("detect", 1, 0)
    assert [(each["class"], each["name"], each["count"]) for each in found["per_class"]] == [
        (number, f"thing {each}", 4) for number, each in enumerate(ids)
    ]


def test_a_model_may_number_its_classes_by_id(tmp_path):
    objects = [each for each in paint(tmp_path) if each[1] == 2]
    for other in set(tmp_path.glob("images/*")) - {tmp_path / "images" / name for name, *_ in objects}:
        other.unlink()
    (tmp_path / "a.json").write_text(json.dumps(labels_of(objects, {2: 2}, [2])))
    assert evaluate(tmp_path, tmp_path / "a.json")["map_fp32"] == 1


@pytest.mark.parametrize(("encoding", "folder"), [("utf-8-sig", "images/"), ("utf-16", "D:\\old\\val2017\\")])
def test_coco_json_as_people_save_it(tmp_path, encoding, folder):
    labels = labels_of(paint(tmp_path), [1, 2, 3], folder=folder)
    for each in labels["annotations"]:
        del each["area"], each["iscrowd"]
    (tmp_path / "A.JSON").write_text(json.dumps(labels, indent=1), encoding, newline="\r\n")
    assert evaluate(tmp_path, tmp_path / "A.JSON")["map_fp32"] == 1


def test_sizes_are_those_of_the_image_and_not_of_the_input(tmp_path):
    """The squares have 32 pixels a side, which is where small and medium meet, and 16 in the input."""
    (tmp_path / "a.json").write_text(json.dumps(labels_of(paint(tmp_path), [1, 2, 3])))

    def halved(pixels):
        return pixels[::2, ::2].transpose(2, 0, 1) / 255

    for labels, preprocess in ((tmp_path / "labels", "unit"), (tmp_path / "a.json", halved)):
        assert evaluate(tmp_path, labels, preprocess, BLIND)["per_size"] == [
            {"size": size, "name": f"{size} objects", "count": 12, "fp32": 1, "int8": 0}
            for size in ("small", "medium")
        ]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda labels: labels.pop("images"), "the key 'images' is missing"),
        (lambda labels: labels["annotations"][0].pop("bbox"), "the key 'bbox' is missing"),
        (lambda labels: labels["annotations"][0].update(bbox=[1, 2]), "not a COCO annotation file"),
        (lambda labels: labels["annotations"][0].update(bbox=[float("nan"), 2, 3, 4]), r"the bbox \[nan, 2"),
        (lambda labels: labels["categories"].pop(), "the category 3 is not among"),
        (lambda labels: labels["images"][0].update(width=0), "has no size"),
        (lambda labels: labels["images"].clear(), "labels for 0 of 12 images"),
        (lambda labels: labels["annotations"].clear(), "nothing that is labelled"),
    ],
)
def test_a_bad_coco_file_is_named_with_its_cause(tmp_path, spoil, message):
    spoil(labels := labels_of(paint(tmp_path), [1, 2, 3]))
    (tmp_path / "a.json").write_text(json.dumps(labels))
    with pytest.raises(calib.CalibError, match=message) as error:
        evaluate(tmp_path, tmp_path / "a.json", max_drop=0.01)
    assert "a.json" in str(error.value)


def test_a_dataset_file_judges_on_val_with_its_labels_and_names(tmp_path):
    paint(tmp_path / "val", 6)
    paint(tmp_path / "bare", 4)
    for each in tmp_path.glob("bare/labels/*"):
        each.unlink()
    found = {}
    for split in ("val", "bare"):
        (tmp_path / "data.yaml").write_text(
            f"train: absent\nval: {split}/images\nnames: [red, green, blue]\n"
        )
        stream = calib.BatchStream(tmp_path / "data.yaml", preprocess="unit")
        found[split] = calib.evaluate(detector(tmp_path / "m.onnx"), BLIND, stream).to_dict()
        assert [each["name"] for each in found[split]["per_class"]] == ["red", "green", "blue"]
    assert (found["val"]["samples"], found["val"]["drop"], found["val"]["drop_interval"]) == (6, 1, (1, 1))
    assert (found["bare"]["map_agreement"], "drop" in found["bare"]) == (0, False)
