"""`calib tune`: searches for the most accurate quantized model."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from calib.cli.invocation import Invocation
from calib.cli.next_steps import NextSteps, suits_a_table, verdict_json
from calib.cli.options.data import DataArgument, StreamOptions
from calib.cli.options.device import DeviceOptions
from calib.cli.options.groups import with_groups
from calib.cli.options.qdq import ExcludeLayers, FloatModel, Fp16, Precision
from calib.cli.options.scoring import GateOptions, ScoringOptions
from calib.cli.output import Format, FormatOption, ReportOption
from calib.cli.score_summary import finish, tune_summary
from calib.errors import CalibError, notify, warn
from calib.files import check_writable
from calib.judge.gates import Figures, Gates, drop_of, is_all_float
from calib.judge.verdict import POOR, verdict_on
from calib.table.header import DEFAULT_VERSION, make_header
from calib.usercode import files_behind

if TYPE_CHECKING:
    from calib.quantize.side_by_side import Outcome
    from calib.quantize.tuning import Tuning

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
    format: FormatOption = Format.text,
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
    from calib.quantize.sensitivity import sensitivity
    from calib.quantize.tune import tune
    from calib.runtime.resources import return_freed_memory

    if output is None and export is None:
        raise CalibError("No output file was named. Pass -o TABLE, --export MODEL.onnx, or both.")
    make_header(trt_version)
    gates, choices = limits.gates(), scoring.arguments()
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
    figures = {"table": output and str(output), "export": export and str(export), **result.to_dict()}
    written = [(str(path), each) for path, each in ((export, result.model), (output, result.table)) if path]
    steps = NextSteps(given := Invocation(context), loaded, stream)
    outcomes = _evaluate(result, written, steps, choices, where)
    if output and (verdict := verdict_on(outcomes[-1].figures)).grade == POOR:
        warn(f"{verdict.headline} {verdict.evidence} Only a Q/DQ model can hold most of what tune gains.")
    figures |= _ending(outcomes[0].figures, gates, steps)
    if output and export and not is_all_float(outcomes[-1].figures):
        for line in _missed(outcomes[-1].figures, gates, scoring.max_drop):
            warn(f"{line} The exit code is for {export} alone.")
    if report:
        from calib.report.evaluation import write_evaluation_report

        layers = []
        if stream.count and figures["precision"] == "int8":
            reading = {key: choices[key] for key in ("task", "decode")}
            ranked = sensitivity(loaded, result.table, stream, **reading, **where.arguments())
            layers = ranked.to_frame().to_dict("records")
        again, tuning = given.command("tune", (), given.parameters), figures | {"has_table": bool(output)}
        write_evaluation_report(report, outcomes, model.name, again, figures, layers, tuning)
        notify(f"Wrote the report {report}.", expected=True)
    has_table = output is not None or (figures["precision"] == "int8" and suits_a_table(loaded))
    finish(figures, tune_summary(figures, has_table, fp16), format)


def _evaluate(
    tuning: "Tuning", written: list[tuple[str, Any]], steps: NextSteps, choices: Figures, where: DeviceOptions
) -> Sequence["Outcome"]:
    """Measures the files that were written, on the samples that tune held out."""
    from calib.judge.rules import Rules, labelled
    from calib.quantize.side_by_side import side_by_side
    from calib.runtime.choice import choose_device
    from calib.runtime.workload import Workload

    rules = Rules(**{key: value for key, value in choices.items() if key != "labels"})
    stream, rules = labelled(steps.model, steps.stream, choices["labels"], rules)
    workload = Workload(steps.model, stream, 1 + len(written), len(tuning._held_out))
    device = choose_device(**where.arguments(), workload=workload)
    return side_by_side(steps.model, written, stream, rules, device, samples=tuning._held_out)


def _missed(measured: Figures, gates: Gates, max_drop: float | None) -> list[str]:
    return gates.missed(measured) + Gates(max_drop=max_drop).missed({**measured, "drop": drop_of(measured)})


def _ending(measured: Figures, gates: Gates, steps: NextSteps) -> Figures:
    """The gates that the result missed, and the verdict on it."""
    missed = _missed(measured, gates, steps.given["max_drop"])
    verdict = verdict_on(measured, misses_a_gate=bool(missed))
    return {"missed": missed, "verdict": verdict_json(verdict, steps.after_tune(verdict, measured))}
