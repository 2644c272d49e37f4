"""Detects a table's format from its content, since TensorRT and ONNX Runtime both write a `.cache`."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from calib import limits
from calib.errors import CalibError, did_you_mean
from calib.files import ENGINE_STARTS, LFS_POINTER_START, decode_text, is_onnx
from calib.table.formats import ort, rows
from calib.table.formats.contents import Contents, JsonObject, check_count, damaged, excerpt
from calib.table.formats.lines import ORT_CACHE, RANGES, read_cache, write_cache
from calib.table.header import is_header

Writer = Callable[[Mapping[str, float], str], bytes]

WRITERS: dict[str, Writer] = {
    "tensorrt": write_cache,
    "ort-json": ort.write_json,
    "ort-cache": ORT_CACHE.write,
    "ort-flatbuffers": ort.write_flatbuffers,
    "ranges": RANGES.write,
    "json": rows.write_json,
    "csv": rows.write_csv,
}
_LINE_READERS: dict[str, Callable[[str, str], Contents]] = {
    "tensorrt": read_cache,
    "csv": rows.read_csv,
    "ranges": RANGES.read,
    "ort-cache": ORT_CACHE.read,
}
_ENGINE = "is a TensorRT engine, which holds no calibration table. Give the calibration cache that it was built from."
_MISTAKEN_FILES = {
    b"PK\3\4": "is a zip archive. If it holds statistics, make a table from them with `calib table`.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    **dict.fromkeys(ENGINE_STARTS, _ENGINE),
    LFS_POINTER_START: "is a Git LFS pointer, not the table. Run: git lfs pull",
}
_JSON = re.compile(r'[\s\ufeff]*\{\s*("|\}|\Z)')
_CACHE_LINE = re.compile(r": [0-9a-fA-F]{8}\Z")
_SIGNATURE = re.compile(r'TRT-\d+-\w+|\{\s*("header":\s*"TRT-|"CLS":\s*"TensorsData")|name.hex.scale.range')


def has_signature(head: bytes) -> bool:
    """Whether a file starts as only a table does, even if the rest of it is damaged."""
    text = decode_text(head).lstrip()
    first, _, rest = text.partition("\n")
    is_legacy_cache = is_header(first.strip()) and _CACHE_LINE.search(rest.partition("\n")[0].rstrip())
    return bool(_SIGNATURE.match(text) or is_legacy_cache)


def writer_for(format: str) -> Writer:
    if format not in WRITERS:
        hint = did_you_mean(format, WRITERS) or f" Choose one of {', '.join(WRITERS)}."
        raise CalibError(f"'{format}' is not a format that can be written.{hint}")
    return WRITERS[format]


def size_limit(head: bytes) -> int:
    """The size limit for a file that starts with `head`."""
    return limits.PROTOBUF_BYTES if is_onnx(head) else limits.TABLE_BYTES


def read_any(data: bytes, source: str, folder: Path | None = None) -> tuple[str, Contents]:
    """The format's name, and what the data holds."""
    if len(data) > (limit := size_limit(data)):
        raise CalibError(f"{source} is larger than the limit of {limit >> 20} MiB. Check that it is a table.")
    for magic, explanation in _MISTAKEN_FILES.items():
        if data.startswith(magic) and not _starts_with_a_range(data):
            raise CalibError(f"{source} {explanation}")
    if ort.is_flatbuffers(data):
        format, contents = "ort-flatbuffers", ort.read_flatbuffers(data, source)
    elif is_onnx(data):
        from calib.table.formats import qdq

        format, contents = "qdq", qdq.read(data, source, folder)
    else:
        format, contents = _read_text(decode_text(data), source)
    check_count(len(contents.entries), source)
    return format, contents


def _starts_with_a_range(data: bytes) -> bool:
    line = data[:4096].partition(b"\n")[0].decode(errors="replace").rstrip()
    return line.isprintable() and (RANGES.fits(line) or ORT_CACHE.fits(line))


def _read_text(text: str, source: str) -> tuple[str, Contents]:
    if not _JSON.match(text):
        format = _line_format(text, source)
        return format, _LINE_READERS[format](text, source)
    # Parsed JSON can take fifty times the size of its text. No format spends 16 of these marks on a tensor.
    check_count(sum(map(text.count, "{[,")) // 16, source)
    try:
        document = json.loads(text.strip("\ufeff\0\x1a"), object_pairs_hook=JsonObject, parse_int=float)
    except json.JSONDecodeError as error:
        raise damaged(source, error.lineno, "", f"is not JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise CalibError(f"{source} nests too deeply to be a table. Check the path.") from None
    if rows.is_json(document):
        return "json", rows.read_json(document, source)
    return "ort-json", ort.read_json(document, source)


def _line_format(text: str, source: str) -> str:
    """The first lines vote, so that one damaged line is reported in the terms of the file's own format."""
    head = text[: 4 * limits.LINE_CHARACTERS].rstrip("\0\x1a")
    numbered = enumerate(re.split(r"\r*\n|\r", head, maxsplit=200)[:200], start=1)
    lines = {number: line for number, raw in numbered if (line := raw.strip("\ufeff").strip())}
    if not lines:
        if text.strip("\ufeff\0\x1a \t\r\n"):
            return "tensorrt"
        raise CalibError(f"{source} is empty. Calibrate again, or get a fresh copy of the table.")
    number, first = next(iter(lines.items()))
    if is_header(first) or (
        first.startswith("TRT-") and not _starts_with_a_range(first.encode(errors="replace"))
    ):
        return "tensorrt"
    votes = [vote for line in lines.values() if (vote := _vote(line))]
    if "csv" in votes:
        return "csv"
    if 2 * len(votes) >= len(lines):
        return max(_LINE_READERS, key=votes.count)
    if "\0" in head:
        raise CalibError(f"{source} is binary data in no known table format. Check the path.")
    cause = f"{excerpt(first)} is not a header, and the lines are in no known table format"
    raise damaged(source, number, first, cause)


def _vote(line: str) -> str | None:
    if _CACHE_LINE.search(line):
        return "tensorrt"
    if RANGES.fits(line):
        return "ranges"
    if ORT_CACHE.fits(line):
        return "ort-cache"
    return "csv" if rows.delimiter_of(line) else None
