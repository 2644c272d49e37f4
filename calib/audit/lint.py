"""Checks one table, or one Q/DQ model. The rules that need a model are imported late, as ONNX is slow to load."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from calib.audit.context import Context, ModelLike, StatisticsLike
from calib.audit.rules.table import check_file, check_repeats, check_scales
from calib.errors import CalibError, option
from calib.files import PathLike, is_onnx_file
from calib.findings import Finding, Findings
from calib.table.table import Table, as_table
from calib.table.targets import Feature, Release

if TYPE_CHECKING:
    from calib.graph.model import Model


class Lint(Findings):
    """The findings, and the forecast of speed, which is no fault and so is not among them."""

    speed: str | None = None


def lint(
    table: Table | PathLike,
    *,
    model: "ModelLike | None" = None,
    stats: "StatisticsLike | None" = None,
    trt_version: str | None = None,
    dla: bool = False,
    exclude: str | Iterable[str] = (),
) -> Lint:
    """Find what would fail a TensorRT build, or cost accuracy or speed. TensorRT itself is not needed.

    Args:
        table: A table or its path; or a Q/DQ model, as a path, a `ModelProto` or what `export` returns.
        model: The table's float model, to find missing and unknown tensors.
        stats: Statistics or their path, to find NaN, masks, dead tensors and erased scores.
        trt_version: The TensorRT version that will build the engine, such as "10.3".
        dla: Whether the engine is for DLA. Given a model, the layers that would leave DLA or INT8 are listed.
        exclude: What was left out of the table on purpose, as it was given to `calibrate`.

    Returns:
        A tuple of findings, each with a `rule`, `severity`, `tensor`, `message` and `remedy`. Those of one rule are
        in graph order if that is known, since the first bad scale often explains the rest. Its `speed` is a
        sentence on whether INT8 is likely to pay, if there is a model to judge that by.

    Example:
        errors = [each for each in calib.lint("model.cache", dla=True) if each.severity == "error"]
    """
    release = None if trt_version is None else Release.named(trt_version)
    refusals = release.refusals([Feature.DLA]) if release and dla else ()
    unsupported = [Finding("unsupported", "error", None, cause, remedy) for cause, remedy in refusals]
    source: Any = table.to_proto() if hasattr(table, "to_proto") else table
    if is_onnx_file(source) if isinstance(source, str | os.PathLike) else hasattr(source, "ir_version"):
        findings, speed = _lint_model(source, model, stats, release, dla)
    else:
        findings, speed = _lint_table(as_table(table), Context.of(model, stats), release, dla, exclude)
    result = Lint([*unsupported, *findings])
    result.speed = speed
    return result


def _lint_table(
    table: Table, context: Context, release: Release | None, dla: bool, exclude: str | Iterable[str]
) -> tuple[list[Finding], str | None]:
    # Only the statistics are held to the table here, since the wrong model is a finding of its own.
    Context(statistics=context.statistics).check_covers(table)
    findings, speed = [*check_file(table, release, dla), *_check_scales(table, context)], None
    if (model := context.model) is not None:
        from calib.audit.rules.coverage import check_coverage
        from calib.audit.rules.dla import check_dla
        from calib.graph.qdq import refuse_private_qdq

        refuse_private_qdq(model, "Give the float model.")
        findings += check_coverage(table, model, exclude)
        findings += check_dla(model, table) if dla and not model.has_qdq else ()
        if not (dla or any(each.severity == "error" for each in findings)):
            speed = _forecast(model, table)
    return [*findings, *_check_values(table, context)], speed


def _lint_model(
    source: Any,
    float_model: "ModelLike | None",
    stats: "StatisticsLike | None",
    release: Release | None,
    dla: bool,
) -> tuple[list[Finding], str | None]:
    from calib.audit.rules.dla import check_dla
    from calib.audit.rules.qdq import check_release, check_speed
    from calib.graph.load import load_model
    from calib.graph.qdq import check_quantizers, is_quantized, refuse_private_qdq
    from calib.quantize.fit import check_model_fits
    from calib.quantize.plan.read_qdq import read_qdq
    from calib.quantize.plan.speed import Costs

    given = load_model(source)
    refuse_private_qdq(given, "`calib build` accepts it, and reports each layer's precision.")
    if not (dla or is_quantized(given)):
        raise CalibError(
            f"{given.name} has no Q/DQ nodes, so it holds no scales. Give a table, with this file as "
            f"{option('model')}, or add {option('dla')} to check the model alone."
        )
    context = Context.of(given if float_model is None else float_model, stats)
    findings, speed = [*check_release(given, release, dla), *check_quantizers(given)], None
    if float_model is not None and context.model is not None:
        findings += check_model_fits(given, context.model)
    stripped, plan = read_qdq(given)
    if dla:
        findings += check_dla(stripped, None)
    elif given.has_qdq:
        findings += check_speed(given, stripped, plan, release)
        speed = Costs(stripped).forecast(plan)
    # Not every Q/DQ model holds INT8 scales.
    if (scales := _scales_in(source)) is not None:
        findings += [*_check_scales(scales, context), *_check_values(scales, context)]
    return findings, speed


def _check_scales(table: Table, context: Context) -> Iterator[Finding]:
    yield from sorted(check_scales(table), key=lambda finding: context.graph_key(finding.tensor or ""))
    yield from check_repeats(table)


def _check_values(table: Table, context: Context) -> Iterator[Finding]:
    """None of these compares a range with a histogram, which `tune` would have put out of date by rescaling."""
    if context.statistics is None:
        return
    from calib.stats.checks import check

    for finding in check(context.statistics, table):
        if finding.rule == "few-samples":  # The table may have been made from other samples.
            yield replace(finding, severity="info")
        elif finding.rule == "mixed-ranges" and finding.tensor in context.statistics.head:
            # With a model, the rule erased-scores reports this error.
            yield finding if context.model else replace(finding, severity="error")
        else:
            yield finding


def _forecast(model: "Model", table: Table) -> str | None:
    from calib.graph.patterns.layers import find_layers
    from calib.quantize.plan.cache import place_as_cache
    from calib.quantize.plan.speed import Costs

    layers = find_layers(model.ir.graph)
    return Costs(model).forecast(place_as_cache(model, layers, table)) if layers else None


def _scales_in(model: Any) -> Table | None:
    with suppress(CalibError):
        if isinstance(model, str | os.PathLike):
            return Table.read(model)
        return Table.from_bytes(model.SerializeToString())
    return None
