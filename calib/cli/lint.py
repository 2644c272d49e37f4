"""`calib lint`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from calib.audit.lint import lint
from calib.cli.output import FINDING, Format, FormatOption, columns, show_result
from calib.findings import Finding, Findings, tally

EXAMPLE = "calib lint model.cache --model model.onnx --trt-version 10.3 --dla"

_LINES_PER_RULE = 20


def command(
    table: Annotated[Path, Argument(metavar="TABLE", help="A table in any format, or a Q/DQ model.")],
    model: Annotated[Path | None, Option(help="The float ONNX model, to check the tensor names.")] = None,
    stats: Annotated[Path | None, Option(help="Statistics from calib run, to check the values.")] = None,
    trt_version: Annotated[str | None, Option(help="The TensorRT version that builds the engine.")] = None,
    dla: Annotated[bool, Option("--dla", help="Check for DLA, and list the layers that fall back.")] = False,
    exclude: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="What was left out on purpose, by name, operator or wildcard. Can be repeated.",
        ),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on warnings too.")] = False,
    format: FormatOption = Format.text,
) -> None:
    """Check a table or Q/DQ model for build failures and lost accuracy or speed. Exits with 1 on errors."""
    findings = lint(table, model=model, stats=stats, trt_version=trt_version, dla=dla, exclude=exclude or ())
    content = {"findings": [asdict(finding) for finding in findings], "speed": findings.speed}
    show_result(format, content, *([findings.speed, ""] if findings.speed else ()), *_text(findings))
    if {finding.severity for finding in findings} & ({"error", "warning"} if strict else {"error"}):
        raise Exit(FINDING)


def _text(findings: Findings) -> list[str]:
    counts: Counter[str] = Counter()
    rows = []
    remedies: dict[tuple[str, str], None] = {}
    totals = Counter(finding.rule for finding in findings)
    for finding in findings:
        counts[finding.rule] += 1
        if counts[finding.rule] <= _LINES_PER_RULE or finding.severity == "error":
            rows.append((finding.severity, finding.rule, _sentence(finding)))
            remedies[finding.rule, finding.remedy] = None
        elif counts[finding.rule] == _LINES_PER_RULE + 1:
            rest = f"... and {totals[finding.rule] - _LINES_PER_RULE:,} more (--format json lists all)"
            rows.append((finding.severity, finding.rule, rest))
    if not rows:
        return [tally(findings)]
    return [*columns(rows), "", "Remedies", *(f"  {line}" for line in columns(remedies)), "", tally(findings)]


def _sentence(finding: Finding) -> str:
    """The message, prefixed with the tensor's name unless it starts with that already."""
    if finding.tensor is None or finding.message.startswith(f"'{finding.tensor}'"):
        return finding.message
    return f"{finding.tensor}: {finding.message}"
