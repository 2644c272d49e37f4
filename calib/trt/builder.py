"""Drives TensorRT's builder: one ONNX model in, one engine out."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from calib.errors import CalibError
from calib.files import PathLike
from calib.quantize.parser_lines import with_parser_lines
from calib.runtime.tensorrt.bindings import release_of
from calib.runtime.tensorrt.callbacks import serving
from calib.runtime.tensorrt.failure import Failure
from calib.runtime.tensorrt.log import Transcript, logger_for
from calib.table.header import ENTROPY2
from calib.table.table import Table
from calib.trt.gpus import Arch
from calib.trt.kernels import Kernel, kernels_in_json, kernels_in_log
from calib.trt.network import parsed, refusal
from calib.trt.progress import reporting_progress
from calib.trt.shapes import ShapeFlags, ShapeRange


@dataclass(frozen=True)
class Settings:
    """The builder's options. Only TensorRT 8 to 10 have precision flags; later ones are strongly typed."""

    int8: bool = False
    fp8: bool = False
    fp16: bool = False
    dla_core: int | None = None
    arch: Arch | None = None
    shapes: ShapeFlags = field(default_factory=ShapeFlags)
    libraries: tuple[PathLike, ...] = ()


@dataclass(frozen=True)
class Engine:
    """A serialized engine, its kernels, and the shapes that it was built for."""

    plan: memoryview = field(repr=False)
    kernels: list[Kernel] = field(repr=False)
    ranges: dict[str, ShapeRange]
    warnings: tuple[str, ...]


def build_engine(
    trt: Any, model: PathLike, settings: Settings, *, table: Table | None = None, source: str = "model"
) -> Engine:
    """Build `model`, an ONNX file that errors call `source`. Only TensorRT 8 to 10 take a `table`."""
    failure = Failure()
    with failure.keeping_interrupts(), parsed(trt, model, source, settings.libraries) as (builder, network):
        transcript = logger_for(trt).transcript
        config = _configure(trt, builder, settings)
        ranges = _ranges(network, settings.shapes)
        profile = _add_profile(builder, config, ranges)
        if table is not None:
            # DLA and trtexec take only this calibrator's header, however the scales were found.
            config.int8_calibrator = _calibrator = serving(trt, with_parser_lines(table, network), ENTROPY2)
            if profile is not None:
                config.set_calibration_profile(profile)
        with reporting_progress(trt, config, failure):
            plan = builder.build_serialized_network(network, config)
    failure.check()
    if plan is None:
        raise refusal(f"{source}: {release_of(trt)} could not build it", transcript.cause())
    warnings = tuple(dict.fromkeys(transcript.warnings))
    return Engine(memoryview(plan), _kernels(trt, plan, transcript, settings, ranges), ranges, warnings)


def _configure(trt: Any, builder: Any, settings: Settings) -> Any:
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if release_of(trt).takes_tables:
        if settings.int8:
            config.set_flag(trt.BuilderFlag.INT8)
        if settings.fp8:
            config.set_flag(trt.BuilderFlag.FP8)
        if settings.fp16:
            config.set_flag(trt.BuilderFlag.FP16)
    if settings.dla_core is not None:
        _use_dla(trt, config, settings.dla_core, builder.num_DLA_cores)
    if settings.arch is not None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(_capability(trt, settings.arch), 0)
    return config


def _use_dla(trt: Any, config: Any, core: int, cores: int) -> None:
    if core >= cores:
        remedy = (
            f"Choose from 0 to {cores - 1}." if cores else "Build on the Jetson itself, or drop --useDLA."
        )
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


def _ranges(network: Any, flags: ShapeFlags) -> dict[str, ShapeRange]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shape_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    return flags.ranges({tensor.name: tuple(tensor.shape) for tensor in inputs}, shape_inputs)


def _add_profile(builder: Any, config: Any, ranges: dict[str, ShapeRange]) -> Any:
    if not ranges:
        return None
    profile = builder.create_optimization_profile()
    for name, shapes in ranges.items():
        set_range = profile.set_shape_input if shapes.are_values else profile.set_shape
        set_range(name, shapes.smallest, shapes.usual, shapes.largest)
    config.add_optimization_profile(profile)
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
