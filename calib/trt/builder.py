"""`build`: drives the installed TensorRT's builder, from a model and its table to an engine."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

from calib.errors import CalibError, notify, option, warn
from calib.files import PathLike
from calib.graph.load import load_model
from calib.graph.saving import save
from calib.outputs import ENGINE, REPORT, check_outputs, write_file
from calib.quantize.export import export
from calib.quantize.float16 import float16_model
from calib.quantize.parser_lines import with_parser_lines
from calib.runtime.tensorrt.bindings import (
    TENSORRT_LOG,
    Failure,
    Transcript,
    import_tensorrt,
    logger_for,
    release_of,
)
from calib.runtime.tensorrt.callbacks import serving
from calib.runtime.tensorrt.network import parsed, refusal
from calib.table.header import ENTROPY2
from calib.table.table import Table
from calib.text import counted, some
from calib.trt.explain import Built, Explanation, explain
from calib.trt.gpus import Arch
from calib.trt.kernels import Kernel, kernels_in_json, kernels_in_log
from calib.trt.plan import BuildPlan, Route, Settings, plan_build
from calib.trt.shapes import ShapeOptions, ShapeRange

NOTICE_SECONDS = 20.0
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Engine:
    """A serialized engine, its kernels, and the shapes that it was built for."""

    plan: memoryview = field(repr=False)
    kernels: list[Kernel] = field(repr=False)
    ranges: dict[str, ShapeRange]
    warnings: tuple[str, ...]


def build(
    model: PathLike,
    table: Table | PathLike | None = None,
    *,
    output: PathLike,
    report: PathLike | None = None,
    verbose: bool = False,
    **options: Any,
) -> Explanation:
    """Build an engine with the installed TensorRT, and explain which layers run in which precision.

    Args:
        model: An ONNX file, either float or with Q/DQ nodes.
        table: The float model's calibration table, or the path of one.
        output: Where to write the engine.
        report: Where to write an HTML report, if anywhere.
        verbose: Whether to pass TensorRT's whole log to the logger `calib.tensorrt`.
        options: `int8`, `fp16`, `dla_core`, `arch`, `shapes`, `min_shapes`, `max_shapes` and `plugin_library`,
            as on `calib build`.

    Example:
        calib.build("model.onnx", "model.cache", output="model.engine", fp16=True, shapes="8x3x224x224")
    """
    asked = Settings.of(**options)
    TENSORRT_LOG.setLevel(logging.DEBUG if verbose else logging.NOTSET)
    trt = _bindings_for(asked.arch)
    plan = plan_build(release_of(trt), model, table, asked)
    check_outputs([(output, ENGINE), (report, REPORT)], inputs=plan.sources)
    with TemporaryDirectory(prefix="calib-") as folder:
        onnx_file = _model_to_parse(plan, Path(folder, "model.onnx"))
        cache = plan.table if plan.route is Route.CACHE else None
        engine = build_engine(trt, onnx_file, plan.settings, table=cache, source=plan.model.name)
        write_file(output, engine.plan.tobytes(), ENGINE)
        source = plan.model if plan.route in (Route.CACHE, Route.DIRECT) else load_model(onnx_file)
        explanation = explain(str(output), engine.kernels, source, engine.ranges)
    for message in engine.warnings[:_MOST_WARNINGS]:
        warn(f"TensorRT: {' '.join(message.split())}")
    if (more := len(engine.warnings) - _MOST_WARNINGS) > 0:
        warn(f"TensorRT gave {counted(more, 'more warning')}. {option('verbose')} shows them.")
    explanation = replace(
        explanation,
        quantized=plan.settings.int8,
        pinned=plan.settings.pinned,
        built=Built(engine.plan.nbytes, plan.release, plan.route),
    )
    if report is not None:
        explanation.write_report(report)
    return explanation


def build_engine(
    trt: Any, model: PathLike, settings: Settings, *, table: Table | None = None, source: str = "model"
) -> Engine:
    """Build `model`, an ONNX file that errors call `source`. Only TensorRT 8 to 10 take a `table`."""
    failure = Failure()
    parsing = parsed(trt, model, source, settings.libraries, typed=settings.typed)
    with failure.keeping_interrupts(), parsing as (builder, network):
        transcript = logger_for(trt).transcript
        config = _configure(trt, builder, settings)
        ranges = _ranges(network, settings.shapes)
        if ranges:
            config.add_optimization_profile(_profile(builder, ranges))
        if table is not None:
            # DLA and trtexec take only this calibrator's header, however the scales were found.
            config.int8_calibrator = _calibrator = serving(trt, with_parser_lines(table, network), ENTROPY2)
            _pin(trt, network, config, settings)
            if ranges:
                # A profile of its own, as in trtexec, since TensorRT overwrites its min and max.
                fixed = {
                    name: replace(each, smallest=each.usual, largest=each.usual)
                    for name, each in ranges.items()
                }
                config.set_calibration_profile(_profile(builder, fixed))
        with _reporting_progress(trt, config, failure):
            plan = builder.build_serialized_network(network, config)
    failure.check()
    if plan is None:
        raise refusal(f"{source}: {release_of(trt)} could not build it", transcript.cause())
    warnings = tuple(dict.fromkeys(transcript.warnings))
    return Engine(memoryview(plan), _kernels(trt, plan, transcript, settings, ranges), ranges, warnings)


def _bindings_for(arch: Arch | None) -> Any:
    if arch is None:
        return import_tensorrt("Building an engine")
    if arch.is_jetson:
        raise CalibError(
            f"Only TensorRT-RTX builds for another machine, and it supports no Jetson. Build on the Jetson without "
            f"{option('arch')}, or print the trtexec command to run there."
        )
    return import_tensorrt(option("arch"), rtx=True)


def _model_to_parse(plan: BuildPlan, scratch: Path) -> Path:
    if plan.table is not None and plan.route is Route.EXPORT:
        export(plan.model, plan.table, scratch, fp16=bool(plan.settings.fp16))
    elif plan.route is Route.FLOAT16:
        save(float16_model(plan.model).model.ir, scratch)
    else:
        return Path(plan.model.name)
    return scratch


def _configure(trt: Any, builder: Any, settings: Settings) -> Any:
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if not settings.typed:
        if settings.int8:
            config.set_flag(trt.BuilderFlag.INT8)
        if settings.fp16:
            config.set_flag(trt.BuilderFlag.FP16)
    if settings.dla_core is not None:
        _use_dla(trt, config, settings.dla_core, builder.num_DLA_cores)
    if settings.arch is not None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(_capability(trt, settings.arch), 0)
    return config


def _pin(trt: Any, network: Any, config: Any, settings: Settings) -> None:
    """A missing line alone may not keep a layer in float: one that lacks only its output's can still read INT8."""
    if not settings.pinned:
        return
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    for name in layers.keys() & settings.pinned:
        layers[name].precision = trt.float16 if settings.fp16 else trt.float32
    if unknown := [name for name in settings.pinned if name not in layers]:
        warn(
            f"TensorRT's parser made no layer called {some(unknown, 3)}, so only the table keeps it in float."
        )


def _use_dla(trt: Any, config: Any, core: int, cores: int) -> None:
    if core >= cores:
        elsewhere = f"Build on the Jetson itself, or drop {option('dla_core')}."
        remedy = f"Choose from 0 to {cores - 1}." if cores else elsewhere
        raise CalibError(
            f"There is no DLA core {core}: {release_of(trt)} sees {cores or 'none'} here. {remedy}"
        )
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def _capability(trt: Any, arch: Arch) -> Any:
    members = trt.ComputeCapability.__members__
    known = {f"sm_{name[2:]}": value for name, value in members.items() if name[:2] == "SM"}
    if str(arch) not in known:
        raise CalibError(
            f"{release_of(trt)} does not build for {arch}. "
            f"Choose from {', '.join(known)}, or build with TensorRT on that GPU."
        )
    return known[str(arch)]


def _ranges(network: Any, options: ShapeOptions) -> dict[str, ShapeRange]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shape_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    return options.ranges({tensor.name: tuple(tensor.shape) for tensor in inputs}, shape_inputs)


def _profile(builder: Any, ranges: dict[str, ShapeRange]) -> Any:
    profile = builder.create_optimization_profile()
    for name, shapes in ranges.items():
        set_range = profile.set_shape_input if shapes.are_values else profile.set_shape
        set_range(name, shapes.smallest, shapes.usual, shapes.largest)
    return profile


def _kernels(
    trt: Any, plan: Any, transcript: Transcript, settings: Settings, ranges: dict[str, ShapeRange]
) -> list[Kernel]:
    """The engine's kernels, or none if the inspector fails, which must not lose a finished engine."""
    if release_of(trt).rtx:
        return kernels_in_log(transcript.layers)
    try:
        runtime = trt.Runtime(logger_for(trt))
        if settings.dla_core is not None:
            runtime.DLA_core = settings.dla_core
        engine = runtime.deserialize_cuda_engine(plan)
        inspector = engine.create_engine_inspector()
        # Without a context that has its shapes, the inspector gives no type for a dynamic tensor.
        with suppress(AttributeError, TypeError):
            if ranges:
                context = engine.create_execution_context()
                for name, shapes in ranges.items():
                    if not shapes.are_values:
                        context.set_input_shape(name, shapes.usual)
                inspector.execution_context = context
        return kernels_in_json(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    except (AttributeError, KeyError, TypeError, ValueError):
        return []


@contextmanager
def _reporting_progress(trt: Any, config: Any, failure: Failure) -> Iterator[None]:
    """Periodically report which step the builder is on, and cancel it once there is a `failure`.

    The notices come from a thread, since one step can take minutes and TensorRT 8 reports none.
    """
    phases: dict[str, tuple[int, int]] = {}
    if hasattr(trt, "IProgressMonitor"):
        config.progress_monitor = _monitor = _monitor_for(trt, phases, failure)
    start, finished = time.monotonic(), Event()

    def report() -> None:
        while not finished.wait(NOTICE_SECONDS):
            steps = [
                f"{name}, step {min(done + 1, of)} of {of}" for name, (done, of) in phases.copy().items()
            ]
            notify(f"Still building after {time.monotonic() - start:.0f} s. {'; '.join(steps[-2:])}".strip())

    reporter = Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


def _monitor_for(trt: Any, phases: dict[str, tuple[int, int]], failure: Failure) -> Any:
    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, _parent: str | None, steps: int) -> None:
            phases[name] = (0, steps)

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            if name in phases:
                phases[name] = (step + 1, phases[name][1])
            return failure.error is None

    return Monitor()
