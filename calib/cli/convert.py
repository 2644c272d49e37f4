"""`calib convert`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.audit.conversion import converted
from calib.cli.output import Format, FormatOption, complain, say, say_json
from calib.errors import CalibError, did_you_mean
from calib.table.table import Table, origin_of, write_table
from calib.text import counted

EXAMPLE = "calib convert calibration.json -o model.cache --to tensorrt --trt-version 8.6.1"


class Target(str, Enum):
    tensorrt = "tensorrt"
    ort_json = "ort-json"
    ort_cache = "ort-cache"
    ort_flatbuffers = "ort-flatbuffers"
    ranges = "ranges"
    json = "json"
    csv = "csv"


def command(
    source: Annotated[Path, Argument(metavar="IN", help="A table in any format, or a Q/DQ model.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write. It may be the same as IN.")],
    to: Annotated[Target | None, Option(help="The format to write.", show_default="tensorrt")] = None,
    trt_version: Annotated[str | None, Option(help="Rewrite the header for this TensorRT version.")] = None,
    algorithm: Annotated[
        str | None, Option(help="The calibrator to name in the header: entropy2, entropy or minmax.")
    ] = None,
    set_range: Annotated[
        list[str] | None, Option(metavar="NAME=RANGE", help="Set a range (scale × 127). Can be repeated.")
    ] = None,
    add_range: Annotated[
        list[str] | None, Option(metavar="NAME=RANGE", help="Add a missing tensor. Can be repeated.")
    ] = None,
    format: FormatOption = Format.text,
    exclude: Annotated[
        list[str] | None,
        Option(help="Remove tensors by name or wildcard, to keep them in float. Can be repeated."),
    ] = None,
) -> None:
    """Convert a table to another format or TensorRT version, or edit its ranges."""
    if output.suffix.lower() == ".onnx":
        raise CalibError(
            f"{output}: convert writes tables, not models. For a Q/DQ model, use `calib export`."
        )
    table = Table.read(source)
    origin = origin_of(table).format
    target = to.value if to else _default_target(source, origin, output)
    if (trt_version or algorithm) and target not in ("tensorrt", "json"):
        raise CalibError(f"The {target} format has no header. Leave out --trt-version and --algorithm.")
    ranges = _ranges(set_range or [], table, adding=False) | _ranges(add_range or [], table, adding=True)
    edited = table.with_header(trt_version, algorithm).with_ranges(ranges)
    if exclude:
        from calib.graph.outline import Tensor, excluded_lines

        dropped = excluded_lines(exclude, [Tensor(name, "") for name in table])
        edited = Table({name: scale for name, scale in edited.items() if name not in dropped}, edited.header)
        if not edited:
            raise CalibError("--exclude matches every tensor, which would leave the table empty. Narrow it.")
    data, losses = converted(table, edited, target)
    write_table(output, data, edited)
    tensors = len(edited)
    if format is Format.json:
        say_json({"from": origin, "to": target, "output": str(output), "tensors": tensors, "losses": losses})
        return
    for loss in losses:
        complain("note", loss)
    say(f"Wrote {output}: {counted(tensors, 'tensor')}, from {origin} to {target}.")


def _default_target(source: Path, origin: str, output: Path) -> str:
    if origin != "tensorrt" and output.exists() and output.samefile(source):
        raise CalibError(
            f"{output} would be overwritten in another format. Add --to {origin} or --to tensorrt."
        )
    suggested = {".json": "json or --to ort-json", ".csv": "csv", ".flatbuffers": "ort-flatbuffers"}
    if hint := suggested.get(output.suffix.lower()):
        raise CalibError(
            f"{output} does not look like the name of a TensorRT calibration cache. Add --to {hint}."
        )
    return "tensorrt"


def _ranges(settings: list[str], table: Table, *, adding: bool) -> dict[str, float]:
    ranges = {}
    for setting in settings:
        name, _, value = setting.rpartition("=")
        try:
            ranges[name] = float(value if name else "")
        except ValueError:
            raise CalibError(f"'{setting}' is not NAME=RANGE. Write it as in: conv1=6.0") from None
        if adding and name in table:
            raise CalibError(f"'{name}' is in the table already. Use --set-range.")
        if not adding and name not in table:
            raise CalibError(f"'{name}' is not in the table.{did_you_mean(name, table)} --add-range adds it.")
    return ranges
