"""Checks one table, or one Q/DQ model."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from calib.audit.commands import Commands, ending_in
from calib.audit.context import Context, ModelLike, StatisticsLike
from calib.audit.rules.scales import check_repeats, check_scales
from calib.audit.rules.target import check_dla_release, check_target
from calib.errors import CalibError
from calib.files import PathLike
from calib.findings import Finding, Findings, Severity
from calib.table.header import dotted, parse_version
from calib.table.table import Table, as_table, is_onnx_file
from calib.table.targets import Release
from calib.wildcards import matching

if TYPE_CHECKING:
    from calib.graph.model import Model


def lint(
    table: Table | PathLike,
    *,
    model: "ModelLike | None" = None,
    stats: "StatisticsLike | None" = None,
    trt_version: str | None = None,
    dla: bool = False,
    exclude: str | Iterable[str] = (),
) -> Findings:
    """Find what would fail a TensorRT build, or cost accuracy or speed. TensorRT itself is not needed.

    Args:
        table: A table or its path; or a Q/DQ model, as a path, a `ModelProto` or what `export` returns.
        model: The table's float model, to find missing and unknown tensors.
        stats: Statistics or their path, to find clipping and wasted range.
        trt_version: The TensorRT version that will build the engine, such as "10.3".
        dla: Whether the engine is for DLA. Given a model, the layers that would leave DLA or INT8 are listed.
        exclude: The tensors that were left out of the table on purpose, as names, operators or wildcards.

    Returns:
        A tuple of findings, each with a `rule`, `severity`, `tensor`, `message` and `remedy`. Those of one rule are
        in graph order if that is known, since the first bad scale often explains the rest.

    Example:
        errors = [each for each in calib.lint("model.cache", dla=True) if each.severity == "error"]
    """
    release = None if trt_version is None else Release(dotted(parse_version(trt_version)))
    findings = list(check_dla_release(release) if dla else ())
    source: Any = table.to_proto() if hasattr(table, "to_proto") else table
    if _is_model(source):
        from calib.graph.load import load_model

        given = load_model(source)
        context = Context.of(given if model is None else model, stats)
        # Not every Q/DQ model holds INT8 scales.
        scales = _scales_in(source)
        findings += _check_model(given, release, dla, Commands.of(scales or Table({}), context))
        if scales is not None:
            # The transformer warning is about tables, and does not apply to a Q/DQ model.
            values = (each for each in _check_values(scales, context) if each.rule != "transformer")
            findings += [*_check_scales(scales, context), *values]
        return Findings(findings)
    table, context = as_table(table), Context.of(model, stats)
    findings += [*check_target(table, release, dla, context), *_check_scales(table, context)]
    if context.model is not None:
        from calib.audit.rules.dla import check_dla
        from calib.audit.rules.graph import check_graph
        from calib.audit.rules.support import refuse_private_qdq

        refuse_private_qdq(context.model, "Give the float model.")
        findings += check_graph(table, context.model, matching(exclude, context.model.operators))
        findings += check_dla(context.model, table) if dla and not context.model.has_qdq else ()
    return Findings([*findings, *_check_values(table, context)])


def _check_scales(table: Table, context: Context) -> Iterator[Finding]:
    yield from sorted(check_scales(table), key=lambda finding: context.graph_key(finding.tensor or ""))
    yield from check_repeats(table)


def _check_values(table: Table, context: Context) -> Iterator[Finding]:
    """The warnings of `calib run`, with a finding for each tensor."""
    if (stats := context.statistics) is None:
        return
    from calib.audit.advice import advise
    from calib.stats.head import find_head

    # Only the statistics are checked here, since the wrong model is a finding of its own.
    Context(statistics=stats).check_covers(table)
    for advice in advise(stats, table, Commands.of(table, context)):
        if advice.rule == "few-samples":  # The table may have been made from other samples.
            continue
        severity: Severity = "info" if advice.grade == "note" else "warning"
        # With a model, the rule erased-scores reports this error.
        if (
            advice.rule == "mixed-ranges"
            and not context.model
            and advice.tensors.keys() & find_head(stats.tensors)
        ):
            severity = "error"
        remedy = "This is severe. " * (advice.grade == "severe") + ending_in(advice.remedy, advice.command)
        for tensor, message in advice.tensors.items() or [(None, advice.message)]:
            yield Finding(advice.rule, severity, tensor, message, remedy)


def _check_model(model: "Model", release: Release | None, dla: bool, commands: Commands) -> Iterator[Finding]:
    from calib.audit.rules.dla import check_dla
    from calib.audit.rules.speed import check_speed
    from calib.audit.rules.support import check_quantizers, check_release, is_quantized, refuse_private_qdq
    from calib.quantize.plan.read_qdq import read_qdq

    refuse_private_qdq(model, "`calib build` accepts it, and reports each layer's precision.")
    if not (dla or is_quantized(model)):
        raise CalibError(
            f"{model.name} has no Q/DQ nodes, so it holds no scales. Give a table and pass this file as --model, "
            "or add --dla to check the model alone."
        )
    findings = [*check_release(model, release, dla), *check_quantizers(model)]
    if dla:
        findings += check_dla(read_qdq(model)[0], None)
    elif model.has_qdq:
        findings += check_speed(model, release)
    for each in findings:
        if each.rule == "dla-qdq":
            yield _with_command(each, commands.to_float_model())
        elif "`calib tune`" in each.remedy:
            yield _with_command(each, commands.tune(*["--fp16"] * ("--fp16" in each.remedy)))
        else:
            yield each


def _with_command(finding: Finding, command: str | None) -> Finding:
    """These remedies need the calibration data, which only statistics can name."""
    hint = f"{finding.remedy} If you give lint --stats, it can print the whole command."
    return replace(finding, remedy=ending_in(finding.remedy, command) if command else hint)


def _is_model(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return is_onnx_file(given)
    return hasattr(given, "ir_version")


def _scales_in(model: Any) -> Table | None:
    with suppress(CalibError):
        if isinstance(model, str | os.PathLike):
            return Table.read(model)
        return Table.from_bytes(model.SerializeToString())
    return None
