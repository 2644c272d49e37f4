"""`calib eval`: compares quantized models with the float model."""

from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.cli.options import (
    DataArgument,
    DeviceOptions,
    FloatModel,
    GateOptions,
    ScoringOptions,
    StreamOptions,
    with_groups,
)
from calib.cli.output import ReportOption, ResultFormat, ResultFormatOption
from calib.cli.score_summary import finish
from calib.outputs import REPORT, check_outputs

EXAMPLE = "calib eval model.onnx model.cache val/ --preset imagenet --labels val.txt --max-drop 0.01"


class Simulation(str, Enum):
    cache = "cache"
    qdq = "qdq"


@with_groups
def command(
    model: FloatModel,
    quantized: Annotated[Path, Argument(metavar="TABLE_OR_QDQ", help="A table, a Q/DQ model or an engine.")],
    data: DataArgument,
    compare: Annotated[
        list[Path] | None, Option(help="Also evaluate this table, Q/DQ model or engine. Can be repeated.")
    ] = None,
    simulate: Annotated[
        Simulation, Option("--as", help="Simulate a table as a TensorRT 10 cache, or as its Q/DQ export.")
    ] = Simulation.cache,
    float_model: Annotated[
        Path | None, Option(help="The model from calib run --float-model that the first table belongs to.")
    ] = None,
    sensitivity: Annotated[
        bool, Option("--sensitivity", help="Also rank the layers by the error that each one causes.")
    ] = False,
    format: ResultFormatOption = ResultFormat.text,
    p: Annotated[float, Option("--p", help="The power of the Minkowski distance between outputs.")] = 3.0,
    report: ReportOption = None,
    *,
    scoring: ScoringOptions,
    gates: GateOptions,
    source: StreamOptions,
    where: DeviceOptions,
) -> None:
    """Measure a quantized model's accuracy against the float model. Exits with 1 if a gate is missed."""
    from calib.quantize.evaluate import evaluate

    stream, models = source.open(data), [quantized, *(compare or [])]
    check_outputs(
        [(report, REPORT)],
        inputs=chain([model], models, scoring.files, stream.data.validation().source.files),
    )
    result = evaluate(
        model,
        models,
        stream,
        simulate=simulate.value,
        float_model=float_model,
        p=p,
        max_drop=scoring.max_drop,
        sensitivity=sensitivity,
        plugins=where.plugin or (),
        **vars(gates),
        **scoring.arguments(),
        **where.arguments(),
    )
    finish(result, format, report)
