"""Rules on whether TensorRT will accept the file: its format, encoding and header."""

from collections.abc import Iterator

from calib.audit.commands import Commands, ending_in, file_of
from calib.audit.context import Context
from calib.findings import Finding
from calib.table.header import CALIBRATORS, ENTROPY2, Version, dotted, parse_header, parse_version
from calib.table.table import Table, origin_of
from calib.table.targets import Feature, Release


def check_dla_release(release: Release | None) -> Iterator[Finding]:
    for cause, remedy in release.refusals([Feature.DLA]) if release else ():
        yield Finding("unsupported", "error", None, cause, remedy)


def check_target(table: Table, release: Release | None, dla: bool, context: Context) -> Iterator[Finding]:
    origin, version = origin_of(table), parse_version(release.version) if release else None
    if not table:
        yield Finding("empty", "error", None, "The table holds no tensors.", "Calibrate again.")
    if origin.source and origin.format == "tensorrt" and origin.verbatim is None:
        message = "The file has a byte order mark, is UTF-16, or has white space before its header."
        yield Finding("encoding", "warning", None, message, _convert(table, "--to", "tensorrt"))
    if release and not release.takes_tables:
        if origin.format != "qdq":
            message = f"{release} does not read calibration tables, only Q/DQ models."
            remedy = "Put the table's scales into a Q/DQ model"
            if export := Commands.of(table, context).export():
                remedy = ending_in(remedy, export)
            else:
                remedy += " with `calib export`. If you give lint --model, it prints the whole command."
            yield Finding("header-version", "error", None, message, remedy)
        return
    if origin.format != "tensorrt" and (dla or (version and origin.format != "qdq")):
        message = f"The file is in the {origin.format} format, which is not a calibration cache."
        flags = ("--to", "tensorrt", *(("--trt-version", dotted(version)) if version else ()))
        yield Finding("format", "error", None, message, _convert(table, *flags))
    if origin.has_header:
        yield from _check_version(table, version)
        yield from _check_algorithm(table, dla)


def _convert(table: Table, *flags: str) -> str:
    command = Commands(file_of(table)).convert(*flags)
    return (
        f"Convert it: {command}" if command else f"Save it, and use `calib convert` with {' '.join(flags)}."
    )


def _check_version(table: Table, version: Version | None) -> Iterator[Finding]:
    header = parse_header(table.header)
    if version is None or (header.version or ())[: len(version)] == version:
        return
    # Within one major version before 10, TensorRT seems to accept tables of other minor versions.
    tolerated = header.version is not None and header.version[0] == version[0] < 10
    written_for = f"TensorRT {dotted(header.version)}" if header.version else "an early TensorRT"
    algorithm = () if header.version else ("--algorithm", "entropy2")
    message = f"The header is for {written_for}, so TensorRT {dotted(version)} may reject the table."
    remedy = _convert(table, "--trt-version", dotted(version), *algorithm)
    yield Finding("header-version", "warning" if tolerated else "error", None, message, remedy)


def _check_algorithm(table: Table, dla: bool) -> Iterator[Finding]:
    header = parse_header(table.header)
    if header.algorithm == ENTROPY2:
        return
    remedy = _convert(table, "--algorithm", "entropy2")
    if dla:
        message = f"DLA only accepts {ENTROPY2} tables, and the header is for {header.algorithm}."
        yield Finding("header-dla", "error", None, message, remedy)
    elif header.algorithm not in CALIBRATORS:
        message = f"The header names {header.algorithm}, which is not one of TensorRT's calibrators."
        yield Finding("header-algorithm", "error", None, message, remedy)
