"""`calib eval`: compares quantized models with the float model."""

from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from calib.cli.guard import check_output
from calib.cli.invocation import Invocation
from calib.cli.next_steps import NextSteps, verdict_json
from calib.cli.options.data import DataArgument, StreamOptions
from calib.cli.options.device import DeviceOptions
from calib.cli.options.groups import with_groups
from calib.cli.options.qdq import FloatModel
from calib.cli.options.scoring import GateOptions, ScoringOptions
from calib.cli.output import Format, FormatOption, ReportOption
from calib.cli.score_summary import eval_summary, finish
from calib.errors import CalibError, notify
from calib.files import check_writable
from calib.judge.gates import Figures, Gates
from calib.judge.verdict import best_of, verdict_on
from calib.usercode import files_behind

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
    format: FormatOption = Format.text,
    p: Annotated[float, Option("--p", help="The power of the Minkowski distance between outputs.")] = 3.0,
    report: ReportOption = None,
    *,
    context: Context,
    scoring: ScoringOptions,
    limits: GateOptions,
    source: StreamOptions,
    where: DeviceOptions,
) -> None:
    """Measure a quantized model's accuracy against the float model. Exits with 1 if a limit is missed."""
    from calib.graph.load import load_model
    from calib.quantize.evaluate import evaluate
    from calib.quantize.sensitivity import sensitivity as rank_layers
    from calib.runtime.engine import is_engine

    gates, choices, others = limits.gates(scoring.max_drop), scoring.arguments(), compare or []
    stream, loaded = source.open(data).validation(), load_model(model, where.plugin or ())
    if sensitivity and stream.count is None:
        raise CalibError("--sensitivity reads the data twice, so it cannot use a pipe. Save it to a file.")
    if sensitivity and is_engine(quantized):
        raise CalibError(
            f"{quantized} is an engine, whose layers cannot be run alone. Give its table or Q/DQ model."
        )
    if sensitivity and float_model:
        raise CalibError("--sensitivity cannot be used with --float-model. Leave one out.")
    base = load_model(float_model, where.plugin or ()) if float_model else None
    if report:
        weights = *loaded.weight_files, *(base.weight_files if base else ())
        code = files_behind(float_model, source.preprocess, *(where.plugin or ()))
        check_writable(report, inputs=chain([model], weights, code, scoring.files, stream.source.files))
        check_output(report, quantized, *others)
    options = choices | where.arguments()
    result = evaluate(
        loaded, [quantized, *others], stream, simulate=simulate.value, float_model=base, p=p, **options
    )
    figures, given = result.to_dict(), Invocation(context)
    if sensitivity:
        reading = {key: choices[key] for key in ("task", "decode")}
        ranked = rank_layers(loaded, quantized, stream, **reading, **where.arguments())
        figures["sensitivity"] = ranked.to_frame().to_dict("records")
    figures |= _ending(figures["results"], gates, NextSteps(given, loaded, stream))
    layers = figures.get("sensitivity", ())
    if report:
        from calib.report.evaluation import write_evaluation_report

        again = given.command("eval", [str(quantized)], given.parameters)
        write_evaluation_report(report, result._outcomes, model.name, again, figures, layers)
        notify(f"Wrote the report {report}.", expected=True)
    finish(figures, eval_summary(figures["results"], layers), format)


def _ending(results: list[Figures], gates: Gates, steps: NextSteps) -> Figures:
    """The gates that any model missed, and the verdict on the best model."""
    missed = [gates.missed(each) for each in results]
    verdicts = [verdict_on(each, misses_a_gate=bool(own)) for each, own in zip(results, missed, strict=True)]
    best = best_of(results, verdicts)
    others = " ".join(each.headline for place, each in enumerate(verdicts) if place != best)
    ranking = others and f" It is the most accurate of the {len(results)} models. {others}"
    verdict = verdict_json(verdicts[best], steps.after_eval(verdicts[best], results[best]), ranking)
    return {"missed": list(chain(*missed)), "verdict": verdict}
