"""A `Result` in the terminal, and the exit code that goes with it."""

import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from calib.cli.output import FINDING, ResultFormat, columns, complain, say, say_json
from calib.text import counted, some

if TYPE_CHECKING:
    from calib.quantize.result import Outcome, Result

_LAYERS_SHOWN, _PARTS_SHOWN = 10, 5


def finish(result: "Result", format: ResultFormat, report: Path | None = None) -> None:
    """Write the report, print the result, and exit with 1 unless it passed."""
    if report:
        from calib.report.result import write_report

        write_report(report, result, shlex.join(["calib", *sys.argv[1:]]))
        files = {**result.facts.get("files", {}), "report": str(report)}
        result = replace(result, files=[*result.files, report], facts={**result.facts, "files": files})
    if format is ResultFormat.json:
        say_json(result.to_dict())
    elif format is ResultFormat.markdown:
        from calib.report.result import markdown

        say(*markdown(result).splitlines())
    else:
        say(*summary(result))
    for line in result.missed:
        complain("missed", line)
    if not result.passed:
        raise typer.Exit(FINDING)


def summary(result: "Result") -> Iterator[str]:
    """Paragraphs, from the details to the verdicts, which a reader sees last."""
    measured = [each for each in result.outcomes if each.evaluation]
    paragraphs = [
        columns(result.rows),
        _steps(result),
        _figures(result) if measured else [result.caption],
        _breakdowns(measured[0]) if measured and not _is_made(result) else (),
        *(_layers(each) for each in result.outcomes if _is_made(result)),
        *map(_sensitivity, result.outcomes),
        _files(result),
        _verdicts(result),
    ]
    for number, lines in enumerate(filter(None, map(list, paragraphs))):
        yield from ["", *lines] if number else lines


def _steps(result: "Result") -> Iterator[str]:
    if result.steps:
        rows = [
            [
                each.name,
                str(each.samples or ""),
                f"{each.sqnr_db:.1f}",
                f"{each.loss:.2f}",
                "kept" * each.kept,
            ]
            for each in result.steps
        ]
        titles = ["Step", "Samples", "SQNR dB", "Loss", "(a loss of up to 1 is good)"]
        yield from columns([titles, *rows], right=(1, 2, 3))


def _figures(result: "Result") -> Iterator[str]:
    table = result.figure_table()
    has_intervals = any(cell.endswith("]") for row in table[1:] for cell in row[1:])
    yield from (result.caption + " Brackets hold 95% confidence intervals." * has_intervals, "")
    yield from columns(table)


def _breakdowns(outcome: "Outcome") -> Iterator[str]:
    """Only labels make the loss in a class worth the room."""
    assert outcome.evaluation
    labelled = [each for each in outcome.evaluation.shown if each.accuracy and each.accuracy.drop > 0]
    for breakdown in (each for judgement in labelled for each in judgement.breakdowns):
        if worst := [part for part in breakdown.costliest[:_PARTS_SHOWN] if part.quantized < part.fp32]:
            yield f"The {breakdown.score} of {outcome.name} where it loses most, by {breakdown.by}:"
            rows = [
                [f"{each.count:,}", f"{each.fp32:.1%}", f"{each.quantized:.1%}", each.title] for each in worst
            ]
            yield from columns([["Count", "FP32", "Quantized", ""], *rows], right=(0, 1, 2))


def _layers(outcome: "Outcome") -> Iterator[str]:
    if outcome.precision == "fp16" or not outcome.layers:
        return
    floats, share = outcome.float_layers, outcome.float_macs_share
    layers = f"{outcome.quantized_layers:,} of {counted(len(outcome.layers), 'layer')}"
    work = "" if share is None else f", with {1 - share:.1%} of the multiply-adds"
    yield f"{outcome.name} runs {layers} in {outcome.precision.upper()}{work}.{' In float:' * bool(floats)}"
    by_reason: dict[str, list[str]] = {}
    for layer in floats:
        # Each layer's own tensor would make a line of each.
        reason = re.sub(r"(?<=put) '.*'$", "", layer.reason or "") if floats[_PARTS_SHOWN:] else layer.reason
        by_reason.setdefault(reason or "", []).append(layer.name)
    reasons = sorted(by_reason, key=lambda reason: -len(by_reason[reason]))
    yield from (f"  {some(by_reason[reason], 3)}: {reason}" for reason in reasons[:_PARTS_SHOWN])
    if rest := [name for reason in reasons[_PARTS_SHOWN:] for name in by_reason[reason]]:
        yield f"  {some(rest, 3)}: for other reasons, which the report and the JSON give"


def _sensitivity(outcome: "Outcome") -> Iterator[str]:
    if not (layers := outcome.sensitivity):
        return
    count, total = counted(len(layers), "layer"), sum(each["macs"] for each in layers) or 1
    yield f"The most sensitive of {count} in {outcome.name}, by the SQNR in dB with only that part quantized:"
    rows = [["Weights", "Activations", "Multiply-adds", "Layer"]]
    for each in layers[:_LAYERS_SHOWN]:
        weights = f"{each['weights_sqnr_db']:.1f}".replace("nan", "-")
        rows.append(
            [weights, f"{each['activations_sqnr_db']:.1f}", f"{each['macs'] / total:.1%}", each["layer"]]
        )
    yield from columns(rows, right=(0, 1, 2))


def _files(result: "Result") -> Iterator[str]:
    if result.skipped:
        yield f"Skipped {counted(len(result.skipped), 'bad sample')}."
    for each in result.outcomes:
        prefix = f"{each.name}: " if len(result.outcomes) > 1 else ""
        yield from (prefix + line for line in (each.tensorrt, each.speed) if line)
    if result.files:
        yield f"Wrote {', '.join(map(str, result.files))}."
    yield from (
        f"{each.name} was not written." for each in result.outcomes if _is_made(result) and not each.path
    )


def _verdicts(result: "Result") -> Iterator[str]:
    """The one that decides comes last."""
    best = result.outcomes[result.best]
    others = [each for each in result.outcomes if each is not best]
    yield from (f"{each.verdict.headline} {each.verdict.evidence}" for each in others if each.verdict)
    if best.verdict:
        ranking = f" It is the most accurate of the {len(result.outcomes)}." * bool(
            others and not _is_made(result)
        )
        yield f"{best.verdict.headline} {best.verdict.evidence}{ranking}"
        yield from filter(None, [best.verdict.remedy])


def _is_made(result: "Result") -> bool:
    """Whether the outcomes were made here, and not only evaluated."""
    return result.table is not None or result.model is not None
