import io
import sys
import zipfile

import numpy as np
import pytest

from calib import BatchStream, CalibError, CalibWarning, limits
from calib.data import netpbm


def pgm(value):
    return b"P5 2 2 255 " + bytes([value] * 4)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(7):
        (tmp_path / f"images/img {number}.pgm").write_bytes(pgm(number))
    return tmp_path / "images"


def raw(data, *arguments, **options):
    return BatchStream(data, *arguments, preprocess="raw", **options)


def values(stream):
    return [batch.reshape(len(batch), -1)[:, 0].tolist() for batch in stream]


def test_the_last_short_batch_counts_and_a_stream_can_be_read_again(folder):
    stream = raw(folder, 3)
    assert values(stream) == values(stream) == [[0, 1, 2], [3, 4, 5], [6]]


def test_the_classic_verbs(folder):
    stream = raw(folder, 2, max_batches=2, labels=range(10, 17))
    assert stream.dims == (2, 1, 2, 2)
    assert stream.next()
    assert (stream.labels, stream.batches_read) == ([10, 11], 1)
    stream.skip(1)
    assert stream.next()
    assert stream.batch[:, 0, 0, 0].tolist() == [4, 5]
    assert not stream.next()
    stream.reset(3)
    assert stream.next()
    assert (stream.labels, stream.batches_read, stream.max_batches) == ([16], 1, 2)


def test_skipping_decodes_nothing(folder, monkeypatch):
    decode, names = netpbm.decode, []
    monkeypatch.setattr(netpbm, "decode", lambda *arguments: names.append(arguments[2]) or decode(*arguments))
    stream = raw(folder, 2)
    stream.skip(3)
    assert values(stream) == [[6]]
    assert names == [str(folder / "img 6.pgm")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"samples": 3}, [1, 3, 5]),
        ({"samples": 99}, [0, 1, 2, 3, 4, 5, 6]),
        ({"first_batch": 1, "max_batches": 2}, [2, 3, 4, 5]),
        ({"shard": (1, 3)}, [1, 4]),
        ({"shard": (1, 2), "first_batch": 1, "max_batches": 2}, [3, 5]),
    ],
)
def test_choosing_samples(folder, options, expected):
    stream = raw(folder, 2, **options)
    assert np.concatenate(values(stream)).tolist() == expected
    assert stream.data.count == len(expected)


def test_folders_are_sorted_may_nest_and_may_hold_other_files(folder):
    (folder / "a").mkdir()
    (folder / "a/z.PGM").write_bytes(pgm(9) + pgm(8))
    (folder / "a/loop").symlink_to(folder)
    for other in ("notes.txt", "._img 0.pgm", "labels.npy"):
        (folder / other).write_text("not a picture")
    assert values(raw(folder, 99)) == [[9, 8, 0, 1, 2, 3, 4, 5, 6]]
    assert values(raw([f"{folder}/img [56].pgm", folder / "img 1.pgm"], 99)) == [[5, 6, 1]]


@pytest.mark.parametrize(
    "saved",
    [
        b"img 2 7\nimg 5.pgm 8\n",
        b"\xef\xbb\xbfimg 2\t7\r\n\r\n  img 5.pgm   8  ",
        "img 2 7\r\nimg 5 8\r\n".encode("utf-16"),
        b'# picked\nfile,label\n"img 2.pgm",7\n.\\img 5.pgm;8.0\n,\n',
    ],
)
def test_a_list_reads_however_it_was_saved(folder, saved):
    path = folder.parent / "list.txt"
    path.write_bytes(saved)
    stream = raw(path, 9, datadir=folder)
    assert (values(stream), stream.labels) == ([[2, 5]], [7, 8])


def test_a_lists_own_folder_comes_first(folder):
    (folder.parent / "img 2.pgm").write_bytes(pgm(99))
    (folder.parent / "list.txt").write_text("img 2\nimg 3\n")
    stream = raw(folder.parent / "list.txt", 9, datadir=[folder])
    assert (values(stream), stream.labels) == ([[99, 3]], [None, None])


def test_labels_by_name(folder):
    path = folder.parent / "labels.tsv"
    path.write_text("img 1\t5\nimages/img 0.pgm\tcat\n")
    stream = raw(folder, 2, labels=path)
    assert stream.next()
    assert stream.labels == ["cat", 5]
    with pytest.raises(CalibError, match=r"has no label for .*img 2"):
        stream.next()
    with pytest.raises(CalibError, match="has 2 labels for 7 samples"):
        raw(folder, labels=[1, 2])


def test_bad_files_are_refused_when_listed_or_else_skipped(folder):
    (folder / "empty.jpg").touch()
    (folder / "cut.pgm").write_bytes(pgm(8) + pgm(9)[:-1])
    (folder / "text.png").write_text("hello")
    for name, message in [
        ("absent", "line 2: there is no file 'absent'"),
        ("empty", "is empty"),
        ("cut", "is cut off"),
    ]:
        (folder / "list.txt").write_text(f"img 1\n{name}\n")
        with pytest.raises(CalibError, match=message):
            raw(folder / "list.txt")
    stream = raw(folder, 99, skip_bad=True)
    with pytest.warns(CalibWarning, match=r"text\.png"):
        assert values(stream) == [[8, 0, 1, 2, 3, 4, 5, 6]]
    assert len(stream.skipped) == 3


def test_standard_input_is_read_once(monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(pgm(1) + pgm(2) + pgm(3))))
    )
    stream = raw("-", 2)
    assert values(stream) == [[1, 2], [3]]
    with pytest.raises(CalibError, match="only once"):
        values(stream)


def test_an_image_that_is_cut_off_in_a_pipe_is_listed_as_skipped(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(pgm(1) + pgm(2)[:-1]))))
    stream = raw("-", 2, skip_bad=True)
    assert values(stream) == [[1]]
    (cause,) = stream.skipped
    assert cause.startswith("standard input is cut off")


def test_the_skipped_list_can_be_emptied_between_batches(tmp_path):
    for name, content in zip("abcd", (b"", pgm(1), pgm(2)[:-1], pgm(3)), strict=True):
        (tmp_path / f"{name}.pgm").write_bytes(content)
    stream = raw(tmp_path, 1, skip_bad=True)
    assert stream.next()
    stream.skipped = []
    assert stream.next()
    assert not any("a.pgm" in cause for cause in stream.skipped)
    stream.skipped.clear()
    assert not stream.next()
    assert stream.skipped == []


def test_images_without_preprocessing_are_refused_with_the_presets(folder):
    with pytest.raises(CalibError, match=r"ssd.*imagenet.*yolo.*unit.*raw"):
        BatchStream(folder, skip_bad=True).next()


@pytest.mark.parametrize(
    "save",
    [
        lambda file, x: np.save(file, x),
        lambda file, x: np.save(file, np.asfortranarray(x)),
        lambda file, x: np.save(file, x.astype(">f8")),
        lambda file, x: np.savez(file, x),
        lambda file, x: np.savez_compressed(file, x=x, labels=np.arange(5)),
    ],
)
def test_array_files(tmp_path, save):
    array = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
    with (tmp_path / "x.npz").open("wb") as file:
        save(file, array)
    np.testing.assert_array_equal(np.concatenate(list(BatchStream(tmp_path, 2))), array)


def test_several_inputs_come_as_a_dict(tmp_path):
    np.savez(tmp_path / "x.npz", ids=np.arange(6).reshape(3, 2), mask=np.ones((3, 2)), labels=[7, 8, 9])
    stream = BatchStream(tmp_path / "x.npz", 2)
    assert stream.next()
    assert (list(stream.batch), stream.batch["ids"].tolist(), stream.labels) == (
        ["ids", "mask"],
        [[0, 1], [2, 3]],
        [7, 8],
    )


def test_unsafe_or_uneven_array_files_are_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "pickle.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "uneven.npz", a=np.ones(2), b=np.ones(3))
    np.save(tmp_path / "cut.npy", np.ones(100))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-1])
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**21))
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2**20)
    expected = {
        "pickle.npy": "pickled",
        "uneven.npz": "'b' has 3",
        "cut.npy": "cut off",
        "bomb.npz": "above the limit",
    }
    for name, message in expected.items():
        with pytest.raises(CalibError, match=f"{name}.*{message}"):
            BatchStream(tmp_path / name).next()


@pytest.mark.parametrize("line", ["img 2 (1).pgm", "img 2 copy.pgm", "img 2 copy"])
def test_a_missing_name_is_not_taken_for_a_shorter_one_with_a_label(folder, line):
    (folder / "list.txt").write_text(line)
    with pytest.raises(CalibError, match="no file"):
        raw(folder / "list.txt")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("img 0.pgm,tabby cat\nimg 1.pgm 1E+00\n", ["tabby cat", 1]),
        ("label\ntiger shark\nfile\n", ["tiger shark", "file"]),
    ],
)
def test_labels_may_hold_spaces(folder, text, expected):
    (folder / "labels.txt").write_text(text)
    stream = raw(iter(sorted(folder.glob("img [01].pgm"))), 2, labels=folder / "labels.txt")
    assert stream.next()
    assert stream.labels == expected
