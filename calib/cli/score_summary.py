"""A `Result` in the terminal, and the exit code that goes with it."""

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
        _breakdowns(measured[0]) if measured else (),
        *(_layers(each) for each in result.outcomes if each.path),
        *map(_sensitivity, result.outcomes),
        _verdicts(result),
    ]
    for number, lines in enumerate(filter(None, map(list, paragraphs))):
        yield from ["", *lines] if number else lines


def _steps(result: "Result") -> Iterator[str]:
    if result.steps:
        rows = [
            [each.name, f"{each.sqnr_db:.1f}", f"{each.loss:.2f}", "kept" * each.kept]
            for each in result.steps
        ]
        yield from columns([["Step", "SQNR dB", "Loss", "(a loss of up to 1 is good)"], *rows], right=(1, 2))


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
    if outcome.precision == "fp16" or not (floats := outcome.float_layers):
        return
    share = outcome.float_macs_share
    work = "" if share is None else f", with {share:.1%} of the multiply-adds"
    yield f"{outcome.name} leaves {counted(len(floats), 'layer')} in float{work}."
    by_reason: dict[str | None, list[str]] = {}
    for layer in floats:
        by_reason.setdefault(layer.reason, []).append(layer.name)
    yield from (f"  {some(names, 3)}: {reason}" for reason, names in by_reason.items())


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


def _verdicts(result: "Result") -> Iterator[str]:
    for each in result.outcomes:
        if each.verdict:
            yield f"{each.verdict.headline} {each.verdict.evidence}"
        yield from filter(None, (each.tensorrt, each.speed))
    if len(result.outcomes) > 1 and not result.files and not result.steps:
        yield f"The most accurate is {result.outcomes[result.best].name}."
    if result.files:
        yield f"Wrote {', '.join(map(str, result.files))}."
    if result.verdict and result.verdict.remedy:
        yield result.verdict.remedy
