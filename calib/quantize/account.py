"""The `Result` of a job: its products, with the facts for JSON and the rows for a reader."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from calib.data.dataset import Dataset
from calib.errors import warn
from calib.files import PathLike
from calib.findings import Finding, Findings, one_per_rule
from calib.judge.gates import Gates
from calib.quantize.bench import Bench
from calib.quantize.evaluate import tell_of
from calib.quantize.job import Job
from calib.quantize.product import Found, Product
from calib.quantize.qdq_model import QdqModel
from calib.quantize.result import Result
from calib.stats.checks import check
from calib.stats.methods.method import Method
from calib.stats.statistics import Statistics
from calib.table.table import Table
from calib.text import counted, some


def table_result(
    product: Product[Table],
    method: Method,
    statistics: Statistics,
    files: Mapping[str, PathLike | None],
    job: Job | None = None,
) -> Result:
    """`method` made the table if no search did, and `files` are those that were written, by their keys in JSON."""
    table, found, provenance = product.content, product.found, statistics.provenance
    findings = _told(product, check(statistics, table))
    dataset = job.dataset if job else None
    written = {kind: str(path) for kind, path in files.items() if path}
    tensors, samples = counted(len(table), "tensor"), counted(provenance.samples, "sample")
    return Result(
        model_name=provenance.model,
        outcomes=[product.outcome],
        gates=job.goal.gates if job else Gates(),
        passed=product.passed,
        steps=found.steps if found else (),
        findings=findings,
        skipped=provenance.skipped,
        statistics=statistics,
        table=table,
        files=list(map(Path, written.values())),
        facts={
            "samples": provenance.samples,
            "tensors": len(table),
            "method": "auto" if found else method.name,
            "measured": found and _measured(found),
            "samples_held_out": product.held_out,
            "header": table.header,
            "files": written,
            **_common_facts(statistics, findings, dataset),
        },
        rows=[
            ("Calibrated", f"{tensors} of {provenance.model} on {samples}"),
            ("Method", _in_words(found) if found else str(method)),
            ("Header", table.header),
            *_data_rows(statistics, dataset),
        ],
    )


def tuning_result(
    bench: Bench, model: Product[QdqModel] | None, table: Product[Table] | None, *, passed: bool
) -> Result:
    """The figures at the top are the model's, if one was made."""
    job, statistics = bench.job, bench.statistics
    products: list[Product[Any]] = [each for each in (model, table) if each]
    main, evaluation = products[0], products[0].outcome.evaluation
    findings = _told(main, [*(table.findings if table else ()), *check(statistics, quantized=())])
    start = main.found and main.found.start
    drop = evaluation and evaluation.gated_drop
    return Result(
        model_name=job.model.name,
        outcomes=[each.outcome for each in products],
        gates=job.goal.gates,
        passed=passed,
        steps=main.found.steps if main.found else (),
        findings=findings,
        skipped=statistics.provenance.skipped,
        table=table.content if table else None,
        model=model.content if model else None,
        files=[each.outcome.path for each in products if each.outcome.path],
        facts={
            "export": _path_of(model),
            "table": _path_of(table),
            "drop": drop,
            "met": not main.outcome.missed if job.goal.gates else None,
            "table_sqnr_db": table and table.outcome.evaluation and table.outcome.evaluation.sqnr_db,
            "method": start and start.step,
            "method_sqnr_db": start and start.score.evaluation.sqnr_db,
            "multiplications_added": _nodes_added(main.found) if main.found else 0,
            "samples_fitted": bench.split.count - main.held_out,
            "samples_held_out": main.held_out,
            **_common_facts(statistics, findings, job.dataset),
        },
        rows=[
            ("Tuned", f"{job.model.name} on {counted(statistics.samples, 'sample')}"),
            *_data_rows(statistics, job.dataset),
        ],
    )


def _told(product: Product[Any], more: Iterable[Finding]) -> Findings:
    """All the findings, of which the user has now been warned."""
    if product.outcome.evaluation:
        tell_of(product.outcome.evaluation)
    findings = Findings(dict.fromkeys([*product.findings, *more]))
    for each in one_per_rule(findings):
        warn(f"{each.message} {each.remedy}")
    return findings


def _measured(found: Found) -> dict[str, Any]:
    before, after = found.start.candidate.scales, found.candidate.scales
    return {
        "samples": found.trial.score.evaluation.samples,
        "based_on": found.start.step,
        "ranges_moved": sum(scale != before[line] for line, scale in after.items()),
        "lines_dropped": [line for line in before if line not in after],
    }


def _in_words(found: Found) -> str:
    words, moved = f"measured, starting from {found.start.step}", _measured(found)["ranges_moved"]
    return f"{words}, with {counted(moved, 'range')} moved" if moved else words


def _nodes_added(found: Found) -> int:
    return len(found.candidate.model.ir.graph) - len(found.start.candidate.model.ir.graph)


def _path_of(product: Product[Any] | None) -> str | None:
    return str(product.outcome.path) if product and product.outcome.path else None


def _common_facts(statistics: Statistics, findings: Findings, dataset: Dataset | None) -> dict[str, Any]:
    provenance = statistics.provenance
    return {
        "model_sha256": provenance.model_sha256,
        "preprocessing": provenance.preprocessing,
        "input_ranges": provenance.input_ranges,
        "left_out": [name for names in provenance.left_out.values() for name in names],
        "passed_over": dataset.source.passed_over if dataset else {},
        "warnings": [f"{each.message} {each.remedy}" for each in findings],
    }


def _data_rows(statistics: Statistics, dataset: Dataset | None) -> Iterator[tuple[str, str]]:
    provenance = statistics.provenance
    if dataset:
        yield "Data", dataset.source.name
    yield "Preprocessing", provenance.preprocessing
    for name, (low, high) in provenance.input_ranges.items():
        yield "Input range", f"{low:.5g} to {high:.5g} ('{name}')"
    yield from (("Left out", f"{some(names)}, {why}") for why, names in provenance.left_out.items() if names)
    if dataset and (ignored := dataset.source.passed_over):
        yield "Ignored", ", ".join(counted(n, f"{suffix} file".strip()) for suffix, n in ignored.items())
