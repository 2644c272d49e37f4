"""`calib build`: a TensorRT engine from a model and its table."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from calib.audit.formatting import percent
from calib.audit.names import shortened
from calib.cli.output import Format, FormatOption, ReportOption, columns, show_result
from calib.errors import CalibError, notify
from calib.text import counted
from calib.trt.kernels import by_precision, in_words

if TYPE_CHECKING:
    from calib.trt.explain import Explanation

EXAMPLE = "calib build model.onnx model.cache -o model.engine --fp16"
_MOST_LAYERS, _MOST_KERNELS = 20, 5


def _shapes(name: str, trtexec_name: str, help: str) -> Any:
    return Option(name, trtexec_name, metavar="NAME:SHAPE", help=help, rich_help_panel="Dynamic inputs")


def _elsewhere(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="On another machine")


def command(
    model: Annotated[Path | None, Argument(help="An ONNX model, either float or with Q/DQ nodes.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="The engine file to write.")] = None,
    table: Annotated[Path | None, Argument(help="The float model's calibration table.")] = None,
    int8: Annotated[bool, Option("--int8", help="Require INT8. A table or Q/DQ nodes imply it.")] = False,
    fp16: Annotated[
        bool | None,
        Option(
            "--fp16/--no-fp16",
            help="Run what is not INT8 in FP16. Default: on DLA, and for a table that leaves layers in float or "
            "goes to TensorRT 11.",
        ),
    ] = None,
    dla_core: Annotated[
        int | None,
        Option("--dla-core", "--useDLA", "--useDLACore", min=0, help="Use this DLA core, with GPU fallback."),
    ] = None,
    arch: Annotated[
        str | None,
        Option(help="Build with TensorRT-RTX for this GPU, such as sm_89. It need not be present."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        _shapes(
            "--shapes", "--optShapes", "An input's optimal shape (x:8x3x640x640), or a shape tensor's values."
        ),
    ] = None,
    min_shapes: Annotated[
        list[str] | None, _shapes("--min-shapes", "--minShapes", "The minimum shape. Default: as --shapes.")
    ] = None,
    max_shapes: Annotated[
        list[str] | None, _shapes("--max-shapes", "--maxShapes", "The maximum shape. Default: as --shapes.")
    ] = None,
    plugin_library: Annotated[
        list[Path] | None, Option(metavar="LIB.so", help="Load a compiled plugin library. Can be repeated.")
    ] = None,
    print_command: Annotated[
        bool,
        _elsewhere(
            "Print the trtexec commands that build and time it and an FP16 baseline.", "--print-command"
        ),
    ] = False,
    trt_version: Annotated[
        str | None,
        _elsewhere("The TensorRT version for --print-command. Default: the installed one, or the table's."),
    ] = None,
    baseline: Annotated[
        Path | None, _elsewhere("The float model for --print-command's baseline. Default: MODEL's source.")
    ] = None,
    layer_info: Annotated[
        Path | None, _elsewhere("Explain this file from trtexec --exportLayerInfo instead of building.")
    ] = None,
    profile: Annotated[Path | None, _elsewhere("The kernels' times, from trtexec --exportProfile.")] = None,
    baseline_layer_info: Annotated[
        Path | None, _elsewhere("The FP16 engine's layers, to compare with.")
    ] = None,
    baseline_profile: Annotated[Path | None, _elsewhere("The FP16 engine's times, to compare with.")] = None,
    report: ReportOption = None,
    verbose: Annotated[bool, Option("--verbose", help="Show TensorRT's whole log.")] = False,
    format: FormatOption = Format.text,
) -> None:
    """Build a TensorRT engine, and explain which layers run in which precision."""
    from calib.trt.builder import build
    from calib.trt.explain import explain_engine
    from calib.trt.trtexec import build_commands

    if not print_command and (trt_version or baseline):
        raise CalibError("--trt-version and --baseline are only used by --print-command. Leave them out.")
    options: dict[str, Any] = {
        "int8": int8,
        "fp16": fp16,
        "dla_core": dla_core,
        "arch": arch,
        "shapes": shapes or (),
        "min_shapes": min_shapes or (),
        "max_shapes": max_shapes or (),
        "plugin_library": plugin_library or (),
    }
    if layer_info is not None:
        if output or print_command:
            raise CalibError(
                "--layer-info explains an existing engine. Give at most its model and its table."
            )
        engine = explain_engine(
            layer_info,
            profile,
            model=model,
            table=table,
            shapes=shapes or max_shapes or min_shapes or (),
            baseline_layer_info=baseline_layer_info,
            baseline_profile=baseline_profile,
            report=report,
        )
    elif profile or baseline_layer_info or baseline_profile:
        raise CalibError(
            "A profile or a baseline needs --layer-info, with the engine's --exportLayerInfo file."
        )
    elif model is None or output is None:
        raise CalibError(f"Name the model, and the engine to write with -o, as in: {EXAMPLE}")
    elif print_command:
        if report is not None:
            raise CalibError("--print-command builds nothing to report on. Leave out --report.")
        lines = build_commands(
            model, table, output=output, trt_version=trt_version, baseline=baseline, **options
        )
        # The engine's line is the last, so that a script of both ends with its exit code.
        show_result(format, asdict(lines), *filter(None, (lines.baseline_command, lines.command)))
        if lines.explain_command and format is Format.text:
            notify(f"Afterwards, copy the JSON files here and run: {lines.explain_command}", expected=True)
        return
    else:
        engine = build(model, table, output=output, report=report, verbose=verbose, **options)
    show_result(format, engine.to_dict(), engine.headline, *_summary(engine), *_details(engine))


def _summary(engine: "Explanation") -> Iterator[str]:
    yield f"Of {counted(len(engine.layers), 'weighted layer')}: {by_precision(engine.layers) or 'none'}."
    shares = [f"{percent(share)} {in_words(name)}" for name, share in engine.shares.items()]
    if uncounted := sum(layer.multiply_adds is None for layer in engine.layers):
        shares.append(f"not counted for {counted(uncounted, 'layer')} of unknown size")
    if shares:
        yield f"Multiply-adds: {', '.join(shares)}."
    if engine.attention:
        fused = [block for block in engine.attention if block.fused]
        kinds = f" ({by_precision(fused)})" if fused else ""
        yield f"Attention: {len(fused):,} of {counted(len(engine.attention), 'block')} fused{kinds}."
    if others := engine.with_role("other"):
        yield f"Other kernels: {by_precision(others)}."
    if engine.ms and not engine.comparison:
        yield f"Time: {engine.ms:.3g} ms, as the sum of the kernels' times."


def _details(engine: "Explanation") -> Iterator[str]:
    from calib.trt.trtexec import shell_words

    pinned = [("", each.precision.upper(), each.name) for each in engine.fallbacks if engine.is_pinned(each)]
    others = [
        ("", each.precision.upper(), each.name) for each in engine.fallbacks if not engine.is_pinned(each)
    ]
    yield from _listing("Left in float by the table:", pinned)
    yield from _listing(f"Fell back from {'FP8' if 'fp8' in engine.shares else 'INT8'}:", others)
    if comparison := engine.comparison:
        rows = [
            (
                "",
                f"{each.ms:.3f} ms",
                f"from {each.baseline_ms:.3f}",
                each.precision.upper(),
                shortened(each.name, 80),
            )
            for each in comparison.slower
        ]
        yield from _listing("Slower than in the baseline, with their reformats:", rows)
        if comparison.exclude:
            yield f"To try: {shell_words(word for name in comparison.exclude for word in ('--exclude', name))}"
    elif engine.ms:
        slowest = sorted(engine.kernels, key=lambda kernel: -(kernel.ms or 0))[:_MOST_KERNELS]
        yield "Slowest kernels:"
        kernels = (("", f"{k.ms or 0:.3f} ms", k.precision.upper(), shortened(k.name, 80)) for k in slowest)
        yield from columns(kernels, right=[1])
    for finding in engine.findings:
        yield from ("", f"{finding.severity}: {finding.message}", f"  {finding.remedy}")


def _listing(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from (title, *columns(rows[:_MOST_LAYERS]))
    if len(rows) > _MOST_LAYERS:
        yield f"  ... and {len(rows) - _MOST_LAYERS:,} more (--format json lists all)"
