"""`calib build`: a TensorRT engine from a model and its table."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from calib.cli.engine_summary import present
from calib.cli.guard import check_output
from calib.cli.output import Format, FormatOption, ReportOption, show_result
from calib.errors import CalibError, warn
from calib.files import check_writable
from calib.runtime.tensorrt.bindings import import_tensorrt, release_of
from calib.runtime.tensorrt.log import TENSORRT_LOG
from calib.table.header import DEFAULT_VERSION, dotted, parse_version
from calib.table.targets import Release
from calib.text import counted
from calib.trt.builder import Settings
from calib.trt.gpus import parse_arch
from calib.trt.kernels import UNKNOWN, read_kernels
from calib.trt.shapes import ShapeFlags

EXAMPLE = "calib build model.onnx model.cache -o model.engine --fp16"
_MOST_WARNINGS = 10
_ROUTES = {
    "cache": "from the table",
    "export": "from a Q/DQ export of the table",
    "fp16": "from a float16 copy of the model",
    "direct": "from the model as it is",
}


def _shapes(name: str, trtexec_name: str, help: str) -> Any:
    return Option(name, trtexec_name, metavar="NAME:SHAPE", help=help, rich_help_panel="Dynamic inputs")


def command(
    model: Annotated[Path | None, Argument(help="An ONNX model, either float or with Q/DQ nodes.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="The engine file to write.")] = None,
    table: Annotated[Path | None, Argument(help="The float model's calibration table.")] = None,
    int8: Annotated[bool, Option("--int8", help="Require INT8. A table or Q/DQ nodes imply it.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="Run the layers that are not INT8 in FP16.")] = False,
    dla_core: Annotated[
        int | None, Option("--useDLA", "--useDLACore", min=0, help="Use this DLA core, with GPU fallback.")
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
        bool, Option("--print-command", help="Print the equivalent trtexec command instead of building.")
    ] = False,
    trt_version: Annotated[str | None, Option(help="The TensorRT version for --print-command.")] = None,
    layer_info: Annotated[
        Path | None, Option(help="Explain this file from trtexec --exportLayerInfo instead of building.")
    ] = None,
    profile: Annotated[
        Path | None, Option(help="Kernel times for --layer-info, from trtexec --exportProfile.")
    ] = None,
    report: ReportOption = None,
    verbose: Annotated[bool, Option("--verbose", help="Show TensorRT's whole log.")] = False,
    format: FormatOption = Format.text,
) -> None:
    """Build a TensorRT engine, and explain which layers run in which precision."""
    from calib.trt.routes import plan_build, run_build
    from calib.trt.trtexec import shell_line

    if trt_version is not None and (arch is not None or not print_command):
        raise CalibError("--trt-version is only used by --print-command without --arch. Leave it out.")
    settings = Settings(
        int8=int8,
        fp16=fp16,
        dla_core=dla_core,
        arch=None if arch is None else parse_arch(arch),
        shapes=ShapeFlags(min_shapes or (), shapes or (), max_shapes or ()),
        libraries=tuple(plugin_library or ()),
    )
    if layer_info is not None:
        if output or table or print_command:
            raise CalibError("--layer-info explains an existing engine. Give at most its model.")
        _explain_file(model, layer_info, profile, settings.shapes, report, format)
        return
    if profile is not None:
        raise CalibError("--profile needs --layer-info, with the same engine's --exportLayerInfo file.")
    if model is None or output is None:
        raise CalibError(f"Name the model, and the engine to write with -o, as in: {EXAMPLE}")
    if print_command:
        if report is not None:
            raise CalibError("--print-command builds nothing to report on. Leave out --report.")
        release = _release_to_print_for(settings, trt_version)
        line = shell_line(plan_build(release, model, table, output, settings))
        show_result(format, {"command": line}, line)
        return
    TENSORRT_LOG.setLevel(logging.DEBUG if verbose else logging.NOTSET)
    trt = import_tensorrt("--arch", rtx=True) if arch else import_tensorrt("calib build")
    build = plan_build(release_of(trt), model, table, output, settings)
    check_writable(output, report, inputs=build.sources)
    check_output(output, table)
    check_output(report, table)
    engine, explanation = run_build(trt, build)
    for message in engine.warnings[:_MOST_WARNINGS]:
        warn(f"TensorRT: {' '.join(message.split())}")
    if (more := len(engine.warnings) - _MOST_WARNINGS) > 0:
        warn(f"TensorRT gave {counted(more, 'more warning')}. --verbose shows them.")
    size, route = engine.plan.nbytes, build.route.value
    facts = {"engine": str(output), "bytes": size, "builder": str(build.release), "route": route}
    lead = f"Wrote {output} ({size / 1e6:.1f} MB) with {build.release}, {_ROUTES[route]}."
    present(explanation, output, lead, facts, report, format)


def _explain_file(
    model: Path | None,
    layer_info: Path,
    profile: Path | None,
    shapes: ShapeFlags,
    report: Path | None,
    format: Format,
) -> None:
    from calib.graph.load import load_model
    from calib.trt.explain import explain, explain_alone

    loaded = None if model is None else load_model(model)
    sources = (layer_info, profile, model, *(loaded.weight_files if loaded else ()))
    check_writable(report, inputs=tuple(filter(None, sources)))
    kernels = read_kernels(layer_info, profile)
    if loaded is None:
        explanation = explain_alone(kernels)
    else:
        explanation = explain(kernels, loaded, {} if shapes == ShapeFlags() else shapes.ranges_for(loaded))
        if {layer.precision for layer in explanation.layers} == {UNKNOWN}:
            raise CalibError(
                f"No layer of {model} is in that engine. Give the model that it was built from, or none."
            )
    lead = f"{layer_info} describes an engine of {counted(len(kernels), 'kernel')}."
    facts = dict.fromkeys(("engine", "bytes", "builder", "route"))
    present(explanation, layer_info, lead, facts, report, format)


def _release_to_print_for(settings: Settings, version: str | None) -> Release:
    if settings.arch is not None:
        return Release("", rtx=True)
    if version is not None:
        return Release(dotted(parse_version(version)))
    try:
        return release_of(import_tensorrt("trtexec", rtx=False))
    except CalibError:
        return Release(DEFAULT_VERSION)
