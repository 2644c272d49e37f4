"""`calib export`: a float model and a table become a Q/DQ model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.cli.options import ExcludeLayers, FloatModel
from calib.cli.output import Format, FormatOption, show_result
from calib.text import counted

EXAMPLE = "calib export model.onnx model.cache -o model.int8.onnx"


def command(
    model: FloatModel,
    table: Annotated[Path, Argument(metavar="TABLE", help="The model's calibration table, in any format.")],
    output: Annotated[Path, Option("--output", "-o", help="The Q/DQ model to write.")],
    exclude: ExcludeLayers = None,
    fp16: Annotated[
        bool, Option("--fp16", help="Convert what is not quantized to float16, except inputs and outputs.")
    ] = False,
    precision: Annotated[str, Option(help="The format to quantize to: int8 or fp8.")] = "int8",
    format: FormatOption = Format.text,
) -> None:
    """Write a Q/DQ model with a table's scales. TensorRT 11 needs this instead of a table."""
    from calib.quantize.export import export

    result = export(model, table, output, exclude=exclude or (), fp16=fp16, precision=precision)
    floats = [{"layer": name, "reason": reason} for name, reason in result.float_layers.items()]
    quantized = counted(len(result.int8_layers + result.fp8_layers), "layer")
    layers = {"int8_layers": result.int8_layers, "fp8_layers": result.fp8_layers, "float_layers": floats}
    headline = f"Wrote {output}: {quantized} in {precision.upper()}, {len(floats):,} in float."
    reasons = (f"  {name}: {reason}" for name, reason in result.float_layers.items())
    show_result(format, {"output": str(output), **layers}, headline, *reasons)
