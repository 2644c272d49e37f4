"""Recognises files that calib does not read as data, so that the error can say what to do instead."""

import re
from pathlib import PurePath
from typing import NamedTuple


class Kind(NamedTuple):
    """`start` matches a file's first bytes. `is_media` marks what a user would expect to count as samples."""

    suffixes: str
    start: bytes | None
    message: str
    is_media: bool = False


_AS_ARRAYS = "Load it in Python, and save the samples with numpy.savez, one key per input."
_AS_IMAGES = "Convert it to PNG or JPEG first."
_HEIC = f"is a HEIC image, which calib does not read. {_AS_IMAGES}"
_JSON = (
    "is JSON, which is not read as data. Save inputs with numpy.savez, one key per input, and text as one "
    "sentence per line. Give COCO annotations to --labels."
)
_SAFETENSORS = f"is a safetensors file. If it holds weights, export their model to ONNX. If not: {_AS_ARRAYS}"
_PICKLE = f"is a pickle, which could run code, so it is not read. {_AS_ARRAYS}"
_MISPLACED = "not data. Check the order of the arguments."
_WEB_PAGE = "is a web page, perhaps from a failed download. Fetch the data again."
_KINDS = (
    Kind("", rb"version https://git-lfs", "is a Git LFS pointer, not the data. Run: git lfs pull"),
    Kind(".heic .heif .hif", rb"(?s).{4}ftyp(hei|hev|mif1)", _HEIC, True),
    Kind(
        ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .jxl .exr .hdr .psd .svg .pfm .dcm .nii .eps",
        None,
        f"is an image in a format that calib does not read. {_AS_IMAGES}",
        True,
    ),
    Kind(
        ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .ts .wmv .flv .h264 .h265 .hevc",
        rb"(?s).{4}ftyp(iso|mp4|qt)|\x1aE\xdf\xa3|RIFF.{4}AVI ",
        "is a video. Pipe its frames in: ffmpeg -i VIDEO -f image2pipe -c:v ppm - | calib run MODEL -",
        True,
    ),
    Kind(".wav .flac .mp3 .ogg .m4a", rb"(?s)RIFF.{4}WAVE", f"is audio. {_AS_ARRAYS}", True),
    Kind(".pcd .ply .las .laz", None, f"is a point cloud. {_AS_ARRAYS}", True),
    Kind(".json .jsonl .ndjson", rb'\s*(\[\s*)*\{\s*"', _JSON),
    Kind(".safetensors", None, _SAFETENSORS),
    Kind(".pt .pth .ckpt .pkl .pickle .joblib", None, _PICKLE),
    Kind(".onnx .engine .plan .tflite", None, f"is a model, {_MISPLACED}"),
    Kind(".cache", rb"TRT-\d+-\w*Calibration", f"is a calibration cache, {_MISPLACED}"),
    Kind(".parquet .arrow .feather", rb"PAR1\x15|ARROW1\0", f"is a Parquet or Arrow table. {_AS_ARRAYS}"),
    Kind(".h5 .hdf5 .mat", rb"\x89HDF", f"is an HDF5 or MATLAB file. {_AS_ARRAYS}"),
    Kind(".tfrecord .tfrecords .pb .mdb .rec", None, f"is a file of serialised records. {_AS_ARRAYS}"),
    Kind(".xlsx .xls .ods", None, "is a spreadsheet. Save it as CSV."),
    Kind(".zip .tar .gz .tgz .bz2 .xz .7z .zst", rb"PK\x03\x04|\x1f\x8b", "is an archive. Unpack it first."),
    Kind(".html .htm", rb"(?i)\s*<(!doctype html|html)", _WEB_PAGE),
)
_RAW = Kind(
    ".bin .raw .dat",
    None,
    "is raw binary data, with no shape. Read it with numpy.fromfile, and save it with numpy.save.",
)
_BY_SUFFIX = {suffix: kind for kind in (*_KINDS, _RAW) for suffix in kind.suffixes.split()}


def kind_of(path: PurePath, start: bytes) -> str | None:
    """What to say of a file that begins with `start`, if it is of one of these kinds."""
    kind = _BY_SUFFIX.get(path.suffix.lower())
    if kind is _RAW and b"\0" not in start and start.isascii():  # A list may have such a suffix.
        kind = None
    kind = kind or next((each for each in _KINDS if each.start and re.match(each.start, start)), None)
    return kind.message if kind else None


def media_message(suffix: str) -> str | None:
    kind = _BY_SUFFIX.get(suffix)
    return kind.message if kind and kind.is_media else None
