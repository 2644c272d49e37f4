"""`calibrate`: from a float model and samples to a calibration table that has been measured."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calib.data.batch_stream import DataLike
from calib.data.model_and_data import model_and_dataset
from calib.data.nvinfer import NVINFER_LINES, nvinfer_lines
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.graph.load import ModelLike
from calib.graph.outline import excluded_lines
from calib.graph.patterns.fusion import outline
from calib.graph.plugins import Plugins
from calib.graph.saving import save
from calib.judge.gates import Gates
from calib.judge.rules import DEFAULT_CONFIDENCE, Decode, Labels, Metric, Rules
from calib.outputs import STATISTICS, STRIPPED_MODEL, Kind, together, write_file
from calib.progress import staged_progress
from calib.quantize.account import table_result
from calib.quantize.bench import VERDICT_STAGE, Bench
from calib.quantize.float_model import strip_qdq
from calib.quantize.job import STATISTICS_STAGE, Job
from calib.quantize.product import Product
from calib.quantize.result import Result
from calib.quantize.search import FLOAT_LAYERS, METHODS_STAGE, Goal
from calib.quantize.tables import TableRule, layers_to_pin, make_table, unmeasured
from calib.runtime.resources import quick_collections, within_threads
from calib.stats.merge import warn_if_incomplete
from calib.stats.statistics import Statistics, as_statistics
from calib.table.header import DEFAULT_VERSION, ENTROPY2
from calib.table.table import TABLE, Table

# About so many forward passes for each sample.
_PASSES = 3


@within_threads
@quick_collections()
@staged_progress("Calibrating", (STATISTICS_STAGE, METHODS_STAGE, "ranges", FLOAT_LAYERS, VERDICT_STAGE))
def calibrate(
    model: ModelLike,
    data: DataLike,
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
        prefer_entropy=prefer_entropy,
    )
    gates = Gates(max_drop=max_drop, min_agreement=min_agreement, min_cosine=min_cosine, min_sqnr=min_sqnr)
    deployment = _Deployment(output, float_model, nvinfer)
    loaded, dataset = model_and_dataset(model, data, plugins)
    if sensitivity and dataset.count is None:
        raise CalibError(f"{option('sensitivity')} reads the data twice, so it cannot use a pipe.")
    stripped = strip_qdq(loaded) if float_model else None
    where: dict[str, Any] = {"device": device, "threads": threads, "memory": memory}
    job = Job.open(
        replace(stripped.model, name=str(float_model), path=loaded.path) if stripped else loaded,
        dataset,
        labels,
        Rules(task=task, confidence=confidence, metric=metric, decode=decode),
        Goal(gates, max_float),
        outputs=[*deployment.outputs, (stats, STATISTICS), (checkpoint, STATISTICS)],
        passes=1 if rule.method else _PASSES,
        **where,
    )
    # A wrong pattern is refused now, and not after the pass.
    excluded_lines(rule.exclude, outline(job.model.ir.graph, job.model.activations))
    deployment.check(job)

    if from_stats is None:
        statistics = job.count(
            keep_samples=bool(gates) or not rule.method,
            match_tensorrt=match_tensorrt,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            resume=resume,
            # Each of a cluster's workers chooses a device of its own.
            **({"scheduler": scheduler, **where} if scheduler else {}),
        )
    else:
        statistics = job.adopt(from_stats, match_tensorrt=match_tensorrt)
    if stats:
        statistics.write(stats)

    product = make_table(Bench(job, statistics), rule, str(output or "The table"), stripped)
    product = deployment.write(job, product)
    if sensitivity:
        product = product.with_sensitivity(job)
    written = vars(deployment) if product.outcome.path else {}
    return table_result(product, rule.plain_method, statistics, {**written, "statistics": stats}, job)


def tabulate(stats: Statistics | PathLike, output: PathLike, rule: TableRule) -> Result:
    """A table by one method, from saved statistics alone."""
    if rule.method is None:
        raise CalibError(
            f"Statistics alone cannot be measured, so name a {option('method')}; mse is the safest. For a measured "
            f"table, give them to `calib run` with {option('from_stats')}."
        )
    statistics = as_statistics(stats)
    warn_if_incomplete(statistics.provenance)
    product = unmeasured(rule.table(statistics), None, str(output)).written(output)
    return table_result(product, rule.method, statistics, {"table": output})


@dataclass(frozen=True)
class _Deployment:
    """The paths of a table and of the files that are right only with it, so that all change together or none."""

    table: PathLike | None
    float_model: PathLike | None
    nvinfer: PathLike | None

    def __post_init__(self) -> None:
        if self.table is None and (self.float_model or self.nvinfer):
            raise CalibError(
                f"{option('float_model')} and {option('nvinfer')} go with a table. Name it with {option('output')}."
            )

    @property
    def outputs(self) -> list[tuple[PathLike | None, Kind]]:
        return [(self.table, TABLE), (self.float_model, STRIPPED_MODEL), (self.nvinfer, NVINFER_LINES)]

    def check(self, job: Job) -> None:
        """Refuses preprocessing that nvinfer cannot reproduce."""
        if self.nvinfer:
            self._nvinfer_lines(job, [])

    def write(self, job: Job, product: Product[Table]) -> Product[Table]:
        if product.is_refused:
            return product
        with together():
            if self.float_model:
                save(job.model.ir, self.float_model, STRIPPED_MODEL)
            if self.nvinfer:
                lines = self._nvinfer_lines(job, layers_to_pin(job.model, product.content))
                write_file(self.nvinfer, lines.encode(errors="surrogateescape"), NVINFER_LINES)
            return product.written(self.table)

    def _nvinfer_lines(self, job: Job, float_layers: list[str]) -> str:
        """The table's path is absolute, since nvinfer looks for a relative one beside the user's own config."""
        assert self.table is not None
        preprocess, table = job.dataset.feeder.preprocess, Path(self.table).absolute()
        return "".join(
            f"{line}\n" for line in nvinfer_lines(preprocess, table, job.model.inputs, float_layers)
        )
