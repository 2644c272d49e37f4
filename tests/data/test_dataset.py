"""A dataset beneath its stream, and labels from a folder for each class."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from calib import BatchStream
from calib.graph.load import load_model
from tests.support import save_model


def test_a_dataset_stays_as_it_is_while_its_stream_moves():
    stream = BatchStream(np.zeros((8, 1)), 2)
    before = stream.data
    stream.reset(3)
    assert (before.count, stream.data.count, BatchStream.over(before).data.count) == (8, 2, 8)


@pytest.fixture
def labels_of(tmp_path):
    def by_folder(folders, classes, names=None, **options):
        for folder in folders:
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / "data" / folder / "0.pgm").write_bytes(b"P5 1 1 255 x")
        text = f"g (float[N,1,1,1] x) => (float[N,{classes}] y) {{ f = Flatten(x)  y = MatMul(f, w) }}"
        model = onnx.load(save_model(tmp_path / "m.onnx", text, w=np.ones((1, classes), np.float32)))
        if names:
            stated = {"task": "classify", "imgsz": "[1, 1]", "names": str(dict(enumerate(names)))}
            onnx.helper.set_model_props(model, stated)
        dataset = BatchStream(tmp_path / "data", preprocess="raw", **options).data.for_model(
            load_model(model)
        )
        found = {Path(sample.name).parent: sample.label for sample in dataset.samples()}
        return [found[tmp_path / "data" / folder] for folder in folders]

    return by_folder


@pytest.mark.parametrize(
    ("folders", "classes", "names", "expected"),
    [
        (["dog", "cat", "Owl"], 3, None, [2, 1, 0]),
        (["cat/a", "cat/b", "dog"], 2, None, [0, 0, 1]),
        (["train/dog", "val/cat", "val/dog"], 2, None, [1, 0, 1]),
        (["cat", "Barn Owl"], 3, ["dog", "cat", "barn_owl"], [1, 2]),
        (["n02", "n01"], 2, ["tench", "goldfish"], [1, 0]),
    ],
)
def test_a_folder_for_each_class_gives_the_labels(labels_of, folders, classes, names, expected):
    assert labels_of(folders, classes, names) == expected


@pytest.mark.parametrize(
    ("folders", "classes", "names"),
    [
        (["cat", "dog"], 1000, None),
        (["train", "val"], 2, None),
        (["", "cat", "dog"], 2, None),
        (["cat", "owl"], 2, ["dog", "cat"]),
        ([str(number) for number in range(11)], 11, None),
    ],
)
def test_folders_that_may_not_be_the_classes_give_none(labels_of, folders, classes, names):
    assert set(labels_of(folders, classes, names)) == {None}


def test_given_labels_come_before_the_folders(labels_of):
    assert labels_of(["cat", "dog"], 2, labels=[1, 0]) == [1, 0]
