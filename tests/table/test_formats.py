import csv
import json
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import calibrate, quant_utils
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

import calib
from calib import CalibError, Table, limits
from calib.table.formats.detect import WRITERS
from calib.table.table import origin_of
from tests.support import save_model

NAMES = [
    "input:0",
    "a: b",
    "=1+1",
    "'=x",
    "007",
    "1502",
    'say "x", y',
    "{Foreign[a]}",
    " lead",
    "trail ",
    "名前",
    "tensors",
]
TABLE = Table({name: 0.003 * 1.7**place for place, name in enumerate(NAMES)}, "TRT-8601-MinMaxCalibration")
ENDS = {"x": (-10, 2), "relu:0": (0, 6), "y z": (-1.5, 1.5)}


def ranges(table):
    return pytest.approx({name: scale * 127 for name, scale in table.items()}, rel=1e-6)


@pytest.mark.parametrize("format", WRITERS)
def test_real_caches_survive_every_format_bit_for_bit(data, format):
    for path in (data / "tables").iterdir():
        if path.suffix != ".tsv":
            table = Table(Table.read(path))
            copy = Table.from_bytes(table.to_bytes(format))
            assert (origin_of(copy).format, list(copy.items())) == (format, list(table.items())), path


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("first", range(len(NAMES)))
def test_awkward_names_do_not_confuse_the_formats(format, first):
    table = Table({name: TABLE[name] for name in NAMES[first:] + NAMES[:first]})
    assert Table.from_bytes(table.to_bytes(format)) == table


@given(st.lists(st.floats(min_value=0, width=32), min_size=1, max_size=5), st.sampled_from(list(WRITERS)))
def test_any_scale_survives_any_format(scales, format):
    table = Table({f"t{place}": scale for place, scale in enumerate(scales)})
    assert Table.from_bytes(table.to_bytes(format)) == table


@pytest.mark.parametrize("format", ["ort-json", "ort-cache", "ranges", "json", "csv"])
def test_text_formats_read_as_powershell_saves_them(format):
    saved = TABLE.to_bytes(format).decode().replace("\n", "\r\n").encode("utf-16")
    assert dict(Table.from_bytes(saved)) == dict(TABLE)


@settings(max_examples=600)
@given(st.sampled_from(list(WRITERS)), st.integers(0, 600), st.integers(0, 30), st.binary(max_size=6))
def test_damage_anywhere_raises_only_our_error(format, start, length, filling):
    data = TABLE.to_bytes(format)
    start %= len(data)
    with suppress(CalibError):
        table = Table.from_bytes(data[:start] + filling + data[start + length :])
        assert list(Table.from_bytes(table.to_bytes("json"))) == list(table)


def test_a_flatbuffer_cut_anywhere_is_never_misread():
    data = TABLE.to_bytes("ort-flatbuffers")
    for length in range(4, len(data) - 4):
        with pytest.raises(CalibError):
            Table.from_bytes(data[:length])


def test_we_read_what_onnx_runtime_writes(tmp_path):
    ends = {name: tuple(np.array([end], np.float32) for end in pair) for name, pair in ENDS.items()}
    quant_utils.write_calibration_table(
        calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, ends), tmp_path
    )
    assert ranges(Table.read(tmp_path / "calibration.json")) == {"x": 10, "relu:0": 6, "y z": 1.5}
    for name in ("calibration.cache", "calibration.flatbuffers"):
        table = Table.read(tmp_path / name)
        written = dict(
            line.rsplit(" ", 1) for line in (tmp_path / "calibration.cache").read_text().splitlines()
        )
        assert ranges(table) == {name: float(value) for name, value in written.items()}
        assert "[-10, 2] becomes 2" in origin_of(table).losses[0]


def test_onnx_runtime_reads_what_we_write(tmp_path):
    flat = TrtTable.GetRootAs(TABLE.to_bytes("ort-flatbuffers"))
    records = map(flat.Dict, range(flat.DictLength()))
    assert ranges(TABLE) == {record.Key().decode(): float(record.Value()) for record in records}
    if not hasattr(calibrate, "load_tensors_data"):
        pytest.skip("this ONNX Runtime has no reader for its JSON")
    TABLE.write(tmp_path / "ours.json", "ort-json")
    loaded = calibrate.load_tensors_data(tmp_path / "ours.json")
    assert ranges(TABLE) == {name: -data.range_value[0].item() for name, data in loaded.items()}
    quant_utils.write_calibration_table(loaded, tmp_path)
    assert ranges(Table.read(tmp_path / "calibration.cache")) == {name: 127 * TABLE[name] for name in NAMES}


def test_older_onnx_runtime_json_takes_the_larger_magnitude():
    assert ranges(Table.from_bytes(json.dumps(ENDS).encode())) == {"x": 10, "relu:0": 6, "y z": 1.5}


def test_numpy_scalars_are_written_as_plain_numbers():
    table = Table({"a": np.float32(0.5), "b": np.float16(np.inf)})
    assert json.loads(table.to_bytes("json"))["tensors"] == [
        {"name": "a", "hex": "3f000000", "scale": 0.5, "range": 63.5},
        {"name": "b", "hex": "7f800000", "scale": None, "range": None},
    ]


def test_csv_names_stay_text_in_a_spreadsheet():
    table = Table(dict.fromkeys(["=1+1", "+a", "-a", "@a", " =a", "007", "1e5", "1.10", "1502", "a=1"], 1))
    names = [row["name"] for row in csv.DictReader(table.to_bytes("csv").decode().splitlines())]
    assert names == ["'=1+1", "'+a", "'-a", "'@a", "' =a", "'007", "'1e5", "'1.10", "1502", "a=1"]


def test_csv_reads_as_a_european_spreadsheet_saves_it():
    saved = 'sep=;\r\nMy ranges;;\r\n"Tensor";Range;note\r\n a ;2,5;wide\r\n;;\r\n"b;c";1,00E+01;\r\n'
    assert ranges(Table.from_bytes(saved.encode("utf-8-sig"))) == {"a": 2.5, "b;c": 10}


def test_a_cell_edited_in_a_spreadsheet_wins_over_the_hex(caplog):
    head = "name,hex,scale,range\n"
    table = Table.from_bytes(f"{head}a,0x3f000000,0.5,63.6\nb,0x3a4f5b62,7.91E-04,0.100457355\n".encode())
    assert table["a"] * 127 == pytest.approx(63.6)
    assert table.to_frame()["hex"][1] == "3a4f5b62"
    assert [record.message for record in caplog.records] == [
        "table, line 2: the range was edited, so it replaces the hex."
    ]
    with pytest.raises(CalibError, match=r"line 2: its hex and scale and range disagree"):
        Table.from_bytes(f"{head}a,0x3f000000,0.25,6\n".encode())


@pytest.fixture
def qdq(tmp_path):
    return save_model(
        tmp_path / "q.onnx",
        """g (float[1, 2] x) => (float[1, 2] out) {
            half = Constant <value_float = 0.5> ()
            xq = QuantizeLinear(x, half, zero)
            xd = DequantizeLinear(xq, half, zero)
            wt = Transpose(w)
            wq = QuantizeLinear(wt, tenth, zero)
            wd = DequantizeLinear(wq, tenth, zero)
            y = MatMul(xd, wd)
            yq = QuantizeLinear <axis = 1> (y, both, zeros)
            yd = DequantizeLinear <axis = 1> (yq, both, zeros)
            out_QuantizeLinear_Input = Relu(yd)
            oq = QuantizeLinear(out_QuantizeLinear_Input, tenth, shifted)
            out = DequantizeLinear(oq, tenth, shifted)
        }""",
        w=np.eye(2, dtype="f"),
        tenth=np.float32(0.1),
        both=np.float32([1, 2]),
        zero=np.int8(0),
        zeros=np.int8([0, 0]),
        shifted=np.uint8(55),
    )


def test_a_qdq_model_gives_its_activations_scales(qdq):
    table = Table.read(qdq)
    assert ranges(table) == {"x": 63.5, "out": 20}
    _, widened, left_out = origin_of(table).losses
    assert widened.endswith("1 tensor ('out').")
    assert left_out.endswith("1 tensor ('y').")


def test_external_scales_are_read_but_only_inside_the_folder(qdq, tmp_path):
    expected = Table.read(qdq)
    onnx.save(onnx.load(qdq), qdq, save_as_external_data=True, location="q.data", size_threshold=0)
    assert Table.read(qdq) == expected
    model = onnx.load(qdq, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../q.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/q.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(CalibError, match="cannot be read"):
        Table.read(tmp_path / "inner/q.onnx")


@pytest.mark.parametrize(("fp16", "precision"), [(False, 0), (True, 1e-3)])
def test_an_exported_model_gives_back_its_tables_scales(tmp_path, fp16, precision):
    text = "g (float[1, 2] x) => (float[1, 2] z) { y = MatMul(x, w) r = Relu(y) z = MatMul(r, w) }"
    model = save_model(tmp_path / "f.onnx", text, w=np.eye(2, dtype="f"))
    table = Table({"x": 0.011, "y": 0.3, "r": 0.023, "z": 0.4})
    calib.export(model, table, tmp_path / "q.onnx", fp16=fp16)
    found = calib.diff(table, tmp_path / "q.onnx", tolerance=precision)
    assert (found.same, found.only_a, found.only_b) == (2, ("y", "z"), ())


def test_a_tensor_that_was_only_cast_to_fp16_keeps_its_name(tmp_path):
    text = """g (float[1] x) => (int8[1] q) {
        b = Relu(x)
        b_fp16 = Cast <to = 10> (b)
        q = QuantizeLinear(b_fp16, s, z)
    }"""
    model = save_model(tmp_path / "q.onnx", text, opset=19, s=np.float16(0.5), z=np.int8(0))
    assert Table.read(model) == {"b": 0.5}


def test_a_float_model_is_no_table(tmp_path):
    with pytest.raises(CalibError, match="holds no table"):
        Table.read(save_model(tmp_path / "f.onnx", "g (float[1] x) => (float[1] y) { y = Relu(x) }"))


def test_an_output_that_is_also_quantized_keeps_its_name_in_fp16(tmp_path):
    text = "g (float[1, 2] x) => (float[1, 2] r, float[1, 2] z) { y = MatMul(x, w) r = Relu(y) z = MatMul(r, w) }"
    model = save_model(tmp_path / "f.onnx", text, w=np.eye(2, dtype="f"))
    calib.export(model, Table({"x": 0.5, "y": 1, "r": 0.25, "z": 1}), tmp_path / "q.onnx", fp16=True)
    assert Table.read(tmp_path / "q.onnx") == {"x": 0.5, "r": 0.25}


@pytest.mark.parametrize(
    ("last", "names"),
    [
        ("Total,,3", ["a", "b"]),
        ("Grand total:,,", ["a", "b"]),
        ("Total,,5", ["a", "b", "Total"]),
        ("sum,0x3cc18306,3", ["a", "b", "sum"]),
        ("c,,3", ["a", "b", "c"]),
    ],
)
def test_a_spreadsheet_s_totals_are_no_tensor(last, names, caplog):
    assert list(Table.from_bytes(f"name,hex,range\na,,1\nb,,2\n{last}\n".encode())) == names
    assert ("line 4 is a row of totals" in caplog.text) == (len(names) == 2)


def test_a_name_with_two_scales_is_never_settled_in_silence(caplog):
    assert Table.from_bytes(b"1\na: 3f000000\nb: 1\nb: 1\na: 3f800000\n")["a"] == 1
    assert caplog.messages == ["table has several scales for 'a', and the last is used."]


@pytest.mark.parametrize("item", [b"{}", b"[]", b'{"a":0}', b"0"])
def test_json_with_more_parts_than_any_table_is_refused_unparsed(item, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_TENSORS", 100)
    with pytest.raises(CalibError, match="limit of 100 tensors"):
        Table.from_bytes(b'{"tensors":[' + (item + b",") * 2000)
    full = Table({f"t{number}": 1.0 for number in range(100)})
    for format in ("json", "ort-json"):
        assert len(Table.from_bytes(full.to_bytes(format))) == 100
