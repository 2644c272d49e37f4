"""A job's table, by one method or by the search."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from calib.data.dataset import Dataset
from calib.errors import CalibError, option
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.fusion import fused_chains
from calib.graph.patterns.head import after_layers, before_head
from calib.graph.patterns.layers import find_layers
from calib.graph.queries import activation_inputs, downstream, name_of, operand, writes
from calib.judge.panel import judged_tensors
from calib.judge.rules import Rules
from calib.quantize.bench import Bench, is_poor
from calib.quantize.float_model import Stripped
from calib.quantize.parser_lines import completed, requirements_of
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import prepare
from calib.quantize.product import Found, Product
from calib.quantize.reference import Reference
from calib.quantize.result import Outcome
from calib.quantize.samples import draw
from calib.quantize.scorer import Scorer
from calib.quantize.search import SAFE_METHOD
from calib.quantize.simulation import cache_rows
from calib.quantize.targets import Cache
from calib.runtime.batches import Batches
from calib.runtime.choice import Workload, choose_device
from calib.runtime.tensorrt.network import names_to_pin
from calib.stats.checks import check
from calib.stats.methods.method import METHODS, Method, scale_for
from calib.stats.statistics import Statistics
from calib.table.header import DEFAULT_VERSION, ENTROPY2, make_header
from calib.table.table import Table

_SAMPLES_TO_CHECK = 32
# An offset that widens a tensor's range by this factor costs it two bits.
_DROWNING = 4


@dataclass(frozen=True)
class TableRule:
    """How ranges are chosen, which tensors get lines, and what the header says. With no `method`, they are measured."""

    method: Method | None = None
    exclude: Sequence[str] = ()
    quantize_head: bool = False
    algorithm: str = ENTROPY2
    trt_version: str = DEFAULT_VERSION
    prefer_entropy: bool = False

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

    @property
    def plain_method(self) -> Method:
        """The one that is used where nothing is measured."""
        return self.method or Method(SAFE_METHOD)

    def table(self, statistics: Statistics) -> Table:
        method = self.plain_method
        return statistics.table(
            method.name,
            percentile=method.percentile,
            p=method.p,
            exclude=self.exclude,
            quantize_head=self.quantize_head,
            algorithm=self.algorithm,
            trt_version=self.trt_version,
        )


def make_table(bench: Bench, rule: TableRule, name: str, stripped: Stripped | None = None) -> Product[Table]:
    """A method's table is judged only if there is a gate to meet. `stripped` has scales that are to be kept."""
    job, plain = bench.job, rule.table(bench.statistics)

    def finished(table: Table) -> Table:
        return completed(stripped.table(table) if stripped else table, job.model)

    if rule.method and not job.goal.gates:
        return unmeasured(finished(plain), job.model, name)
    reference = bench.reference
    try:
        target = Cache(_measurable(reference, job.rules), stripped.scales if stripped else {})
    except CalibError as obstacle:
        if job.goal.gates:
            raise
        message = f"The table has {SAFE_METHOD}'s ranges, whose effect could not be measured."
        finding = Finding("not-measured", "warning", None, message, str(obstacle))
        return replace(unmeasured(finished(plain), job.model, name), findings=[finding])
    if rule.method:
        return _judged(bench, target, finished(plain), name, None)

    unfit = _unfit(bench, target, quantize_head=rule.quantize_head)
    left_out = unfit | (stripped.float_inputs if stripped else set())
    safe = {line: scale for line, scale in plain.items() if line not in left_out}
    found = _search(bench, target, safe, prefer_entropy=rule.prefer_entropy)
    product = _judged(bench, target, finished(Table(found.candidate.scales, plain.header)), name, found)
    # Leaving out a line hides no NaN, which is a fault of the model or of the data.
    non_finite = (each for each in check(bench.statistics, unfit) if each.rule == "non-finite")
    return replace(product, findings=[*product.findings, *non_finite])


def unmeasured(table: Table, model: Model | None, name: str) -> Product[Table]:
    return Product(table, Outcome(name, "cache", tensorrt=_how_to_build(model, table)))


def layers_to_pin(model: Model, table: Table) -> list[str]:
    """The layers that `table` leaves in float by omitting lines, as TensorRT's parser names them."""
    layers = find_layers(model.ir.graph)
    return names_to_pin(model, layers, place_as_cache(model, layers, table).float_layers)


def ruins(table: Table, model: Model, dataset: Dataset, rules: Rules, **where: Any) -> bool:
    """Whether a few samples show the table to be poor. Where they can show nothing, it is not."""
    device = choose_device(**where, workload=Workload(model, dataset, passes=2, samples=_SAMPLES_TO_CHECK))
    few = Batches(device, model, dataset, draw(dataset.samples(), _SAMPLES_TO_CHECK), device.memory.samples)
    try:
        target = Cache(_measurable(Reference(model, [few[0].feeds]), rules))
    except CalibError:
        return False
    (evaluation,) = Scorer(device, model, few, rules).evaluate(
        [simulated(target.model, target.start(table).plan)]
    )
    return is_poor(evaluation)


def _measurable(reference: Reference, rules: Rules) -> Model:
    """The model in which a table is simulated. The error says why there is none."""
    model = reference.model
    tensors, _ = judged_tensors(model, rules)
    if all(name in model.blocked or model.values[name].producer() is None for name in tensors):
        raise CalibError(
            f"Nothing in {model.name} runs before a plugin node. Give its reference with {option('plugin')}."
        )
    return prepare(reference, needs_layers=False).model


def _search(bench: Bench, target: Cache, safe: Mapping[str, float], *, prefer_entropy: bool) -> Found:
    """`safe` has the safe method's scale for each tensor that may have a line."""

    def scales(method: str, lines: Iterable[str]) -> dict[str, float]:
        ranges = bench.statistics.thresholds(Method(method), lines)
        return {**safe, **{line: scale_for(range_) for line, range_ in ranges.items()}}

    # Nothing measures the ranges inside fused kernels, which DLA and some builds do round. So those stay safe.
    stored = [line for line in safe if line in target.stored]
    tables = {SAFE_METHOD: safe} | {each: scales(each, stored) for each in METHODS if each != SAFE_METHOD}
    then = [target.preferring("entropy's ranges", scales("entropy", safe))] if prefer_entropy else []
    return bench.search(target, tables, then)


def _judged(bench: Bench, target: Cache, table: Table, name: str, found: Found | None) -> Product[Table]:
    plan, costs = target.start(table).plan, bench.costs(target.model)
    outcome = Outcome(
        name,
        "cache",
        evaluation=bench.evaluate(simulated(target.model, plan), found),
        layers=cache_rows(target.model, plan, costs),
        tensorrt=_how_to_build(bench.job.model, table),
        speed=costs.forecast(plan) if plan.quantized_layers else None,
    )
    if found is None:
        remedy = f"Set {option('method')} to auto for a table that is measured and repaired."
    else:
        remedy = (
            f"`calib tune` with {option('export')} makes a more accurate Q/DQ model, "
            "which TensorRT 8 to 10 also accept on the GPU."
        )
    return bench.judged(table, outcome, remedy, found, is_plain=found is None)


def _how_to_build(model: Model | None, table: Table) -> str | None:
    if model is None:
        return None
    fp16 = " Build it with FP16 enabled for its float layers, as `calib build` does."
    return requirements_of(table, model) + (fp16 if layers_to_pin(model, table) else "")


def _unfit(bench: Bench, target: Cache, *, quantize_head: bool) -> set[str]:
    """The tensors that INT8 cannot hold, whatever the samples show."""
    graph, statistics = target.model.ir.graph, bench.statistics
    chains = fused_chains(graph)
    of_layers = {
        name for node in graph if has_trait(node, Trait.LAYER) for name in chains[name_of(node.outputs[0])]
    }
    tail = {name_of(value) for node in after_layers(graph) for value in writes(node)} - of_layers
    must_quantize = bench.job.goal.max_float == 0
    names = {name_of(operand(block.softmax, 0)) for block in find_attention(graph)}
    for finding in check(statistics):
        # A layer that is never active can stay in INT8. A mask, which is zero where nothing is padded, cannot.
        is_idle_layer = finding.rule == "all-zero" and finding.tensor in of_layers
        # With no float layers allowed, a Concat that layers read keeps its line.
        is_kept_join = finding.rule == "mixed-ranges" and finding.tensor not in tail and must_quantize
        if finding.tensor and not (is_idle_layer or is_kept_join):
            names.add(finding.tensor)
    # Past a head or a top-k, a small error swaps whole rows, and there is no layer left to speed up.
    if not quantize_head and set(before_head(graph)) != set(target.model.outputs):
        names |= tail
    elif not quantize_head:
        names |= _drowned_by_constants(target.model, statistics, tail)
    names |= {name for name, origin in target.origins.items() if origin in names}
    # Even an input needs no line if it has no values, as a decoder's first keys have none.
    empty = {name for name, each in statistics.histograms.items() if not (each.total or each.non_finite)}
    return (names - target.needed) | empty


def _drowned_by_constants(model: Model, statistics: Statistics, tail: set[str]) -> set[str]:
    """What follows the addition of anchors or a grid. Those pass for signal, so no SQNR shows what is rounded away."""
    peaks = {name: histogram.peak for name, histogram in statistics.histograms.items()}
    sums = [
        node.outputs[0]
        for node in model.ir.graph
        if operator(node) in ("Add", "Sub")
        and (name := name_of(node.outputs[0])) in tail
        and peaks.get(name, 0)
        > _DROWNING * sum(peaks.get(name_of(each), 0) for each in activation_inputs(node))
    ]
    return set(map(name_of, downstream(model.ir.graph, sums)))
