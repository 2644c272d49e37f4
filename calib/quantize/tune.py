"""`tune`: from a float model and samples to the most accurate Q/DQ model found."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from calib.data.batch_stream import DataLike
from calib.data.model_and_data import model_and_dataset
from calib.errors import CalibError, notify, option
from calib.files import PathLike
from calib.findings import Finding
from calib.graph.load import ModelLike
from calib.graph.plugins import Plugins
from calib.judge.gates import Gates
from calib.judge.judge import GRADES
from calib.judge.rules import DEFAULT_CONFIDENCE, Decode, Labels, Metric, Rules
from calib.outputs import QUANTIZED_MODEL, together
from calib.progress import staged_progress
from calib.quantize.account import tuning_result
from calib.quantize.bench import VERDICT_STAGE, Bench
from calib.quantize.float16 import float16_model
from calib.quantize.job import STATISTICS_STAGE, Job
from calib.quantize.plan.exclusions import find_exclusions
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8, NumberFormat, number_format
from calib.quantize.prepare import prepare
from calib.quantize.product import Found, Product
from calib.quantize.qdq_model import QdqModel, assemble, float32_layers, runnable
from calib.quantize.result import QUANTIZED, LayerRow, Outcome, Result
from calib.quantize.search import FLOAT_LAYERS, METHODS_STAGE, Goal
from calib.quantize.simulation import layer_rows, simulation
from calib.quantize.tables import TableRule, make_table
from calib.quantize.targets import Qdq
from calib.runtime.resources import quick_collections, within_threads
from calib.stats.methods.method import METHODS
from calib.table.header import DEFAULT_VERSION
from calib.table.table import TABLE, Table
from calib.table.targets import Feature, Release, requirements
from calib.text import counted, some

FP16 = "fp16"
# About so many forward passes for each sample.
_PASSES = 8
# More samples to fit on gain nothing measurable.
_SAMPLES_TO_FIT = 256
_STAGES = (STATISTICS_STAGE, METHODS_STAGE, *(step.name for step in (*Qdq.steps, *Qdq.last_steps)))


@within_threads
@quick_collections()
@staged_progress("Tuning", (*_STAGES, FLOAT_LAYERS, VERDICT_STAGE))
def tune(
    model: ModelLike,
    data: DataLike,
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
    wants_model = export is not None or output is None
    wants_table = output is not None or (export is None and format is not None and release.takes_tables)
    rule = TableRule(exclude=patterns, trt_version=trt_version) if wants_table else None
    gates = Gates(max_drop=max_drop, min_agreement=min_agreement, min_cosine=min_cosine, min_sqnr=min_sqnr)
    job = Job.open(
        *model_and_dataset(model, data, plugins),
        labels,
        Rules(task=task, confidence=confidence, metric=metric, decode=decode),
        Goal(gates, max_float),
        outputs=[(export, QUANTIZED_MODEL), (output, TABLE)],
        passes=_PASSES,
        to_fit=_SAMPLES_TO_FIT if format and wants_model else 0,
        device=device,
        threads=threads,
        memory=memory,
    )
    find_exclusions(job.model, job.model, patterns)  # Refuses a wrong pattern.
    bench = Bench(job, job.count())

    tuned, name = None, str(export or f"The {str(precision).upper()} model")
    if wants_model and format:
        tuned = _quantized(bench, format, patterns, _float16_wanted(fp16, format, release), name)
    elif wants_model:
        tuned = _float16(bench, name)
    table = make_table(bench, rule, str(output or "The table")) if rule else None
    if tuned and table:
        table = _beside_a_model(table, is_wanted=output is not None)
    with together():
        tuned, table = tuned and tuned.written(export), table and table.written(output)
    if sensitivity and job.dataset.count:
        if tuned:
            tuned = tuned.with_sensitivity(job)
        elif table:
            table = table.with_sensitivity(job)
    # A table that was not asked for is only a by-product.
    wanted = [each for each in (tuned, table if output else None) if each]
    return tuning_result(bench, tuned, table, passed=all(each.passed for each in wanted))


def _beside_a_model(table: Product[Table], *, is_wanted: bool) -> Product[Table]:
    """The remedy for a table is the Q/DQ model, which the user now has. Only that one's verdict ends the summary."""
    if not (verdict := table.outcome.verdict) or not verdict.remedy:
        return table
    remedy = "Use the Q/DQ model instead."
    refusal = Finding("table-refused", "warning", None, f"{verdict.headline} It is not written.", remedy)
    return replace(
        table,
        outcome=replace(table.outcome, verdict=replace(verdict, remedy=remedy)),
        findings=[*table.findings, refusal] if is_wanted and table.is_refused else table.findings,
    )


def _float16_wanted(fp16: bool | None, format: NumberFormat, release: Release) -> bool | None:
    """None leaves it to a trial. That is where the builder has no FP16 flag, and so would run the rest in FP32."""
    is_typed = format is FP8 or not release.takes_tables
    return False if fp16 is None and not (is_typed and release.takes(Feature.FLOAT16_SCALES)) else fp16


def _quantized(
    bench: Bench, format: NumberFormat, exclude: list[str], fp16: bool | None, name: str
) -> Product[QdqModel]:
    """With `fp16` undecided, float16 is taken if it works and does as well."""
    job, statistics = bench.job, bench.unpadded_statistics()
    prepared = prepare(bench.reference, format, fp16=fp16 is not False)
    target = Qdq(prepared.model, prepared.layers, find_exclusions(job.model, prepared.model, exclude), format)
    # In a floating-point format, clipping buys no precision.
    methods = METHODS if format.is_uniform else ["minmax"]
    tables = {method: statistics.table(method, quantize_head=True) for method in methods}
    _require_a_layer(job.model.name, target.start(tables["minmax"]).plan, format)
    found = bench.search(target, tables)

    product = _assembled(bench, target, found, tables["minmax"], name, fp16=bool(fp16))
    if fp16 is None:
        try:
            narrow = _assembled(bench, target, found, tables["minmax"], name, fp16=True)
        except CalibError as error:
            notify(f"What is not quantized stays in float32. {error}")
            return product
        if _rank(narrow) <= _rank(product):
            return narrow
        notify("What is not quantized stays in float32, because in float16 the model loses too much.")
    return product


def _assembled(
    bench: Bench, target: Qdq, found: Found, peaks: Mapping[str, float], name: str, *, fp16: bool
) -> Product[QdqModel]:
    """What the search found, as the model that will be written. That is what gets the verdict."""
    model, plan, format = found.candidate.model, found.candidate.plan, target.format
    made = assemble(model, plan, format, bench.reference, peaks, fp16=fp16)
    costs = bench.costs(target.model).of_rewritten(model)
    needs = requirements(fp8=format is FP8, fp16=fp16) or "It is for TensorRT 8 and later, on the GPU."
    outcome = Outcome(
        name,
        "qdq",
        format.name,
        bench.evaluate(runnable(made), found),
        layers=[_as_written(row, made) for row in layer_rows(model, plan, plan.float_layers, costs)],
        tensorrt=needs + _of_float32(made),
        speed=costs.forecast(plan),
    )
    remedy = f"Leave more layers in float with {option('max_float')}, or set {option('precision')} to fp16."
    return bench.judged(made, outcome, remedy, found)


def _float16(bench: Bench, name: str) -> Product[QdqModel]:
    model, examples = bench.job.model, bench.reference.examples
    narrowed = float16_model(model, examples, bench.statistics.table("minmax", quantize_head=True))
    made = QdqModel.of_float16(narrowed, model)
    outcome = Outcome(
        name,
        "qdq",
        FP16,
        bench.evaluate(narrowed.model),
        layers=simulation(model, made, "qdq", name, examples[0]).layers,
        tensorrt="It is for any TensorRT." + _of_float32(made),
    )
    return bench.judged(made, outcome, "Keep the model in float32.")


def _as_written(row: LayerRow, made: QdqModel) -> LayerRow:
    kept = float32_layers(made)
    return (
        row
        if kept is None or row.precision in QUANTIZED or row.name in kept
        else replace(row, precision=FP16)
    )


def _of_float32(made: QdqModel) -> str:
    """A sentence to append, if float16 had to leave layers out."""
    names = list(float32_layers(made) or ())
    return f" It keeps {counted(len(names), 'layer')} in float32: {some(names, 3)}." if names else ""


def _rank(product: Product[QdqModel]) -> tuple[int, int]:
    """The lower the better."""
    assert product.outcome.verdict is not None
    return len(product.outcome.missed), GRADES.index(product.outcome.verdict.grade)


def _require_a_layer(model_name: str, plan: Plan, format: NumberFormat) -> None:
    if not plan.quantized_layers:
        name, reason = next(iter(plan.float_layers.items()))
        remedy = f"Set {option('precision')} to int8, narrow" if format is FP8 else "Narrow"
        raise CalibError(
            f"No layer of {model_name} is left to quantize. For '{name}', {reason}. "
            f"{remedy} {option('exclude')}, or give a reference for any plugin node."
        )
