"""Lists and label files as people save them, and files that are neither."""

from pathlib import Path

import pytest

from calib import BatchStream, CalibError, CalibWarning


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "m").mkdir()
    for level, name in enumerate(("cat", "dog")):
        (folder / f"{name}.pgm").write_bytes(b"P5 1 1 255 " + bytes([level]))
    return folder


def read(folder, text, as_list=True, **options):
    (path := folder / "l.csv").write_text(text)
    stream = BatchStream(
        path if as_list else folder, 9, preprocess="raw", labels=None if as_list else path, **options
    )
    assert [batch.ravel().tolist() for batch in stream] == [[0, 1]]
    return stream.labels


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        ",filename,label\n0,cat.pgm,3\n1,dog.pgm,4\n",
        ",Unnamed: 0,file,breed\n7,2,cat.pgm,3\n1,5,dog.pgm,4\n",
        ",0,1\n0,cat.pgm,3\n1,dog.pgm,4\n",
        "0,1\ncat.pgm,3\ndog.pgm,4\n",
        "#,file,label\n1,cat.pgm,3\n2,dog.pgm,4\n",
        "# file,label\ncat.pgm,3\ndog.pgm,4\n",
        "ImageId,ClassId\ncat,3\ndog,4\n",
        "Datei;Klasse\ncat.pgm;3,0\ndog.pgm;4,0\n",
        "fname,label\ncat.pgm,3\ndog.pgm,4\n",
        "file,index\ncat.pgm,3\ndog.pgm,4\n",
        "label,filename\n3,cat.pgm\n4,dog.pgm\n",
        "3,cat.pgm\n4,dog.pgm\n",
        "3 cat.pgm\n4 dog.pgm\n",
        "0\t3.000000\tcat.pgm\n1\t4.000000\tdog.pgm\n",
        "filename,label,split\ncat.pgm,3,val\ndog.pgm,4\n",
        "filename label split\ncat.pgm 3 val\ndog.pgm 4 val\n",
        "class_name,filename,class_id\ncat,cat.pgm,3\ndog,dog.pgm,4\n",
        'file,note,target\ncat.pgm,"one, two\nthree",3\ndog.pgm,,4\n',
        "file,label\ncat.pgm,3\nfile,label\ndog.pgm,4\n",
        "Name,My pets\nMade,2024\n\nfile,label\ncat.pgm,3\ndog.pgm,4\n",
        "My pets\ncat.pgm;3,0\ndog.pgm;4,0\n",
        "image,mask,label\ncat.pgm,dog.pgm,3\ndog.pgm,cat.pgm,4\n",
        "sep=;\nMy pets;;\n;;\nFile;Label;\ncat.pgm;3;\n;;\ndog.pgm;4;\n",
    ],
)
def test_any_columns_in_any_order(folder, text, as_list):
    assert read(folder, text, as_list) == [3, 4]


@pytest.mark.parametrize(
    "text", [",file\n0,cat.pgm\n1,dog.pgm\n", "fname\ncat.pgm\ndog.pgm\n", "0\ncat.pgm\ndog.pgm"]
)
def test_a_list_needs_no_labels(folder, text):
    assert read(folder, text) == [None, None]


@pytest.mark.parametrize("text", [",label\n0,3\n1,4\n", ",0\n0,3\n1,4\n", "Klasse\n3\n4\n", "y_true\n3\n4\n"])
def test_labels_need_no_names(folder, text):
    assert read(folder, text, as_list=False) == [3, 4]


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize(
    ("header", "column", "label_column"), [("a,Right Eye,w,h\n", "right_eye", "h"), ("", 2, 4)]
)
def test_the_user_names_the_columns(folder, as_list, header, column, label_column):
    text = f"{header}dog.pgm,cat.pgm,9,3\ncat.pgm,dog.pgm,9,4\n"
    assert read(folder, text, as_list, column=column, label_column=label_column) == [3, 4]
    with pytest.raises(CalibError, match=r"holds the file names.* with column"):
        read(folder, text, as_list)
    with pytest.raises(CalibError, match=r"holds the labels.* with label_column"):
        read(folder, text, as_list, column=column)
    with pytest.raises(CalibError, match="no single column 'z'"):
        read(folder, text, as_list, column=column, label_column="z")


@pytest.mark.parametrize(
    ("text", "as_list", "message"),
    [
        ("file,width,height\ncat.pgm,3,5\ndog.pgm,4,6\n", True, "columns are 'file', 'width', 'height'"),
        ("file,label,target\ncat.pgm,3,5\ndog.pgm,4,6\n", False, "columns are 'file', 'label', 'target'"),
        ("cat.pgm,3,cat\ndog.pgm,4,dog\n", False, "begin with 'cat.pgm', '3', 'cat'"),
        ("gone.pgm,2\ncat.pgm,3\ndog.pgm,4\n", True, "line 1: there is no file 'gone.pgm'"),
        ("gone,owl\ncat,cat\ndog,dog\n", True, "line 1: there is no file 'gone"),
        ("file,label\ncat.pgm,3\ndog.pgm,4\nTotal,7\n", True, "line 4: there is no file 'Total"),
        ("val/cat.pgm,3\nval/dog.pgm,4\n", False, "no label for .*cat.*such as 'val/cat.pgm'"),
        ("file,note,label\ncat.pgm,a,3\ndog.pgm,b,c,4\n", True, "line 3 has 4 cells"),
        ("cat.pgm\nother/dog.pgm\n", True, "line 2: there is no file 'other/dog.pgm'"),
        ("m/cat.pgm,3\ntrain/dog.pgm,4\n", False, r"no label for .*dog"),
        ("cat.pgm,3\na/dog.pgm,4\nb/dog.pgm,5\n", False, r"no label for .*dog"),
        ('file,label\n"cat.pgm",3\ndog.pgm,4\n"owl.pgm,5\n', True, "line 4 is not CSV"),
        (
            "It was a fine day, and warm.\nNothing at all happened then.\n",
            True,
            "holds sentences.*tokenizer",
        ),
    ],
)
def test_what_is_unclear_or_missing_is_not_guessed(folder, text, as_list, message):
    with pytest.raises(CalibError, match=message):
        read(folder, text, as_list)


def test_calibration_does_not_need_to_know_the_label_column(folder):
    (folder / "l.csv").write_text("file,width,height\ncat.pgm,3,5\ndog.pgm,4,6\n")
    stream = BatchStream(folder / "l.csv", preprocess="raw")
    assert [sample.label for sample in stream.data.samples()] == [None, None]
    assert [batch.item() for batch in stream] == [0, 1]
    for needs_labels in stream.data.validation, lambda: stream.labels:
        with pytest.raises(CalibError, match=r"holds the labels"):
            needs_labels()


def test_a_title_may_be_a_files_name_too(folder):
    (folder / "label.pgm").hardlink_to(folder / "cat.pgm")
    assert read(folder, "file,label\ncat.pgm,3\ndog.pgm,4\n") == [3, 4]


@pytest.mark.parametrize("start", ["img_", "PAR1", "ARROW1", "TRT-1-"])
@pytest.mark.parametrize("as_list", [True, False])
def test_a_first_row_is_data_whatever_it_resembles(folder, start, as_list):
    for number, name in enumerate(("cat", "dog")):
        (folder / f"{name}.pgm").rename(folder / f"{start}{number}.pgm")
    assert read(folder, f"{start}0,y\n{start}1,n\n", as_list) == ["y", "n"]


@pytest.mark.parametrize("header", ["", "filename\n", "file{0}label\n", "# note\n"])
@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize(
    "rows",
    [
        [("my cat.pgm", None), ("dog.pgm", "n"), ("owl.pgm", "big cat")],
        [("1 cat.pgm", None), ("2 dog.pgm", None), ("3 owl.pgm", 5)],
        [("cat 1", 3), ("cat 2", None), ("cat 3", 5)],
        [("my image", None), ("class a", 4), ("owl", 5)],
        [("a,b.pgm", None), ("dog.pgm", 4), ("owl.pgm", 5)],
        [("1", 3), ("2", None), ("3", 5)],
        [("image", 3), ("label", 4), ("total", 5)],
    ],
)
def test_every_line_that_names_a_file_is_a_sample(tmp_path, rows, separator, header):
    expected = [(name.removesuffix(".pgm"), label) for name, label in rows]
    for stem, _ in expected:
        (tmp_path / f"{stem}.pgm").write_bytes(b"P5 1 1 255 x")
    lines = [name if label is None else f"{name}{separator}{label}" for name, label in rows]
    (tmp_path / "l.txt").write_text(header.format(separator) + "\n".join(lines))
    samples = BatchStream(tmp_path / "l.txt", preprocess="raw").data.samples()
    assert [(Path(sample.name).stem, sample.label) for sample in samples] == expected


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("file name label\ncat.pgm tabby cat\ndog.pgm dog\n", "tabby cat"),
        ("file label \ncat.pgm tabby cat \ndog.pgm dog \n", "tabby cat"),
        ("file,label,\ncat.pgm,tabby, tabby cat,\ndog.pgm,dog,\n", "tabby, tabby cat"),
        ("file label split\ncat.pgm tabby val\ndog.pgm dog\n", "tabby"),
    ],
)
def test_a_label_is_whole_under_any_header(folder, text, label, as_list):
    assert read(folder, text, as_list) == [label, "dog"]


def test_a_line_that_is_skipped_on_a_guess_is_reported(folder, caplog):
    assert read(folder, "Datei,Klasse\ncat.pgm,3\ndog.pgm,4\n") == [3, 4]
    assert "line 1 is skipped as a heading: 'Datei', 'Klasse'" in caplog.text


def test_a_first_label_that_comes_again_is_no_title(folder):
    assert read(folder, "y\ny\n", as_list=False) == ["y", "y"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_with_or_without_a_mark(folder, encoding):
    (folder / "l.txt").write_bytes("cat.pgm 3\r\ndog.pgm 4\r\n".encode(encoding))
    assert [sample.label for sample in BatchStream(folder / "l.txt", preprocess="raw").data.samples()] == [
        3,
        4,
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("inputs.json", b"[\n  1,\n  2\n]"),
        ("batch.pt", b"PK\3\4\0"),
        ("drive.mp4", b"\0\0\0\x18ftypisom"),
        ("list.txt", b"version https://git-lfs.github.com/spec/v1"),
    ],
)
def test_other_files_are_told_what_is_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CalibError, match=f"{name} .*calib reads images"):
        BatchStream(tmp_path / name, preprocess="raw")


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize("title", ["", "file, label\n", "# pets, by name\n"])
def test_a_label_may_hold_commas_without_quotes(folder, title, as_list):
    assert read(folder, f"{title}cat.pgm,tabby\ndog.pgm,pug, pug-dog\n", as_list) == ["tabby", "pug, pug-dog"]


def test_accents_match_however_the_system_spells_them(folder):
    (folder / "cat.pgm").rename(folder / "ca\u0301t.pgm")
    assert (
        read(folder, "c\xe1t.pgm,3\ndog.pgm,4\n")
        == read(folder, "c\xe1t,3\ndog,4\n", as_list=False)
        == [3, 4]
    )


def test_a_hub_name_is_told_to_download():
    with pytest.raises(CalibError, match="Hugging Face dataset"):
        BatchStream("stanfordnlp/sst2")


@pytest.mark.parametrize("pattern", ["", "/**/*", "/**/*.*"])
def test_thumbnails_are_no_samples_and_other_files_are_counted(folder, pattern):
    (folder / "@eaDir/cat.pgm").mkdir(parents=True)
    (folder / "@eaDir/cat.pgm/THUMB.pgm").write_bytes(b"P5 1 1 255 x")
    for name in ("a.HEIC", "b.heic", "notes.txt"):
        (folder / name).write_text("x")
    with pytest.warns(CalibWarning, match=r"2 \.heic files"):
        stream = BatchStream(f"{folder}{pattern}", preprocess="raw")
    assert (stream.data.count, stream.data.source.passed_over) == (2, {".heic": 2, ".txt": 1})


def test_a_folder_with_brackets_or_unusual_spaces_is_no_pattern(folder):
    moved = folder.rename(folder.with_name("pets [v2]\u3000x"))
    (moved / "cat.pgm").rename(moved / "cat 9.41\u202fAM [1].pgm")
    (moved / "l.txt").write_text("cat 9.41\u202fAM [1].pgm 3\ndog.pgm 4\n")
    for data in moved, moved / "*.pgm", moved / "**/*.p[g]m", moved / "l.txt":
        assert [batch.item() for batch in BatchStream(data, preprocess="raw")] == [0, 1]
