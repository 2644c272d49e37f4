import pytest

from calib import BatchStream, CalibError
from calib.data.yolo_dataset import YoloDataset

SPLITS = "train: images/train\nval: images/val\n"


@pytest.fixture
def root(tmp_path):
    for split, levels in (("train", (1, 2, 3)), ("val", (8, 9))):
        (folder := tmp_path / "pets/images" / split).mkdir(parents=True)
        for level in levels:
            (folder / f"{level}.x.pgm").write_bytes(b"P5 1 1 255 " + bytes([level]))
    (tmp_path / "pets/train.txt").write_text("".join(f"./images/train/{n}.x.pgm\n" for n in (1, 2, 3)))
    return tmp_path / "pets"


def opened(path, text, **options):
    path.write_text(text)
    return BatchStream(path, preprocess="raw", **options)


def levels(stream):
    return [batch.item() for batch in stream]


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("data.yaml", SPLITS),
        ("data.yaml", "path: .\ntrain: train.txt\nvalidation: [images/val]\ntest:\n"),
        ("data.yml", "train: ../images/train\nval: ../images/val\n"),
        ("data.yaml", "path: C:\\Users\\me\\animals\ntrain: images\\train\nval: images\\val\n"),
        ("../data.yaml", "path: pets\n" + SPLITS),
        ("../data.yaml", "path: ../datasets/pets\ndownload: raise SystemExit\n" + SPLITS),
    ],
)
def test_train_calibrates_and_val_judges(root, place, text):
    stream = opened(root / place, text)
    assert (levels(stream), levels(BatchStream.over(stream.data.validation()))) == ([1, 2, 3], [8, 9])
    first = next(stream.data.validation().samples())
    assert stream.data.yolo.label_file(first.name) == root / "labels/val/8.x.txt"


@pytest.mark.parametrize("names", ["[cat, no, 007]", "\n  0: cat\n  1: no\n  2: '007'"])
def test_class_names_stay_text(root, names):
    assert opened(root / "data.yaml", f"{SPLITS}names: {names}").data.yolo.names == {
        0: "cat",
        1: "no",
        2: "007",
    }


def test_only_the_split_in_use_must_be_there(root):
    stream = opened(root / "data.yaml", "train: elsewhere\nval: images/val")
    assert levels(BatchStream.over(stream.data.validation())) == [8, 9]
    with pytest.raises(CalibError, match=r"images of 'train' are not at .*elsewhere.*datadir"):
        levels(stream)


def test_a_bad_image_of_a_split_is_listed_as_skipped(root):
    (root / "images/train/empty.jpg").touch()
    stream = opened(root / "data.yaml", SPLITS, skip_bad=True)
    assert levels(stream) == [1, 2, 3]
    (cause,) = stream.skipped
    assert "empty.jpg is empty" in cause


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("property:\n  offsets: 1", "not an Ultralytics dataset file.*preprocess"),
        ("train: [", "is not YAML"),
        ("train: images/train", "'val' names no images"),
        (SPLITS + "names: {a: b}", "'names' is neither"),
    ],
)
def test_other_files_are_refused(root, text, message):
    with pytest.raises(CalibError, match=message):
        opened(root / "data.yaml", text).data.validation()


def test_the_labels_of_a_linked_split_are_found_beside_its_target(tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / "store" / kind / "val").mkdir(parents=True)
    (label := tmp_path / "store/labels/val/a.txt").touch()
    (tmp_path / "val").symlink_to("store/images/val")
    assert YoloDataset.label_file(tmp_path / "val/a.jpg").samefile(label)
