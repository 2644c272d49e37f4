"""`calib tune`: searches for the most accurate quantized model."""

import math
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from calib.cli.options.data import DataArgument, StreamOptions
from calib.cli.options.device import DeviceOptions
from calib.cli.options.groups import with_groups
from calib.cli.options.qdq import ExcludeLayers, FloatModel, Fp16, Precision
from calib.cli.options.scoring import GateOptions, ScoringOptions
from calib.cli.output import ReportOption, ResultFormat, ResultFormatOption
from calib.cli.score_summary import finish
from calib.errors import CalibError
from calib.files import check_writable
from calib.table.header import DEFAULT_VERSION, make_header
from calib.usercode import files_behind

EXAMPLE = "calib tune model.onnx images/ --preset imagenet -o model.cache --export model.int8.onnx"


@with_groups
def command(
    model: FloatModel,
    data: DataArgument,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a calibration cache, for TensorRT 10 and DLA.")
    ] = None,
    export: Annotated[Path | None, Option(help="Write a Q/DQ model, which is the most accurate.")] = None,
    max_float: Annotated[
        int | None,
        Option(
            min=0, help="Leave up to this many layers in float. Default: 0, or as many as --max-drop needs."
        ),
    ] = None,
    exclude: ExcludeLayers = None,
    fp16: Fp16 = False,
    precision: Precision = "int8",
    trt_version: Annotated[
        str, Option(help="The TensorRT version for the table's header.")
    ] = DEFAULT_VERSION,
    format: ResultFormatOption = ResultFormat.text,
    report: ReportOption = None,
    *,
    context: Context,
    scoring: ScoringOptions,
    limits: GateOptions,
    source: StreamOptions,
    where: DeviceOptions,
) -> None:
    """Tune ranges and weights for the most accurate INT8 or FP8 model. Exits with 1 if a limit is missed."""
    from calib.graph.load import load_model
    from calib.judge.rules import Rules, labelled
    from calib.quantize.result import Outcome, Result, StepRow
    from calib.quantize.scorer import Scorer
    from calib.quantize.simulation import simulation
    from calib.quantize.tune import tune
    from calib.runtime.dataset import Dataset
    from calib.runtime.device import Device
    from calib.runtime.resources import return_freed_memory

    if output is None and export is None:
        raise CalibError("No output file was named. Pass -o TABLE, --export MODEL.onnx, or both.")
    make_header(trt_version)
    gates, choices = limits.gates(scoring.max_drop), scoring.arguments()
    stream = source.open(data)
    loaded = load_model(model, where.plugin or ())
    code = files_behind(source.preprocess, *(where.plugin or ()))
    read = chain([model], loaded.weight_files, code, scoring.files, stream.source.files)
    check_writable(output, export, report, inputs=read)
    options = choices | where.arguments()
    options.update(max_float=max_float, max_drop=scoring.max_drop)
    result = tune(loaded, stream, exclude=exclude or (), fp16=fp16, precision=precision, **options)
    return_freed_memory()  # The search's other candidates hold a copy of the weights each.
    if export:
        result.model.write(export)
    if output:
        result.table.with_header(trt_version).write(output)
    written = [(path, each) for path, each in ((export, result.model), (output, result.table)) if path]
    labels, device = choices.pop("labels"), Device(where.threads or 1)
    stream, rules = labelled(loaded, stream, labels, Rules(**choices))
    scorer = Scorer(device, loaded, Dataset(device, loaded, stream, result._held_out, 0), rules)
    made = [simulation(loaded, each, "cache", str(path)) for path, each in written]
    evaluations = scorer.evaluate([each.model for each in made], detailed=True)
    outcomes = [
        Outcome(str(path), each.mode, each.precision, evaluation, layers=each.layers, path=path).judged(gates)
        for (path, _), each, evaluation in zip(written, made, evaluations, strict=True)
    ]
    facts = {"table": output and str(output), "export": export and str(export), **result.to_dict()}
    steps = [StepRow(each["step"], each["sqnr_db"], math.nan, each["kept"]) for each in facts["steps"]]
    finish(
        Result(
            model_name=loaded.name, outcomes=outcomes, passed=not outcomes[0].missed, steps=steps, facts=facts
        ),
        format,
    )
