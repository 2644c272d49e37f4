"""Converts a table to another format, and finds what that loses by reading the result back."""

from collections.abc import Iterator

from calib.errors import CalibError
from calib.table.header import parse_header
from calib.table.scale import to_hex
from calib.table.table import Table, origin_of
from calib.text import counted, some


def converted(original: Table, edited: Table, format: str) -> tuple[bytes, list[str]]:
    """`edited` as a file in `format`, and a sentence for each thing in `original` that this file lacks."""
    data = edited.to_bytes(format)
    try:
        copy = Table.from_bytes(data)
    except CalibError:
        copy = None
    if copy is None or list(copy) != list(edited):
        cause = "its tensor names would not read back" if edited else "an empty table cannot be written"
        raise CalibError(
            f"{origin_of(original).source}: {cause} in the {format} format. The json format can hold it."
        )
    return data, list(_losses(original, edited, copy, data, format))


def _losses(original: Table, edited: Table, copy: Table, data: bytes, format: str) -> Iterator[str]:
    origin = origin_of(original)
    yield from origin.losses
    if origin.repeats and data != origin.verbatim:
        yield f"Only the last scale of a repeated name is kept: {some(list(origin.repeats))}."
    if origin.format == format == "tensorrt" and origin.verbatim is None:
        yield "The file is now plain UTF-8 that starts with the header. What an editor put before that is dropped."
    if not origin_of(copy).has_header:
        if origin.has_header:
            yield f"The header {edited.header} is lost, because this format has none."
    elif not origin.has_header:
        yield f"The {origin.format} format has no header, so the new file says {edited.header}."
    elif parse_header(original.header).algorithm != parse_header(edited.header).algorithm:
        yield f"The header no longer says which calibrator made the scales (it was {original.header})."
    if altered := [name for name, scale in edited.items() if to_hex(copy[name]) != to_hex(scale)]:
        yield f"This format cannot hold the negative or NaN scale of {some(altered)} exactly."
    if format == "ranges" and (names := [name for name in edited if ":" in name]):
        misread = f"{counted(len(names), 'name')}: {some(names, 3)}"
        yield f"NVIDIA's sampleINT8API splits each line at its first colon, so it will misread {misread}."
