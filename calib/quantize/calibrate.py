"""`calibrate`: from a float model and samples to a calibration table that has been measured."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.data.batch_stream import BatchStream
from calib.data.model_and_data import model_and_stream
from calib.data.nvinfer import NVINFER_LINES, nvinfer_lines
from calib.data.sources import Data
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.findings import Findings
from calib.graph.load import ModelLike
from calib.graph.outline import excluded_lines
from calib.graph.patterns.fusion import outline
from calib.graph.patterns.layers import find_layers
from calib.graph.plugins import Plugins
from calib.graph.saving import save
from calib.judge.gates import Gates
from calib.judge.rules import DEFAULT_CONFIDENCE, Decode, Labels, Metric, Rules
from calib.outputs import STATISTICS, STRIPPED_MODEL, together, write_file
from calib.progress import staged_progress
from calib.quantize.bench import VERDICT_STAGE, Bench, tell_findings
from calib.quantize.float_model import strip_qdq
from calib.quantize.job import STATISTICS_STAGE, Job
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.result import Result
from calib.quantize.search import FLOAT_LAYERS, METHODS_STAGE, Goal
from calib.quantize.sensitivity import sensitivity as rank_layers
from calib.quantize.tables import Made, TableRule, measured_table, plain_table
from calib.runtime.resources import quick_collections, within_threads
from calib.runtime.tensorrt.network import names_to_pin
from calib.stats.checks import check
from calib.stats.merge import warn_if_incomplete
from calib.stats.statistics import Statistics, as_statistics
from calib.table.header import DEFAULT_VERSION, ENTROPY2
from calib.table.table import TABLE, Table
from calib.text import counted, some

# About so many forward passes for each sample.
_PASSES = 3


@within_threads
@quick_collections()
@staged_progress("Calibrating", (STATISTICS_STAGE, METHODS_STAGE, "ranges", FLOAT_LAYERS, VERDICT_STAGE))
def calibrate(
    model: ModelLike,
    data: BatchStream | Data,
    output: PathLike | None = None,
    *,
    stats: PathLike | None = None,
    from_stats: Statistics | PathLike | None = None,
    method: str | None = None,
    percentile: float | None = None,
    p: float | None = None,
    match_tensorrt: bool = False,
    prefer_entropy: bool = False,
    exclude: str | Iterable[str] = (),
    quantize_head: bool = False,
    algorithm: str = ENTROPY2,
    trt_version: str = DEFAULT_VERSION,
    max_float: int | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    labels: Labels | None = None,
    task: str = "auto",
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Metric | None = None,
    decode: Decode | None = None,
    sensitivity: bool = False,
    float_model: PathLike | None = None,
    nvinfer: PathLike | None = None,
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
    scheduler: str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60,
    resume: bool = False,
) -> Result:
    """Make a calibration table whose ranges are measured, with the fewest float layers that make it good.

    Args:
        model: The float ONNX model, or a `torch.nn.Module`.
        data: The samples, ideally a few hundred.
        output: Where to write the table. One that is graded `poor` is not written, unless `max_float` is 0.
        stats: Where to write the statistics.
        from_stats: Statistics of this model and data, such as merged shards, which spare the pass over the data.
        method: `auto`, the default, measures. Any of `Statistics.table` gives that rule alone, as do `percentile`,
            `p` and `match_tensorrt`.
        prefer_entropy: Whether to keep entropy's range wherever that does no measurable harm.
        exclude, quantize_head, algorithm, trt_version: As for `Statistics.table`.
        max_float: How many layers may stay in float. Without a gate, all of them are spent on accuracy.
        max_drop, min_agreement, min_cosine, min_sqnr: Gates, which more layers are left in float to meet.
        labels, task, confidence, metric, decode, sensitivity: As for `evaluate`.
        float_model: For a Q/DQ `model`: where to write it without those nodes, whose scales go into the table.
        nvinfer: Where to write the lines of a DeepStream config for this table.
        plugins, device, threads, memory, scheduler, checkpoint, checkpoint_seconds, resume: As for `collect`.

    Returns:
        A `Result`, with the `table`, its `verdict` and the `statistics`. It has `passed` unless the table is poor
        or misses a gate.

    Example:
        images = calib.BatchStream("images/", preprocess="imagenet")
        print(calib.calibrate("model.onnx", images, "model.cache").verdict)
    """
    rule = TableRule.of(
        method,
        percentile,
        p,
        exclude,
        match_tensorrt=match_tensorrt,
        quantize_head=quantize_head,
        algorithm=algorithm,
        trt_version=trt_version,
    )
    gates = Gates(max_drop=max_drop, min_agreement=min_agreement, min_cosine=min_cosine, min_sqnr=min_sqnr)
    loaded, stream = model_and_stream(model, data, plugins)
    where: dict[str, Any] = {"device": device, "threads": threads, "memory": memory}
    if output is None and (float_model or nvinfer):
        raise CalibError(f"{option('float_model')} and {option('nvinfer')} need a table to write. Name one.")
    if sensitivity and stream.count is None:
        raise CalibError(f"{option('sensitivity')} reads the data twice, so it cannot use a pipe.")
    stripped = strip_qdq(loaded) if float_model else None
    outputs = [(output, TABLE), (stats, STATISTICS), (checkpoint, STATISTICS)]
    outputs += [(float_model, STRIPPED_MODEL), (nvinfer, NVINFER_LINES)]
    job = Job.open(
        replace(stripped.model, name=str(float_model), path=loaded.path) if stripped else loaded,
        stream,
        labels,
        Rules(task=task, confidence=confidence, metric=metric, decode=decode),
        Goal(gates, max_float),
        outputs=outputs,
        passes=1 if rule.method else _PASSES,
        **where,
    )
    excluded_lines(rule.exclude, outline(job.model.ir.graph, job.model.activations))
    if nvinfer and output:
        _nvinfer_text(job, output, None)

    if from_stats is None:
        statistics = job.count(
            keep_samples=bool(gates) or not rule.method,
            match_tensorrt=match_tensorrt,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            resume=resume,
            **({"scheduler": scheduler, **where} if scheduler else {}),
        )
    else:
        job.check_fits(statistics := as_statistics(from_stats))
        warn_if_incomplete(statistics.provenance)
    if stats:
        statistics.write(stats)

    name = str(output or "The table")
    if rule.method is None:
        made = measured_table(Bench(job, statistics), rule, name, stripped, prefer_entropy=prefer_entropy)
    else:
        made = plain_table(job, statistics, rule, name, stripped)
    files = {"statistics": stats}
    if output and not made.is_refused:
        with together():
            made.table.write(output)
            if float_model:
                save(job.model.ir, float_model, STRIPPED_MODEL)
            if nvinfer:
                write_file(nvinfer, _nvinfer_text(job, output, made.table), NVINFER_LINES)
        files = {"table": output, "float_model": float_model, "nvinfer": nvinfer, **files}
        made = replace(made, outcome=replace(made.outcome, path=Path(output)))
    if sensitivity:
        ranked = rank_layers(job.model, made.table, job.stream, task=task, decode=decode, device=job.device)
        made = replace(made, outcome=replace(made.outcome, sensitivity=ranked.to_frame().to_dict("records")))
    return _result(made, statistics, files, gates, job.stream.source.passed_over)


def tabulate(stats: Statistics | PathLike, output: PathLike, rule: TableRule) -> Result:
    """A table by one method, from saved statistics alone."""
    if rule.method is None:
        raise CalibError(
            f"Statistics alone cannot be measured, so name a {option('method')}; mse is the safest. For a measured "
            f"table, give them to `calib run` with {option('from_stats')}."
        )
    statistics = as_statistics(stats)
    warn_if_incomplete(statistics.provenance)
    (table := rule.table(statistics)).write(output)
    made = Made.unmeasured(table, str(output), rule)
    return _result(
        replace(made, outcome=replace(made.outcome, path=Path(output))),
        statistics,
        {"table": output},
        Gates(),
        {},
    )


def _nvinfer_text(job: Job, path: PathLike, table: Table | None) -> bytes:
    """The table's path is absolute, since nvinfer looks for a relative one beside the user's own config."""
    layers = find_layers(job.model.ir.graph)
    floats = (
        names_to_pin(job.model, layers, place_as_cache(job.model, layers, table).float_layers)
        if table
        else []
    )
    lines = nvinfer_lines(job.stream.feeder.preprocess, Path(path).absolute(), job.model.inputs, floats)
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")


def _result(
    made: Made,
    statistics: Statistics,
    files: Mapping[str, PathLike | None],
    gates: Gates,
    passed_over: dict[str, int],
) -> Result:
    provenance, table = statistics.provenance, made.table
    findings = Findings([*made.findings, *check(statistics, table)])
    tell_findings(findings)
    written = {kind: str(path) for kind, path in files.items() if path}
    facts = {
        "samples": provenance.samples,
        "tensors": len(table),
        "header": table.header,
        "preprocessing": provenance.preprocessing,
        "input_ranges": provenance.input_ranges,
        "left_out": [name for names in provenance.left_out.values() for name in names],
        "passed_over": passed_over,
        "warnings": [f"{each.message} {each.remedy}" for each in findings],
        "files": written,
        **made.facts,
    }
    return Result(
        model_name=provenance.model,
        outcomes=[made.outcome],
        gates=gates,
        passed=not (made.is_refused or made.outcome.missed),
        steps=made.steps,
        findings=findings,
        skipped=provenance.skipped,
        statistics=statistics,
        table=table,
        files=list(map(Path, written.values())),
        facts=facts,
        rows=list(_rows(made, statistics, passed_over)),
    )


def _rows(made: Made, statistics: Statistics, passed_over: dict[str, int]) -> Iterator[tuple[str, str]]:
    provenance = statistics.provenance
    tensors, samples = counted(len(made.table), "tensor"), counted(provenance.samples, "sample")
    yield "Calibrated", f"{tensors} of {provenance.model} on {samples}"
    yield "Method", made.method
    yield "Preprocessing", provenance.preprocessing
    for name, (low, high) in provenance.input_ranges.items():
        yield "Input range", f"{low:.5g} to {high:.5g} ('{name}')"
    yield "Header", made.table.header
    yield from (("Left out", f"{some(names)}, {why}") for why, names in provenance.left_out.items() if names)
    if passed_over:
        yield "Ignored", ", ".join(counted(n, f"{suffix} file".strip()) for suffix, n in passed_over.items())
