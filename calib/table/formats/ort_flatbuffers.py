"""ONNX Runtime's calibration.flatbuffers: `TrtTable {dict: [KeyValue {key, value}]}`, all in strings."""

import struct
from collections.abc import Mapping
from typing import Any

from calib.errors import CalibError
from calib.table.formats.contents import NUMBER, ORT_DROPS_THE_SIGN, Contents, check_count, encode, excerpt
from calib.table.scale import range_text, scale_of

# Where a record's first two fields are listed in its vtable.
_FIRST, _SECOND = 4, 6


def recognises(data: bytes) -> bool:
    """The format has no magic number, but it starts with a small offset, which no text does."""
    return data[1:4] == b"\0\0\0" and 8 <= data[0] <= 32 and data[0] % 4 == 0


def read(data: bytes, source: str) -> Contents:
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


def write(scales: Mapping[str, float], header: str) -> bytes:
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
