"""The model, and how its Q/DQ version is made."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

FloatModel = Annotated[Path, Argument(metavar="MODEL", help="The float ONNX model.")]
ExcludeLayers = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Keep layers in float, by name, operator or wildcard. Can be repeated."),
]
Fp16 = Annotated[
    bool, Option("--fp16", help="Convert what is not quantized to float16, except inputs and outputs.")
]
Precision = Annotated[str, Option(help="The format to quantize to: int8 or fp8.")]
