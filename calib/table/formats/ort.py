"""ONNX Runtime's calibration.json and calibration.flatbuffers. Its calibration.cache is in `lines`."""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

from calib.errors import CalibError
from calib.table.formats.contents import (
    NUMBER,
    ORT_DROPS_THE_SIGN,
    Contents,
    JsonObject,
    check_count,
    encode,
    excerpt,
)
from calib.table.scale import range_text, scale_of
from calib.text import counted

# Where a flatbuffer record's first two fields are listed in its vtable.
_FIRST, _SECOND = 4, 6


def read_json(document: JsonObject, source: str) -> Contents:
    """`data.<name>.lowest` and `.highest`, or in older files `<name>: [min, max]`."""
    if document.keys() & {"CLS", "calibration_method"} and isinstance(document.get("data"), JsonObject):
        document = document["data"]
    entries, asymmetric = [], 0
    for name, value in document.pairs:
        lowest, highest = map(_number, _ends(value))
        if lowest is None or highest is None:
            raise CalibError(
                f"{source}: {excerpt(name)} has no [min, max] and no lowest and highest. "
                "Give JSON that calib or ONNX Runtime's calibrator wrote."
            )
        peak = math.nan if math.isnan(lowest) or math.isnan(highest) else max(abs(lowest), abs(highest))
        entries.append((name, scale_of(peak)))
        asymmetric += lowest != -highest and not math.isnan(peak)
    loss = f"TensorRT's ranges are symmetric, so only the larger end is kept for {counted(asymmetric, 'tensor')}."
    return Contents(entries, losses=[loss] if asymmetric else [])


def write_json(scales: Mapping[str, float], header: str) -> bytes:
    def array(value: float) -> dict[str, Any]:
        return {"data": [value], "dtype": "float32", "CLS": "numpy.array"}

    ranges = {name: abs(float(range_text(scale))) for name, scale in scales.items()}
    document = {
        "CLS": "TensorsData",
        "data": {
            name: {"lowest": array(-range_), "highest": array(range_), "CLS": "TensorData"}
            for name, range_ in ranges.items()
        },
        # ONNX Runtime holds bare ranges under this method; the others carry histograms too.
        "calibration_method": {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"},
    }
    return json.dumps(document).encode() + b"\n"


def _ends(value: Any) -> tuple[Any, Any]:
    if isinstance(value, dict):
        return value.get("lowest"), value.get("highest")
    if isinstance(value, list) and len(value) in (2, 4):
        return value[0], value[1]
    return None, None


def _number(value: Any) -> float | None:
    if isinstance(value, dict):
        value = value.get("data")
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, float) else None


def is_flatbuffers(data: bytes) -> bool:
    """The format has no magic number, but it starts with a small offset, which no text does."""
    return data[1:4] == b"\0\0\0" and 8 <= data[0] <= 32 and data[0] % 4 == 0


def read_flatbuffers(data: bytes, source: str) -> Contents:
    """The schema is `TrtTable {dict: [KeyValue {key, value}]}`, all in strings."""
    try:
        pairs = _pairs(data, source)
    except (struct.error, TypeError, ValueError) as error:
        raise CalibError(
            f"{source} starts like ONNX Runtime's calibration.flatbuffers, but is damaged or cut off. "
            "Get a fresh copy, or use the calibration.json beside it."
        ) from error
    for name, value in pairs:
        if not NUMBER.fullmatch(value):
            raise CalibError(f"{source}: {excerpt(name)} has the range {excerpt(value)}. Get a fresh copy.")
    return Contents([(name, scale_of(float(value))) for name, value in pairs], losses=[ORT_DROPS_THE_SIGN])


def write_flatbuffers(scales: Mapping[str, float], header: str) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()

    def record(*fields: int) -> int:
        builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            builder.PrependUOffsetTRelativeSlot(slot, field, 0)
        return int(builder.EndObject())

    records = [
        record(builder.CreateString(encode(name)), builder.CreateString(range_text(scale)))
        for name, scale in scales.items()
    ]
    builder.StartVector(4, len(records), 4)
    for offset in reversed(records):
        builder.PrependUOffsetTRelative(offset)
    builder.Finish(record(builder.EndVector()))
    return bytes(builder.Output())


def _pairs(data: bytes, source: str) -> list[tuple[str, str]]:
    from flatbuffers.table import Table as Record

    root = Record(data, data[0])
    field = _field(root, _FIRST)
    start, count = root.Vector(field), root.VectorLen(field)
    if start + 4 * count > len(data):
        raise ValueError("the list ends past the file")
    check_count(count, source)
    pairs, characters = [], 0
    for position in range(start, start + 4 * count, 4):
        record = Record(data, root.Indirect(position))
        name, value = _string(record, _FIRST), _string(record, _SECOND)
        # Records that all point at one long string would unpack to far more than the file's size.
        if (characters := characters + len(name) + len(value)) > 2 * len(data):
            raise ValueError("records overlap")
        pairs.append((name, value))
    return pairs


def _field(record: Any, slot: int) -> int:
    if not (field := int(record.Offset(slot))):
        raise ValueError("a field is missing")
    return field


def _string(record: Any, slot: int) -> str:
    field = _field(record, slot)
    text: bytes = record.String(record.Pos + field)
    if len(text) != record.VectorLen(field):
        raise ValueError("a string ends past the file")
    return text.decode(errors="surrogateescape")
