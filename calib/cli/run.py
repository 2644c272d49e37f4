"""`calib run`: calibrates a model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calib.bundled import demo
from calib.cli.options import (
    DATA_HELP,
    DeviceOptions,
    GateOptions,
    MaxFloat,
    MethodOptions,
    ScaleOptions,
    ScoringOptions,
    Sensitivity,
    StreamOptions,
    with_groups,
)
from calib.cli.output import ReportOption, ResultFormat, ResultFormatOption
from calib.cli.score_summary import finish
from calib.errors import CalibError, notify
from calib.outputs import REPORT, STATISTICS, STRIPPED_MODEL, check_outputs, writing
from calib.table.table import TABLE

EXAMPLE = "calib run ssd.onnx images/list.txt --preset ssd -o CalibrationTableSSD --stats ssd.npz"
_DEPLOYMENT = "DLA and DeepStream"


@with_groups
def command(
    model: Annotated[Path | None, Argument(help="A float ONNX model. Without one, the demo runs.")] = None,
    data: Annotated[list[str] | None, Argument(help=DATA_HELP)] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The table to write. Default: MODEL.cache in this folder.")
    ] = None,
    stats: Annotated[
        Path | None,
        Option(help="Also save the histograms (statistics), for calib table, diff, lint and plot."),
    ] = None,
    from_stats: Annotated[
        Path | None,
        Option(help="Take these statistics, such as merged shards, in place of a pass over the data."),
    ] = None,
    max_float: MaxFloat = None,
    report: ReportOption = None,
    sensitivity: Sensitivity = False,
    format: ResultFormatOption = ResultFormat.text,
    match_tensorrt: Annotated[
        bool, Option("--match-tensorrt", help="Make an entropy table batch by batch, as TensorRT does.")
    ] = False,
    float_model: Annotated[
        Path | None,
        Option(
            help="Convert a Q/DQ model for DLA: write it here without Q/DQ nodes, and put their scales in the table.",
            rich_help_panel=_DEPLOYMENT,
        ),
    ] = None,
    nvinfer: Annotated[
        Path | None,
        Option(help="Write DeepStream's nvinfer settings for this table here.", rich_help_panel=_DEPLOYMENT),
    ] = None,
    *,
    source: StreamOptions,
    choice: MethodOptions,
    scoring: ScoringOptions,
    limits: GateOptions,
    where: DeviceOptions,
    scale: ScaleOptions,
) -> None:
    """Make a TensorRT calibration cache (a table), measure it and repair it. Exits with 1 if it is poor."""
    from calib.data.nvinfer import NVINFER_LINES
    from calib.quantize.calibrate import calibrate

    is_plain_demo = model is None and (source, choice) == (StreamOptions(), MethodOptions())
    if model is None:
        notify("No model was given, so this is the demo: a small CNN and 500 Fashion-MNIST images.")
        model, data = demo().model, [str(demo().images)]
        if not (source.preset or source.preprocess):
            source = replace(source, preset=demo().preprocess)
        if output is None:
            output = _demo_table()
            stats, report = stats or output.with_suffix(".npz"), report or output.with_suffix(".html")
    if not data:
        raise CalibError(f"There is no data to calibrate on. Name it after the model, as in: {EXAMPLE}")
    shard = scale.share()
    if shard[1] == 1:
        output = output or Path(f"{model.stem}.cache")
    elif stats is None:
        raise CalibError("Shards are merged through their statistics, so --shard needs --stats FILE.")
    elif output is None:
        # A shard's table is not written, so it is worth neither a search nor a gate.
        if choice.method in (None, "auto") and choice.percentile is None and choice.p is None:
            choice = replace(choice, method="minmax")
        limits, scoring = GateOptions(), replace(scoring, max_drop=None)
    deployment = [(output, TABLE), (float_model, STRIPPED_MODEL), (nvinfer, NVINFER_LINES)]
    check_outputs([*deployment, (stats, STATISTICS), (report, REPORT)])

    checkpoint = _checkpoint_beside(stats or output)
    result = calibrate(
        model,
        source.open(data, shard=shard),
        output,
        stats=stats,
        from_stats=from_stats,
        match_tensorrt=match_tensorrt,
        max_float=max_float,
        max_drop=scoring.max_drop,
        sensitivity=sensitivity,
        float_model=float_model,
        nvinfer=nvinfer,
        plugins=where.plugin or (),
        scheduler=scale.scheduler,
        checkpoint=checkpoint,
        checkpoint_seconds=scale.checkpoint_seconds,
        resume=scale.resume,
        **choice.arguments(),
        **vars(limits),
        **scoring.arguments(),
        **where.arguments(),
    )
    if checkpoint and from_stats is None:
        checkpoint.unlink(missing_ok=True)
    if is_plain_demo and format is ResultFormat.text:
        from calib.quantize.demo import beside_entropy

        result = replace(result, rows=[*result.rows, *beside_entropy(result, **where.arguments())])
    finish(result, format, report)


def _demo_table() -> Path:
    with writing(folder := Path("calib-demo")):
        folder.mkdir(exist_ok=True)
    return folder / "fashion.cache"


def _checkpoint_beside(path: Path | None) -> Path | None:
    """None for a device or a pipe, such as /dev/stdout, which has no folder to keep one in."""
    if path is None or (path.exists() and not path.is_file()):
        return None
    target = Path(os.path.realpath(path)) if path.is_symlink() else path  # /dev/stdout may lead to a file.
    return target.with_name(f"{target.name}.checkpoint")
