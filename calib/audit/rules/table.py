"""Rules that need nothing but the table: its scales, and whether TensorRT will accept the file."""

from collections.abc import Iterator

from calib.audit.formatting import decimal
from calib.audit.summary import PLAUSIBLE_RANGES, defect
from calib.findings import Finding, Severity
from calib.table.header import CALIBRATORS, ENTROPY2, Version, dotted, parse_header, parse_version
from calib.table.scale import range_of, to_hex
from calib.table.table import Table, origin_of
from calib.table.targets import Release

_SCALE_RULES: dict[str, tuple[Severity, str, str]] = {
    "zero": (
        "error",
        "The scale is zero, which can fail the build.",
        "The tensor was zero on every sample, so check the data. If that is expected, give it any range with "
        "`calib convert --set-range`.",
    ),
    "negative": (
        "error",
        "The scale is negative, which no calibrator computes.",
        "If ONNX Runtime wrote the table, convert its calibration.json instead. Otherwise, drop its line "
        "with `calib convert --exclude`.",
    ),
    "infinite": (
        "error",
        "The scale is infinite, so every finite value rounds to zero.",
        "Look at the first such tensor in the graph. If it holds an attention mask, drop its line with "
        "`calib convert --exclude`.",
    ),
    "nan": (
        "error",
        "The scale is NaN.",
        "Look for NaN in the data or the weights, and calibrate again. Until then, drop its line with `calib "
        "convert --exclude`.",
    ),
    "denormal": (
        "warning",
        "The scale is denormal, so every real value is clipped.",
        "This is harmless for a count or an index that was read as a float. Otherwise, drop its line with "
        "`calib convert --exclude`.",
    ),
    "implausible": (
        "warning",
        "The range {range} is implausibly {size}, since FP16 could not hold it.",
        "Check the preprocessing. If the tensor is a mask or an index, drop its line with `calib convert "
        "--exclude`.",
    ),
}


def check_scales(table: Table) -> Iterator[Finding]:
    """At most one finding for each tensor."""
    least, greatest = PLAUSIBLE_RANGES
    for name, scale in table.items():
        if not least <= (range_ := range_of(scale)) <= greatest:
            kind = defect(scale) or "implausible"
            severity, message, remedy = _SCALE_RULES[kind]
            message = message.format(range=decimal(range_), size="small" if range_ < least else "large")
            yield Finding(f"{kind}-scale", severity, name, message, remedy)


def check_repeats(table: Table) -> Iterator[Finding]:
    for name, scales in origin_of(table).repeats.items():
        conflict = len(set(map(to_hex, scales))) > 1
        ranges = ", ".join(decimal(range_of(scale)) for scale in scales[:5])
        how = f"with the ranges {ranges}; calib takes the last" if conflict else "with the same scale"
        message = f"The name appears {len(scales):,} times, {how}."
        remedy = "Keep one line for each tensor."
        yield Finding("duplicate", "error" if conflict else "warning", name, message, remedy)


def check_file(table: Table, release: Release | None, dla: bool) -> Iterator[Finding]:
    origin, version = origin_of(table), parse_version(release.version) if release else None
    if not table:
        yield Finding("empty", "error", None, "The table holds no tensors.", "Calibrate again.")
    if origin.source and origin.format == "tensorrt" and origin.verbatim is None:
        message = "The file has a byte order mark, is UTF-16, or has white space before its header."
        yield Finding("encoding", "warning", None, message, _convert("--to tensorrt"))
    if release and not release.takes_tables:
        if origin.format != "qdq":
            message = f"{release} does not read calibration tables, only Q/DQ models."
            remedy = "Put the table's scales into a Q/DQ model with `calib export`."
            yield Finding("header-version", "error", None, message, remedy)
        return
    if origin.format != "tensorrt" and (dla or (version and origin.format != "qdq")):
        message = f"The file is in the {origin.format} format, which is not a calibration cache."
        flags = "--to tensorrt" + (f" --trt-version {dotted(version)}" if version else "")
        yield Finding("format", "error", None, message, _convert(flags))
    if origin.has_header:
        yield from _check_version(table, version)
        yield from _check_algorithm(table, dla)


def _convert(flags: str) -> str:
    return f"Convert it with `calib convert {flags}`."


def _check_version(table: Table, version: Version | None) -> Iterator[Finding]:
    header = parse_header(table.header)
    if version is None or (header.version or ())[: len(version)] == version:
        return
    # Within one major version before 10, TensorRT seems to accept tables of other minor versions.
    tolerated = header.version is not None and header.version[0] == version[0] < 10
    written_for = f"TensorRT {dotted(header.version)}" if header.version else "an early TensorRT"
    message = f"The header is for {written_for}, so TensorRT {dotted(version)} may reject the table."
    remedy = _convert(
        f"--trt-version {dotted(version)}" + ("" if header.version else " --algorithm entropy2")
    )
    yield Finding("header-version", "warning" if tolerated else "error", None, message, remedy)


def _check_algorithm(table: Table, dla: bool) -> Iterator[Finding]:
    header = parse_header(table.header)
    if header.algorithm == ENTROPY2:
        return
    remedy = _convert("--algorithm entropy2")
    if dla:
        message = f"DLA only accepts {ENTROPY2} tables, and the header is for {header.algorithm}."
        yield Finding("header-dla", "error", None, message, remedy)
    elif header.algorithm not in CALIBRATORS:
        message = f"The header names {header.algorithm}, which is not one of TensorRT's calibrators."
        yield Finding("header-algorithm", "error", None, message, remedy)
