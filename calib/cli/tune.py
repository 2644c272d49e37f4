"""`calib tune`: searches for the most accurate quantized model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from calib.cli.options import (
    DataArgument,
    DeviceOptions,
    ExcludeLayers,
    FloatModel,
    GateOptions,
    MaxFloat,
    ScoringOptions,
    StreamOptions,
    with_groups,
)
from calib.cli.output import ReportOption, ResultFormat, ResultFormatOption
from calib.cli.score_summary import finish
from calib.errors import CalibError
from calib.outputs import QUANTIZED_MODEL, REPORT, check_outputs
from calib.table.header import DEFAULT_VERSION
from calib.table.table import TABLE

EXAMPLE = "calib tune model.onnx images/ --preset imagenet --export model.int8.onnx"


@with_groups
def command(
    model: FloatModel,
    data: DataArgument,
    export: Annotated[Path | None, Option(help="The Q/DQ model to write.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the table that calib run would, too.")
    ] = None,
    max_float: MaxFloat = None,
    exclude: ExcludeLayers = None,
    fp16: Annotated[
        bool | None,
        Option(help="Convert what is not quantized to float16. Default: with FP8, and for TensorRT 11."),
    ] = None,
    precision: Annotated[str, Option(help="int8, fp8, or fp16 for a checked float16 model.")] = "int8",
    trt_version: Annotated[str, Option(help="The TensorRT that the files are for.")] = DEFAULT_VERSION,
    format: ResultFormatOption = ResultFormat.text,
    report: ReportOption = None,
    *,
    scoring: ScoringOptions,
    limits: GateOptions,
    source: StreamOptions,
    where: DeviceOptions,
) -> None:
    """Make the most accurate INT8, FP8 or FP16 model. Exits with 1 if it is poor or misses a gate."""
    from calib.quantize.tune import tune

    if output is None and export is None:
        raise CalibError("No output file was named. Pass --export MODEL.onnx, -o TABLE, or both.")
    check_outputs([(report, REPORT), (output, TABLE), (export, QUANTIZED_MODEL)])
    result = tune(
        model,
        source.open(data),
        export=export,
        output=output,
        max_float=max_float,
        max_drop=scoring.max_drop,
        exclude=exclude or (),
        fp16=fp16,
        precision=precision,
        trt_version=trt_version,
        sensitivity=report is not None,
        plugins=where.plugin or (),
        **vars(limits),
        **scoring.arguments(),
        **where.arguments(),
    )
    finish(result, format, report)
