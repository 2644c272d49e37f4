"""A job's table, by one method or by the search, with the outcome that describes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from calib.errors import CalibError, option
from calib.findings import Finding
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.fusion import fused_chains
from calib.graph.patterns.head import after_layers, before_head
from calib.graph.queries import name_of, operand, writes
from calib.judge.judge import FAIR, POOR
from calib.quantize.bench import Bench, Found
from calib.quantize.float_model import Stripped
from calib.quantize.job import Job
from calib.quantize.parser_lines import completed
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import prepare
from calib.quantize.result import Outcome, StepRow
from calib.quantize.search import SAFE_METHOD
from calib.quantize.simulation import layer_rows
from calib.quantize.targets import Cache
from calib.stats.checks import check
from calib.stats.methods.method import METHODS, Method, scale_for
from calib.stats.statistics import Statistics
from calib.table.header import DEFAULT_VERSION, ENTROPY2, make_header
from calib.table.table import Table
from calib.text import counted

_TUNE = "`calib tune` makes a more accurate Q/DQ model, which TensorRT 8 to 10 also accept on the GPU."


@dataclass(frozen=True)
class TableRule:
    """How ranges are chosen, which tensors get lines, and what the header says. With no `method`, they are measured."""

    method: Method | None = None
    exclude: Sequence[str] = ()
    quantize_head: bool = False
    algorithm: str = ENTROPY2
    trt_version: str = DEFAULT_VERSION

    def __post_init__(self) -> None:
        make_header(self.trt_version, self.algorithm)

    @classmethod
    def of(
        cls,
        method: str | None,
        percentile: float | None,
        p: float | None,
        exclude: str | Iterable[str],
        *,
        match_tensorrt: bool = False,
        **rest: Any,
    ) -> "TableRule":
        """`percentile`, `p` and `match_tensorrt` each imply a method."""
        settings = {key: value for key, value in (("percentile", percentile), ("p", p)) if value is not None}
        owners = {key: "minkowski" if key == "p" else key for key in settings}
        name = (method or next(iter(owners.values()), "entropy" if match_tensorrt else "auto")).lower()
        for key, owner in owners.items():
            if owner != name:
                raise CalibError(
                    f"{option(key)} has no effect on {name}. Use the method {owner}, or leave it out."
                )
        if name == "auto" and match_tensorrt:
            raise CalibError(
                f"The method auto chooses its own ranges, so leave out {option('match_tensorrt')}."
            )
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        return cls(None if name == "auto" else Method(name, **settings), patterns, **rest)

    def table(self, statistics: Statistics) -> Table:
        method = self.method or Method(SAFE_METHOD)
        return statistics.table(
            method.name,
            percentile=method.percentile,
            p=method.p,
            exclude=self.exclude,
            quantize_head=self.quantize_head,
            algorithm=self.algorithm,
            trt_version=self.trt_version,
        )


@dataclass(frozen=True)
class Made:
    """`method` says in words how the table was made, and `facts` say so for JSON."""

    table: Table
    outcome: Outcome
    method: str
    facts: Mapping[str, Any]
    steps: Sequence[StepRow] = ()
    findings: Sequence[Finding] = field(default_factory=list)
    is_refused: bool = False

    @classmethod
    def unmeasured(cls, table: Table, name: str, rule: TableRule) -> "Made":
        method = rule.method or Method(SAFE_METHOD)
        return cls(table, Outcome(name, "cache"), str(method), {"method": method.name, "measured": None})


def plain_table(
    job: Job, statistics: Statistics, rule: TableRule, name: str, stripped: Stripped | None
) -> Made:
    """It is judged only if there is a gate to meet."""
    table = rule.table(statistics)
    made = Made.unmeasured(completed(stripped.table(table) if stripped else table, job.model), name, rule)
    if not job.goal.gates:
        return made
    bench = Bench(job, statistics)
    target = Cache(prepare(bench.reference, needs_layers=False).model)
    return replace(made, outcome=_judged(bench, target, made.table, name), findings=list(bench.findings()))


def measured_table(
    bench: Bench,
    rule: TableRule,
    name: str,
    stripped: Stripped | None = None,
    *,
    prefer_entropy: bool = False,
) -> Made:
    job, statistics = bench.job, bench.statistics
    target = Cache(prepare(bench.reference, needs_layers=False).model, stripped.scales if stripped else {})
    safe = rule.table(statistics)
    unfit = _unfit(target, statistics, quantize_head=rule.quantize_head) - target.needed
    lines = [line for line in safe if line not in unfit and not (stripped and line in stripped.float_inputs)]
    ranges = {each: statistics.thresholds(Method(each)) for each in METHODS if each != SAFE_METHOD}
    tables = {each: {line: scale_for(ranges[each][line]) for line in lines} for each in ranges}
    then = [target.preferring("entropy's ranges", tables["entropy"])] if prefer_entropy else []
    # Nothing measures the ranges inside fused kernels, which DLA and some builds do round.
    tables = {SAFE_METHOD: {line: safe[line] for line in lines}} | {
        each: {line: table[line] if line in target.stored else safe[line] for line in lines}
        for each, table in tables.items()
    }
    found = bench.search(target, tables, then)
    table = Table(found.candidate.scales, safe.header)
    table = completed(stripped.table(table) if stripped else table, job.model)

    outcome = _judged(bench, target, table, name, found)
    assert outcome.evaluation
    is_refused = bench.refuses(outcome.evaluation)
    start = found.trial.lineage[0].candidate.scales
    moved = sum(scale != start[line] for line, scale in found.candidate.scales.items())
    measured = {
        "samples": found.trial.score.evaluation.samples,
        "based_on": found.method,
        "ranges_moved": moved,
        "lines_dropped": [line for line in start if line not in found.candidate.scales],
    }
    return Made(
        table,
        outcome,
        f"measured, starting from {found.method}"
        + (f", with {counted(moved, 'range')} moved" if moved else ""),
        {"method": "auto", "measured": measured, "samples_held_out": outcome.evaluation.samples},
        found.steps,
        [*bench.findings(), *(each for each in check(statistics, unfit) if each.rule == "non-finite")],
        is_refused,
    )


def _judged(bench: Bench, target: Cache, table: Table, name: str, found: Found | None = None) -> Outcome:
    candidate = target.start(table)
    model, plan, costs = candidate.model, candidate.plan, bench.costs(target.model)
    evaluation = bench.evaluate(simulated(model, plan), found)
    needs_fp16 = any(layer.name in plan.float_layers and not layer.obstacle for layer in plan.layers)
    outcome = Outcome(
        name,
        "cache",
        evaluation=evaluation,
        layers=layer_rows(model, plan, plan.float_layers, costs),
        tensorrt="It is for TensorRT 8 to 10 and DLA."
        + " Build it with FP16 enabled for its float layers, as `calib build` does." * needs_fp16,
        speed=costs.forecast(plan) if plan.quantized_layers else None,
    )
    remedies = {FAIR: _TUNE, POOR: _TUNE}
    if found and bench.refuses(evaluation):
        remedies[POOR] = (
            f"No table is written. {_TUNE} To have a table anyway, set {option('max_float')} to 0."
        )
    return outcome.judged(bench.job.goal.gates, remedies.get(evaluation.grade))


def _unfit(target: Cache, statistics: Statistics, *, quantize_head: bool) -> set[str]:
    """The tensors that INT8 cannot hold, whatever the samples show."""
    graph = target.model.ir.graph
    chains = fused_chains(graph)
    of_layers = {
        name for node in graph if has_trait(node, Trait.LAYER) for name in chains[name_of(node.outputs[0])]
    }
    # An attention mask is all zero in samples that have no padding.
    names = {
        each.tensor
        for each in check(statistics)
        if each.tensor and not (each.rule == "all-zero" and each.tensor in of_layers)
    }
    names |= {name_of(operand(block.softmax, 0)) for block in find_attention(graph)}
    # Past a head or a top-k, a small error swaps whole rows, and there is no layer left to speed up.
    if not quantize_head and set(before_head(graph)) != set(target.model.outputs):
        names |= {name_of(value) for node in after_layers(graph) for value in writes(node)} - of_layers
    return names | {name for name, origin in target.origins.items() if origin in names}
