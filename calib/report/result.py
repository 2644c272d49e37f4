"""The `Result` of `run`, `table`, `eval` or `tune`, as a page and as Markdown."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from calib.files import PathLike
from calib.findings import one_per_rule
from calib.judge.judge import GOOD, POOR
from calib.quantize.result import Outcome, Result
from calib.report.markdown import code, prose, table
from calib.report.page import write_page
from calib.report.samples import exhibit
from calib.report.tensors import chart_data, tensor_rows
from calib.text import counted


@dataclass(frozen=True)
class Card:
    """What a reader must know of one table or model. `tone` is its grade, unless it missed a gate."""

    name: str
    tone: str
    headline: str
    evidence: str
    missed: list[str]
    notes: list[str]
    remedy: str


def write_report(path: PathLike, result: Result, command: str | None = None) -> None:
    """`command` is the command line that made the result."""
    statistics, ranges = result.statistics, result.table
    tensors = tensor_rows(statistics, ranges) if statistics and ranges else []
    write_page(
        path,
        "result.html",
        result=result,
        model=PurePath(result.model_name).name,
        command=command,
        status=_status(result),
        cards=[_card(each, result) for each in result.outcomes],
        findings=one_per_rule(result.findings),
        figures=_figures(result),
        details=[_details(each) for each in result.outcomes],
        tensors=tensors,
        table_name=next((each.name for each in result.outcomes if each.kind == "cache"), "the table"),
        data=chart_data(tensors, result.findings) if tensors else {},
    )


def markdown(result: Result) -> str:
    """A short summary for a pull request. It shows no sample."""
    paragraphs = [[f"### calib: {code(PurePath(result.model_name).name)}"], [prose(_status(result))]]
    speeds = {each.speed for each in result.outcomes}
    shared_speed = speeds.pop() if len(speeds) == 1 < len(result.outcomes) else None
    for outcome in result.outcomes:
        card = _card(outcome, result)
        notes = (note for note in card.notes if note != shared_speed)
        remarks = [*(f"**Missed:** {prose(line)}" for line in card.missed), *map(prose, notes)]
        paragraphs += [
            [f"**{prose(card.headline)}** {prose(card.evidence)}".rstrip()],
            [f"- {line}" for line in (*remarks, prose(card.remedy)) if line],
        ]
    paragraphs.append([prose(shared_speed or "")])
    if figures := _figures(result):
        titles, *rows = ([prose(cell) for cell in row] for row in figures)
        paragraphs.append(table(titles, rows, right=range(1, len(titles))))
    skipped = f" {counted(len(result.skipped), 'bad sample was', 'bad samples were')} skipped."
    paragraphs.append([prose(result.caption + skipped * bool(result.skipped))])
    findings = one_per_rule(result.findings)
    paragraphs.append(
        [f"- **{each.severity}:** {prose(f'{each.message} {each.remedy}')}" for each in findings]
    )
    return "\n\n".join(filter(None, map("\n".join, paragraphs))) + "\n"


def _status(result: Result) -> str:
    """Whether the whole passed, and against which gates. It is empty if there was nothing to fail."""
    parts = ["Failed."] if not result.passed else ["Passed."] if result.gates else []
    if result.gates:
        parts.append(f"The gates ask for {' and '.join(result.gates.sentences())}.")
    if len(result.outcomes) > 1 and not result.steps:
        parts.append(f"The most accurate is {result.outcomes[result.best].name}.")
    return " ".join(parts)


def _card(outcome: Outcome, result: Result) -> Card:
    notes = list(filter(None, _notes(outcome, result)))
    if (verdict := outcome.verdict) is None:
        remedy = "Measure it with calib eval before you ship it."
        return Card(outcome.name, "", f"{outcome.name} was not measured.", "", [], notes, remedy)
    missed = [line.removeprefix(f"{outcome.name}: ") for line in outcome.missed]
    tone = POOR if missed else verdict.grade
    return Card(outcome.name, tone, verdict.headline, verdict.evidence, missed, notes, verdict.remedy)


def _notes(outcome: Outcome, result: Result) -> Iterator[str | None]:
    if evaluation := outcome.evaluation:
        yield from (*evaluation.notes, evaluation.unfit_labels)
    if outcome.precision != "fp16" and outcome.float_layers:
        share = outcome.float_macs_share
        work = "" if share is None else f", with {share:.1%} of the multiply-adds"
        yield f"It leaves {len(outcome.float_layers):,} of {counted(len(outcome.layers), 'layer')} in float{work}."
    yield from (outcome.tensorrt, outcome.speed)
    if outcome.path:
        yield f"It was written to {outcome.path}."
    elif result.table is not None or result.model is not None:
        yield "It was not written to a file."


def _figures(result: Result) -> list[list[str]]:
    return result.figure_table() if any(each.evaluation for each in result.outcomes) else []


def _details(outcome: Outcome) -> dict[str, Any]:
    """What explains one outcome's figures. A gallery or a breakdown names its outputs if there are several."""
    judgements = outcome.evaluation.shown if outcome.evaluation else []
    galleries, breakdowns = [], []
    for each in judgements:
        of = f" ({each.name})" if len(judgements) > 1 else ""
        if each.changes:
            galleries.append({"of": of, "exhibits": [exhibit(change) for change in each.changes]})
        # Without labels, a good model's few changed answers would only look like ruined classes.
        for breakdown in each.breakdowns if each.accuracy or each.grade != GOOD else ():
            if changed := [part for part in breakdown.costliest if part.quantized != part.fp32]:
                against = "the labels" if each.accuracy else "the float model's answers"
                breakdowns.append({"of": of, "whole": breakdown, "parts": changed, "against": against})
    return {"outcome": outcome, "galleries": galleries, "breakdowns": breakdowns}
