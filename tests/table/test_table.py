import csv
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from calib import CalibError, Table, limits
from calib.audit.summary import summarise
from calib.table.header import make_header, parse_header
from calib.table.scale import from_hex

CLEAN = """TRT-8601-EntropyCalibration2
input: 3c010a14
(Unnamed Layer* 4) [Fully Connected]_output: 3d65992f
a: b: 1
"""


def test_real_caches_read_as_listed_and_keep_their_bytes(data):
    rows = list(csv.DictReader((data / "tables/EXPECTED.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == 28
    for row in rows:
        path = data / "tables" / row["file"]
        table = Table.read(path)
        first, *_, last = table.items()
        assert (table.header, len(table)) == (row["header"], int(row["entries"])), path
        assert first == (row["first_name"], from_hex(row["first_hex"])), path
        assert last == (row["last_name"], from_hex(row["last_hex"])), path
        odd = {
            kind: int(row[kind[:3] if kind == "infinite" else kind])
            for kind in ("zero", "denormal", "infinite", "nan")
        }
        assert summarise(table).odd_scales == {kind: count for kind, count in odd.items() if count}, path
        assert table.to_bytes() == path.read_bytes(), path


def test_a_name_ends_at_the_last_colon_and_values_need_no_padding():
    table = Table.from_bytes(CLEAN.encode())
    assert table["a: b"] == 2.0**-149
    assert table["input"] == np.uint32(0x3C010A14).view(np.float32)


def test_an_edited_table_is_padded():
    edited = Table.from_bytes(CLEAN.encode()).with_ranges({"input": 127, "new": np.float32(254)})
    assert edited.to_bytes().decode().splitlines()[1::2] == ["input: 3f800000", "a: b: 00000001"]
    assert edited["new"] == 2


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", "\n\n")).encode(),
        CLEAN.replace("\n", " \t\n").encode(),
        CLEAN.replace("3c010a14", "3C010A14").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.encode() + b"\0",
        CLEAN.rstrip().encode() + b"\0",
    ],
)
def test_a_table_as_editors_save_it_reads_as_the_clean_one(saved):
    table = Table.from_bytes(saved)
    assert table == Table.from_bytes(CLEAN.encode())
    assert table.to_bytes().startswith(b"TRT-8601-")


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (b"", "is empty"),
        (b" \r\n\0", "is empty"),
        (b"1\na: 3c010a14\n\nb: 3c01xa14\n", "line 4: '3c01xa14' is not a scale in hex"),
        (b"1\na: 0.5\n", "line 2: '0.5' is not a scale in hex"),
        (b"1\na: -1\n", "line 2: '-1' is not a scale"),
        (b"1\na: 3c010a145\n", "line 2: .* has 9 hex digits"),
        (b"1\na 3c010a14\n", "line 2: .* is not of the form"),
        (b"1\na: \n", "line 2: 'a' has no scale"),
        (b"1\na: 3c010a14\nb: 3c01", "line 3: .* cut off"),
        (b"1\na: 3c010a14\n1\n", "line 3 is a second header"),
        (b"1\n<<<<<<< HEAD\na: 3c010a14\n", "line 2 is a merge conflict marker"),
        (b"a: 40000000\nb: 3c010a14\n", "line 1: .* is not a header"),
        (b"TRT-86\na: 3c010a14\n", "line 1: 'TRT-86' is not a header"),
        (b"a:1.5\nb:two\nc:3\n", "line 2: 'b:two' is not of the form 'name:2.5'"),
        (b"a 1.5\nb\nc 3\n", "line 2: 'b' is not of the form 'name 2.5'"),
        (b'{"a": [0, 1],\n"b": [0,', "line 2 is not JSON"),
        (b'{"architectures": ["ViT"]}', "'architectures' has no .min, max."),
        (b'{"a":' * 100_000, "nests too deeply"),
        (b"name,range\na,1\nb,wide\n", "line 3: 'wide' is not a range"),
        (b"name,range\na,1,5\n", "line 2 has 3 cells under 2"),
        (b"name,range\n,1\n", "line 2 has no name"),
        (b"name;range\na;1,500\n", "line 2: the comma in 1,500 may mark"),
        (b"Dear reader,\nhello.\n", "line 1: .* no known table format"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
        (b"PK\3\4\x14\0", "`calib table`"),
        (b"ptrt\0\0\0\0", "engine"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        (b"\x08\x08\x3a\x7f", "ONNX model, but is damaged"),
        (b"\x0c\0\0\0\0\0", "flatbuffers, but is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_table_gets_the_place_and_the_cause(damaged, message):
    with pytest.raises(CalibError, match=f"^t.cache.*{message}"):
        Table.from_bytes(damaged, source="t.cache")


def test_names_in_another_encoding_keep_their_bytes():
    table = Table.from_bytes(b"1\ncaf\xe9: 3c010a14\n").with_header("8.6.1")
    assert table.to_bytes() == b"TRT-8601-EntropyCalibration\ncaf\xe9: 3c010a14\n"


def test_a_name_cannot_smuggle_in_a_line(tmp_path):
    path = tmp_path / "t.cache"
    path.write_text(CLEAN)
    with pytest.raises(CalibError, match="line break"):
        Table({"a: 0\nb": 1}).write(path)
    assert path.read_text() == CLEAN


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(limits.TABLE_BYTES + 1)
    with pytest.raises(CalibError, match="larger than the limit of 128 MiB"):
        Table.read(tmp_path / "huge")


def test_too_many_lines_and_too_long_a_line_are_refused():
    with pytest.raises(CalibError, match="limit of 1,000,000 tensors"):
        Table.from_bytes(b"1\n" + b"a: 0\n" * (limits.TABLE_TENSORS + 1))
    with pytest.raises(CalibError, match="line 2 is longer than the limit of 65,536"):
        Table.from_bytes(b"1\n" + b"a" * limits.LINE_CHARACTERS + b": 0\n")


@pytest.mark.parametrize(
    ("version", "algorithm", "header"),
    [
        ("8.6", "entropy2", "TRT-8600-EntropyCalibration2"),
        ("8.6.1.6", "MinMax", "TRT-8601-MinMaxCalibration"),
        ("8601", "entropy", "TRT-8601-EntropyCalibration"),
        ("10.14.1", "IInt8EntropyCalibrator2", "TRT-101401-EntropyCalibration2"),
        ("10.3.0.post1", "entropycalibration2", "TRT-100300-EntropyCalibration2"),
    ],
)
def test_headers_are_made_from_what_people_type(version, algorithm, header):
    assert make_header(version, algorithm) == header


@pytest.mark.parametrize(
    ("version", "algorithm", "message"),
    [
        ("latest", "entropy2", "not a TensorRT version"),
        ("8.10", "entropy2", "not a TensorRT version"),
        ("11.0", "entropy2", "calib export"),
        ("8.6", "mse", "not an algorithm"),
    ],
)
def test_a_header_that_no_tensorrt_reads_is_refused(version, algorithm, message):
    with pytest.raises(CalibError, match=message):
        make_header(version, algorithm)


def test_headers_are_explained():
    assert parse_header("TRT-101401-MinMaxCalibration").describe().startswith("TensorRT 10.14.1, the min/max")
    for legacy in ("0 3ff0000000000000 3fefffeb074a771d", "03ff00000000000003fefffeb074a771d"):
        assert parse_header(legacy).describe().endswith("cutoff 1, quantile 0.99999")


def test_with_header_keeps_what_is_not_given():
    table = Table({"a": 1}, "TRT-7200-MinMaxCalibration")
    assert table.with_header("10.3").header == "TRT-100300-MinMaxCalibration"
    assert table.with_header(algorithm="entropy2").header == "TRT-7200-EntropyCalibration2"
    with pytest.raises(CalibError, match="algorithm too"):
        Table({"a": 1}, "0 3ff0000000000000 3fefffeb074a771d").with_header("10.3")


@pytest.mark.parametrize("range_", [0, -1, math.inf, math.nan, 1e60])
def test_a_range_that_would_fail_a_build_cannot_be_set(range_):
    with pytest.raises(CalibError, match="'a' cannot have the range"):
        Table({"a": 1}).with_ranges({"a": range_})


def test_a_table_is_a_value():
    table = Table({"<b>": 0.5, "n": math.nan})
    assert pickle.loads(pickle.dumps(table)) == table != table.with_header("8.6")
    assert Table({"a": 0.5}) == {"a": 0.5}
    assert table.to_frame().iloc[0].tolist() == ["<b>", "3f000000", 0.5, 63.5]
    assert "&lt;b&gt;" in table._repr_html_()


@pytest.mark.parametrize("command", ["show {0}", "diff {0} {0}", "lint {0}", "convert {0} -o {0} --to json"])
def test_table_commands_load_nothing_heavy(tmp_path, command):
    (tmp_path / "t").write_text(CLEAN)
    arguments = [sys.executable, "-X", "importtime", "-m", "calib", *command.format("t").split()]
    arguments = [str(tmp_path / "t") if word == "t" else word for word in arguments]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "calib.table.table" in loaded
    assert not loaded & {"numpy", "onnx", "onnxruntime", "numba", "pandas", "matplotlib", "jinja2"}
