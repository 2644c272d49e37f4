"""`tune`: from a float model and samples to the most accurate quantized model found."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from calib.data.batch_stream import BatchStream
from calib.data.model_and_data import model_and_stream
from calib.data.sources import Data
from calib.errors import CalibError, notify, warn
from calib.graph.load import ModelLike
from calib.graph.model import Model
from calib.graph.patterns.head import head_of
from calib.graph.patterns.layers import find_layers
from calib.graph.plugins import Plugins
from calib.judge.detection.layout import Decode
from calib.judge.rules import DEFAULT_CONFIDENCE, Labels, Metric, Rules, labelled
from calib.progress import begin_stage, staged_progress
from calib.quantize.plan.exclusions import find_exclusions
from calib.quantize.plan.placement import place
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8, NumberFormat, number_format
from calib.quantize.prepare import Prepared, prepare
from calib.quantize.qdq_model import assemble, runnable
from calib.quantize.reference import Reference
from calib.quantize.search import FLOAT_LAYERS, Search, Step
from calib.quantize.sensitivity import count_macs
from calib.quantize.steps.algorithm import Context
from calib.quantize.steps.histograms import statistics_of
from calib.quantize.steps.validation import Score, Validation
from calib.quantize.tuned_table import tuned_table
from calib.quantize.tuning import Tuning
from calib.runtime.blas import within_threads
from calib.runtime.choice import choose_device
from calib.runtime.dataset import Dataset, shuffled
from calib.runtime.device import Device
from calib.runtime.resources import quick_collections
from calib.runtime.workload import Workload
from calib.stats.concerns import FEW_SAMPLES
from calib.stats.methods.method import METHODS
from calib.table.table import Table
from calib.table.targets import requirements
from calib.text import counted, some

_FEWEST_SAMPLES = 4
# About so many forward passes for each sample.
_PASSES = 8
_ENOUGH_HELD_OUT = 48
_EXAMPLES = 3
_SHARES_OF_TIME = {
    "statistics": 16,
    "plain methods": 9,
    "equalization": 11,
    "smoothing": 7,
    "ranges": 10,
    FLOAT_LAYERS: 4,
    "weights": 35,
    "table": 8,
}


@within_threads
@quick_collections()
@staged_progress("Tuning", _SHARES_OF_TIME)
def tune(
    model: ModelLike,
    data: BatchStream | Data,
    *,
    max_float: int | None = None,
    max_drop: float | None = None,
    exclude: str | Iterable[str] = (),
    fp16: bool = False,
    precision: str = "int8",
    labels: Labels | None = None,
    task: str = "auto",
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Metric | None = None,
    decode: Decode | None = None,
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
) -> Tuning:
    """Search for the most accurate Q/DQ model and table. Each step is validated on held-out samples.

    Args:
        model: The float ONNX model, or a `torch.nn.Module`.
        data: The samples, ideally a few hundred. A fifth of a small set is held out and a tenth of a large one, or
            half with `max_drop`.
        max_float: How many layers may stay in float. The default is none, or as many as `max_drop` needs.
        max_drop: The accuracy that may be lost, as a fraction. With no labels it is the share of answers that change.
        exclude, fp16, precision: As for `export`.
        labels, task, confidence, metric, decode, plugins, device, threads, memory: As for `evaluate`.

    Returns:
        A `Tuning`, with the Q/DQ `model`, a `table` for the float model, their `sqnr_db`, and the search's figures
        in `to_dict()`.

    Example:
        images = calib.BatchStream("images/", preprocess="imagenet")
        calib.tune("model.onnx", images, max_float=5).model.write("model.int8.onnx")
    """
    _check_limits(max_float, max_drop)
    format = number_format(precision)
    original, stream = model_and_stream(model, data, plugins)
    stream, rules = labelled(
        original, stream, labels, Rules(task=task, confidence=confidence, metric=metric, decode=decode)
    )
    chosen = choose_device(device, threads, memory, Workload(original, stream, _PASSES))
    held_out, fitting = _split(chosen, original, stream, for_drop=max_drop is not None)
    prepared = prepare(Reference(original, fitting.examples(_EXAMPLES)), format, fp16=fp16)
    exclusions = find_exclusions(original, prepared.model, exclude)
    validation = Validation(chosen, original, held_out, rules)
    if head_of(prepared.model.ir.graph):
        notify("The head stays in float, because 8 bits would round this detector's scores away.")
    if set(validation.sqnr.tensors) != set(original.outputs):
        where = some(validation.sqnr.tensors, 3)
        notify(f"SQNR is measured at {where}, where it is a better guide than at the model's outputs.")
    context = Context(chosen, fitting, validation.objective, validation)

    begin_stage("statistics")
    statistics = statistics_of(original, chosen, fitting)
    tables = {method: statistics.table(method, quantize_head=True) for method in METHODS}
    begin_stage("plain methods")
    search = Search(prepared, context, max_drop)
    # In a floating-point format, clipping buys no precision.
    methods = METHODS if format.is_uniform else ["minmax"]
    plain = search.best_plain(
        {each: place(prepared.model, prepared.layers, tables[each], exclusions, format) for each in methods}
    )
    _check_start(original, plain, format, max_drop, has_labels=labels is not None)
    final = search.improved(plain, max_float)

    plan = final.candidate.plan
    quantized = assemble(final.candidate.model, plan, format, prepared.reference, tables["minmax"], fp16=fp16)
    score = validation.score(runnable(quantized)) if fp16 else final.score
    begin_stage("table")
    start = tables[final.lineage[0].name if format.is_uniform else "mse"]
    table, table_score = tuned_table(prepared, start, plan, exclusions, statistics, context)
    if needs := requirements(fp8=format is FP8, fp16=fp16):
        notify(needs, expected=True)
    validation.tidy()
    figures = {
        **score.figures,
        "met": None if max_drop is None else score.meets(max_drop),
        "precision": format.name,
        "samples_fitted": fitting.samples,
        "samples_held_out": held_out.samples,
        "method": final.lineage[0].name,
        "method_sqnr_db": final.lineage[0].score.sqnr_db,
        "table_sqnr_db": table_score.sqnr_db,
        "multiplications_added": len(final.candidate.model.ir.graph) - len(prepared.model.ir.graph),
        **_float_figures(prepared, plan, table, context),
        "steps": _step_figures(search.trials, final, format),
    }
    return Tuning(table, quantized, figures, [sample for batch in held_out for sample in batch.samples])


def _check_limits(max_float: int | None, max_drop: float | None) -> None:
    if max_float is not None and not (isinstance(max_float, Integral) and max_float >= 0):
        raise CalibError(f"max_float is {max_float!r}. Give a number of layers, 0 or more.")
    if max_drop is not None and not max_drop >= 0:
        raise CalibError(f"max_drop is {max_drop!r}. Give a fraction, such as 0.01 for one point.")


def _split(device: Device, model: Model, stream: BatchStream, *, for_drop: bool) -> tuple[Dataset, Dataset]:
    """Samples to validate on, and samples to fit to. An accuracy needs more of the first than an SQNR does."""
    samples = shuffled(list(stream.samples()))
    if len(samples) < _FEWEST_SAMPLES:
        raise CalibError(
            f"{stream.source.name} has {counted(len(samples), 'sample')}, which is too few to fit on some and validate "
            "on others. Give a few hundred."
        )
    if len(samples) < FEW_SAMPLES:
        warn(
            f"Only {len(samples)} samples are given to fit and validate on. A few hundred give a better model."
        )
    fifth = -(-len(samples) // 5)
    count = min(len(samples) // 2, 2000) if for_drop else min(fifth, max(_ENOUGH_HELD_OUT, fifth // 2), 256)
    # The held-out samples are read most often, so they have the first claim on the memory.
    held_out = Dataset(device, model, stream, samples[:count], device.memory.samples)
    return held_out, Dataset(device, model, stream, samples[count:], device.memory.samples - held_out.bytes)


def _check_start(
    model: Model, plain: Step, format: NumberFormat, max_drop: float | None, *, has_labels: bool
) -> None:
    if not plain.candidate.plan.quantized_layers:
        name, reason = next(iter(plain.candidate.plan.float_layers.items()))
        remedy = "Pass --precision int8, narrow --exclude" if format is FP8 else "Narrow --exclude"
        raise CalibError(
            f"No layer of {model.name} is left to quantize. For '{name}', {reason}. {remedy}, or pass --plugin."
        )
    if max_drop is not None and plain.score.figures["drop"] is None:
        raise CalibError(
            f"--max-drop has nothing to measure, because the outputs of {model.name} hold no classes or detections. "
            "Check the preprocessing, pass --task or --metric, or use --max-float."
        )
    if max_drop is not None and has_labels and plain.score.evaluation.drop is None:
        raise CalibError(
            f"The outputs of {model.name} cannot be scored against these labels. Check the labels and --task."
        )


def _step_figures(
    trials: Sequence[tuple[str, Score]], final: Step, format: NumberFormat
) -> list[dict[str, Any]]:
    """A table holds only INT8 ranges for the user's own weights, and can leave a layer in float."""
    in_table = (*METHODS, FLOAT_LAYERS) if format.is_uniform else (FLOAT_LAYERS,)
    return [
        {
            "step": name,
            **score.figures,
            "kept": any(step.score is score for step in final.lineage),
            "needs_qdq": name not in in_table,
        }
        for name, score in trials
    ]


def _float_figures(prepared: Prepared, plan: Plan, table: Table, context: Context) -> dict[str, Any]:
    macs = count_macs(context.device, prepared.model, prepared.layers, context.data[0])
    shares = {name: macs[name] / (sum(macs.values()) or 1) for name in plan.float_layers}
    by_table = place(prepared.model, find_layers(prepared.model.ir.graph), table).float_layers
    return {
        "float_layers": [
            {"layer": name, "reason": reason, "macs_share": shares[name], "needs_qdq": name not in by_table}
            for name, reason in plan.float_layers.items()
        ],
        "float_macs_share": sum(shares.values()),
    }
