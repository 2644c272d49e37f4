"""`calib run`: calibrates a model."""

import os
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from calib.bundled import demo
from calib.cli.options.data import DATA_HELP, StreamOptions
from calib.cli.options.deployment import DeploymentOptions
from calib.cli.options.device import DeviceOptions, ScaleOptions
from calib.cli.options.groups import with_groups
from calib.cli.options.method import MethodOptions
from calib.cli.output import Format, FormatOption, ReportOption
from calib.errors import CalibError, notify
from calib.files import check_writable, writing
from calib.usercode import files_behind
from calib.wildcards import matching

EXAMPLE = "calib run ssd.onnx images/list.txt --preset ssd -o CalibrationTableSSD --stats ssd.npz"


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
    report: ReportOption = None,
    sensitivity: Annotated[
        bool,
        Option("--sensitivity", help="In the report, rank the layers by the error that each one causes."),
    ] = False,
    format: FormatOption = Format.text,
    match_tensorrt: Annotated[
        bool, Option("--match-tensorrt", help="Build the histograms batch by batch, as TensorRT does.")
    ] = False,
    *,
    context: Context,
    source: StreamOptions,
    choice: MethodOptions,
    where: DeviceOptions,
    scale: ScaleOptions,
    deployment: DeploymentOptions,
) -> None:
    """Calibrate a model on your data, and write a TensorRT calibration cache (a table)."""
    import calib
    from calib.cli.invocation import Invocation
    from calib.cli.summary import summarise
    from calib.graph.load import load_model
    from calib.quantize.parser_lines import completed
    from calib.report.calibration import Calibration
    from calib.runtime.choice import choose_device
    from calib.runtime.workload import Workload
    from calib.stats.methods.method import Method
    from calib.table.table import Table

    defaults = None, None, StreamOptions(), MethodOptions(), Format.text
    is_plain_demo = (model, output, source, choice, format) == defaults
    if model is None:
        notify("No model was given, so this is the demo: a small CNN and 500 Fashion-MNIST images.")
        model, data = demo().model, [str(demo().images)]
        if not (source.preset or source.preprocess):
            source = replace(source, preset=demo().preprocess)
            context.params["preset"] = source.preset  # The suggested commands need it too.
        if output is None:
            output = _demo_table()
            stats, report = stats or output.with_suffix(".npz"), report or output.with_suffix(".html")
    if not data:
        raise CalibError(f"There is no data to calibrate on. Name it after the model, as in: {EXAMPLE}")

    # Check everything that can be checked before the long pass over the data.
    plain = _plain_method(choice, match_tensorrt)
    method, shard = plain.checked(), scale.share()
    if shard[1] > 1 and stats is None:
        raise CalibError("Shards are merged through their statistics, so --shard needs --stats FILE.")
    if output is None and shard[1] == 1:
        output = Path(f"{model.stem}.cache")
    stream = source.open(data, shard=shard)
    if sensitivity and (report is None or stream.count is None):
        raise CalibError(
            "--sensitivity needs --report, and data that can be read twice, which a pipe cannot."
        )
    others = files_behind(source.preprocess, *(where.plugin or ()))
    checkpoint = _checkpoint_beside(stats or output)
    outputs = output, stats, report, checkpoint, *deployment.outputs(output)
    check_writable(*outputs, inputs=chain((model, *others), stream.source.files))
    loaded = load_model(model, where.plugin or ())
    check_writable(*outputs, inputs=loaded.weight_files)
    if stripped := deployment.stripped(loaded):
        loaded = stripped.model
    nvinfer_text = deployment.nvinfer_text(loaded, source, output)
    matching(choice.exclude or (), loaded.operators)

    if choice.is_auto:
        from calib.quantize.measured_table import SAMPLES, Sampling, measure_on

        stream = sampling = Sampling(stream)
    statistics = calib.collect(
        loaded,
        stream,
        match_tensorrt=match_tensorrt,
        **where.arguments(),
        scheduler=scale.scheduler,
        checkpoint=checkpoint,
        checkpoint_seconds=scale.checkpoint_seconds,
        resume=scale.resume,
    )
    if stats:
        statistics.write(stats)
    table, measured = plain.table(statistics), None
    if choice.is_auto:
        workload = Workload(loaded, stream.for_inputs(loaded.inputs), passes=12, samples=SAMPLES)
        device = choose_device(**where.arguments(), workload=workload)
        measured = measure_on(loaded, sampling, statistics, list(table), device)
        table, method = Table(measured.scales, table.header), Method(measured.method)
    given = Invocation(context)
    inputs = given.inputs(deployment.float_model or model, data, statistics.samples)
    if inputs and stream.count and stream.count == stream.source.count:
        inputs = replace(inputs, limits=())  # They left nothing out, so there is no more data to suggest.
    commands = given.commands(output, stats, inputs)
    if stripped:
        # The Q/DQ scales replace most of the ranges, so what auto measured does not describe the result.
        table, measured = stripped.table(table), measured and replace(measured, scores={})
        # A suggested command must not go back to entropy's ranges.
        commands = replace(commands, method_flags=("--method", "auto"))
    run = Calibration(statistics, table, method, commands, measured)
    if report:
        from calib.report.run import write_run_report

        costs = calib.sensitivity(loaded, table, stream, **where.arguments()) if sensitivity else None
        write_run_report(report, run, costs.to_frame().to_dict("records") if costs else ())
    deployment.write(loaded, nvinfer_text)
    if output:
        completed(table, loaded).write(output)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    summarise(
        run, {"table": output, "statistics": stats, "report": report}, format, stream.source.passed_over
    )
    if is_plain_demo and stats:
        from calib.cli.demo import show_what_entropy_loses

        show_what_entropy_loses(statistics, table, stats, where.arguments())


def _plain_method(choice: MethodOptions, match_tensorrt: bool) -> MethodOptions:
    """With --method auto, a minmax table still decides which tensors get scales, and the header."""
    if not choice.is_auto:
        return choice
    given = {"--match-tensorrt": match_tensorrt or None, "--percentile": choice.percentile, "--p": choice.p}
    if flag := next((flag for flag, value in given.items() if value is not None), None):
        raise CalibError(f"--method auto chooses its own ranges, so it cannot be used with {flag}.")
    return replace(choice, method="minmax")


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
