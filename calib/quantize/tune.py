"""`tune`: from a float model and samples to the most accurate Q/DQ model found."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from calib.data.batch_stream import BatchStream
from calib.data.model_and_data import model_and_stream
from calib.data.sources import Data
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.findings import Findings
from calib.graph.load import ModelLike
from calib.graph.plugins import Plugins
from calib.judge.evaluation import Evaluation
from calib.judge.gates import Gates
from calib.judge.judge import FAIR, POOR
from calib.judge.rules import DEFAULT_CONFIDENCE, Decode, Labels, Metric, Rules
from calib.outputs import QUANTIZED_MODEL, together
from calib.progress import staged_progress
from calib.quantize.bench import VERDICT_STAGE, Bench, Found, tell_findings
from calib.quantize.float16 import float16_model
from calib.quantize.job import STATISTICS_STAGE, Job
from calib.quantize.plan.exclusions import find_exclusions
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8, NumberFormat, number_format
from calib.quantize.prepare import prepare
from calib.quantize.qdq_model import QdqModel, assemble, runnable
from calib.quantize.result import Outcome, Result
from calib.quantize.search import FLOAT_LAYERS, METHODS_STAGE, Goal
from calib.quantize.sensitivity import sensitivity as rank_layers
from calib.quantize.simulation import layer_rows, simulation
from calib.quantize.tables import TableRule, measured_table
from calib.quantize.targets import Qdq
from calib.runtime.resources import quick_collections, within_threads
from calib.stats.checks import check
from calib.stats.methods.method import METHODS
from calib.table.header import DEFAULT_VERSION
from calib.table.table import TABLE
from calib.table.targets import Feature, Release, requirements

FP16 = "fp16"
# About so many forward passes for each sample.
_PASSES = 8
# More samples to fit on gain nothing measurable.
_SAMPLES_TO_FIT = 512
_STAGES = (STATISTICS_STAGE, METHODS_STAGE, *(step.name for step in (*Qdq.steps, *Qdq.last_steps)))


@within_threads
@quick_collections()
@staged_progress("Tuning", (*_STAGES, FLOAT_LAYERS, VERDICT_STAGE))
def tune(
    model: ModelLike,
    data: BatchStream | Data,
    *,
    export: PathLike | None = None,
    output: PathLike | None = None,
    max_float: int | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    exclude: str | Iterable[str] = (),
    fp16: bool | None = None,
    precision: str = "int8",
    trt_version: str = DEFAULT_VERSION,
    labels: Labels | None = None,
    task: str = "auto",
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Metric | None = None,
    decode: Decode | None = None,
    sensitivity: bool = False,
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
) -> Result:
    """Search for the most accurate Q/DQ model, with the fewest float layers that make it good.

    Args:
        model: The float ONNX model, or a `torch.nn.Module`.
        data: The samples, ideally a few hundred.
        export, output: Where to write the Q/DQ model and the table. Given only one, the other is not made.
        max_float, max_drop, min_agreement, min_cosine, min_sqnr: As for `calibrate`.
        exclude: As for `export`.
        fp16: Whether what is not quantized becomes float16. By default it does if it would otherwise run in FP32,
            which is with FP8 and from TensorRT 11 on, and if that keeps the grade.
        precision: `int8`, `fp8`, or `fp16` for a checked model with no Q/DQ nodes.
        trt_version: The TensorRT that the files are for.
        labels, task, confidence, metric, decode, sensitivity, plugins, device, threads, memory: As for `evaluate`.

    Returns:
        A `Result`, with the Q/DQ `model` and its `verdict`, and the `table` that `calibrate` would give.

    Example:
        images = calib.BatchStream("images/", preprocess="imagenet")
        calib.tune("model.onnx", images).model.write("model.int8.onnx")
    """
    format = None if str(precision).lower() == FP16 else number_format(precision)
    patterns, release = [exclude] if isinstance(exclude, str) else list(exclude), Release.named(trt_version)
    wants_table = output is not None or (export is None and format is not None and release.takes_tables)
    rule = TableRule(exclude=patterns, trt_version=trt_version) if wants_table else None
    gates = Gates(max_drop=max_drop, min_agreement=min_agreement, min_cosine=min_cosine, min_sqnr=min_sqnr)
    job = Job.open(
        *model_and_stream(model, data, plugins),
        labels,
        Rules(task=task, confidence=confidence, metric=metric, decode=decode),
        Goal(gates, max_float),
        outputs=[(export, QUANTIZED_MODEL), (output, TABLE)],
        passes=_PASSES,
        to_fit=_SAMPLES_TO_FIT if format else 0,
        device=device,
        threads=threads,
        memory=memory,
    )
    find_exclusions(job.model, job.model, patterns)
    bench = Bench(job, job.count())

    tuned = table = None
    if export is not None or output is None:
        name = str(export or f"The {str(precision).upper()} model")
        is_typed = format is FP8 or not release.takes_tables
        if fp16 is None and not (is_typed and release.takes(Feature.FLOAT16_SCALES)):
            fp16 = False
        tuned = _quantized(bench, format, patterns, fp16, name) if format else _float16(bench, name)
    if rule:
        table = measured_table(bench, rule, str(output or "The table"))

    outcomes, passed = [], True
    with together():
        for made, path in ((tuned, export), (table, output)):
            if made is not None:
                is_written = path is not None and not made.is_refused
                if path is not None and is_written:
                    (made.model if isinstance(made, _Tuned) else made.table).write(path)
                outcomes.append(replace(made.outcome, path=Path(path) if path and is_written else None))
                # A table that was not asked for is only a by-product.
                is_wanted = path is not None or made is tuned
                passed &= not (is_wanted and (made.is_refused or made.outcome.missed))
    if sensitivity and format and job.stream.count:
        first = tuned.model if tuned else table and table.table
        ranked = rank_layers(job.model, first, job.stream, task=task, decode=decode, device=job.device)
        outcomes[0] = replace(outcomes[0], sensitivity=ranked.to_frame().to_dict("records"))
    findings = Findings([*bench.findings(), *check(bench.statistics, quantized=())])
    tell_findings(findings)
    main = tuned or table
    assert main and main.outcome.evaluation  # noqa: PT018
    evaluation = main.outcome.evaluation
    facts = {
        "export": next((str(each.path) for each in outcomes if each.path and each.kind == "qdq"), None),
        "table": next((str(each.path) for each in outcomes if each.path and each.kind == "cache"), None),
        "drop": evaluation.drop_against_float if evaluation.drop is None else evaluation.drop,
        "met": not main.outcome.missed if gates else None,
        "samples_held_out": len(bench.split.held_out),
        "samples_fitted": bench.split.count - len(bench.split.held_out),
        "table_sqnr_db": table and table.outcome.evaluation and table.outcome.evaluation.sqnr_db,
    }
    return Result(
        model_name=job.model.name,
        outcomes=outcomes,
        gates=gates,
        passed=passed,
        steps=tuned.found.steps if tuned and tuned.found else table.steps if table else (),
        findings=findings,
        skipped=bench.statistics.provenance.skipped,
        table=table.table if table else None,
        model=tuned.model if tuned else None,
        files=[each.path for each in outcomes if each.path],
        facts={**main.facts, **facts},
    )


@dataclass(frozen=True)
class _Tuned:
    model: QdqModel
    outcome: Outcome
    is_refused: bool
    found: Found | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


def _quantized(
    bench: Bench, format: NumberFormat, exclude: list[str], fp16: bool | None, name: str
) -> _Tuned:
    """With `fp16` undecided, float16 is taken if it works and keeps the grade."""
    job, statistics = bench.job, bench.unpadded_statistics()
    prepared = prepare(bench.reference, format, fp16=fp16 is not False)
    target = Qdq(prepared.model, prepared.layers, find_exclusions(job.model, prepared.model, exclude), format)
    # In a floating-point format, clipping buys no precision.
    methods = METHODS if format.is_uniform else ["minmax"]
    tables = {method: statistics.table(method, quantize_head=True) for method in methods}
    _require_a_layer(job.model.name, target.start(tables["minmax"]).plan, format)
    found = bench.search(target, tables)
    model, plan = found.candidate.model, found.candidate.plan

    def judged(in_float16: bool) -> tuple[QdqModel, Evaluation, bool]:
        made = assemble(model, plan, format, bench.reference, tables["minmax"], fp16=in_float16)
        return made, bench.evaluate(runnable(made), found), in_float16

    result = judged(bool(fp16))
    if fp16 is None:
        with suppress(CalibError):
            narrow = judged(True)
            is_as_good = len(job.goal.gates.missed(narrow[1])) <= len(job.goal.gates.missed(result[1]))
            result = narrow if is_as_good and narrow[1].grade == result[1].grade else result
    made, evaluation, fp16 = result
    costs = bench.costs(prepared.model).of_rewritten(model)
    rows = layer_rows(model, plan, plan.float_layers, costs)
    outcome = Outcome(
        name,
        "qdq",
        format.name,
        evaluation,
        layers=[replace(row, precision=FP16) if fp16 and row.reason else row for row in rows],
        tensorrt=requirements(fp8=format is FP8, fp16=fp16) or "It is for TensorRT 8 and later, on the GPU.",
        speed=costs.forecast(plan),
    )
    start = found.trial.lineage[0]
    facts = {
        "method": start.step,
        "method_sqnr_db": start.score.evaluation.sqnr_db,
        "multiplications_added": len(model.ir.graph) - len(prepared.model.ir.graph),
    }
    return _Tuned(made, _with_verdict(bench, outcome), bench.refuses(evaluation), found, facts)


def _float16(bench: Bench, name: str) -> _Tuned:
    model, examples = bench.job.model, bench.reference.examples
    narrowed = float16_model(model, examples, bench.statistics.table("minmax", quantize_head=True))
    evaluation = bench.evaluate(narrowed.model)
    made = QdqModel.of_float16(narrowed, model)
    layers = simulation(model, made, "qdq", name, examples[0]).layers
    outcome = Outcome(name, "qdq", FP16, evaluation, layers=layers, tensorrt="It is for any TensorRT.")
    return _Tuned(made, outcome.judged(bench.job.goal.gates, ""), bench.refuses(evaluation))


def _with_verdict(bench: Bench, outcome: Outcome) -> Outcome:
    assert outcome.evaluation
    more = f"Leave more layers in float with {option('max_float')}, or set {option('precision')} to fp16."
    remedies = {FAIR: more, POOR: "No model is written. " * bench.refuses(outcome.evaluation) + more}
    return outcome.judged(bench.job.goal.gates, remedies.get(outcome.evaluation.grade))


def _require_a_layer(model_name: str, plan: Plan, format: NumberFormat) -> None:
    if not plan.quantized_layers:
        name, reason = next(iter(plan.float_layers.items()))
        remedy = f"Set {option('precision')} to int8, narrow" if format is FP8 else "Narrow"
        raise CalibError(
            f"No layer of {model_name} is left to quantize. For '{name}', {reason}. "
            f"{remedy} {option('exclude')}, or give a reference for any plugin node."
        )
