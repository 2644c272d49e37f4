"""From a model and a table to an engine, in whichever way the installed TensorRT supports."""

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir

from calib.audit.rules import support
from calib.errors import CalibError, warn
from calib.files import PathLike, check_writable, write_bytes
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.graph.saving import save
from calib.quantize.export import export
from calib.quantize.float16 import float16_model
from calib.quantize.reuse import check_reusable, warn_of_erased_scores
from calib.table.table import Table, origin_of
from calib.table.targets import FP8_COMPUTE_CAPABILITY, Feature, Release
from calib.trt.builder import Engine, Settings, build_engine
from calib.trt.explain import Explanation, explain


class Route(str, Enum):
    """How the precision reaches the builder."""

    CACHE = "cache"
    EXPORT = "export"
    FLOAT16 = "fp16"
    DIRECT = "direct"


@dataclass(frozen=True)
class Build:
    """A build whose inputs have been checked against each other and against the TensorRT that it is for."""

    release: Release
    model: Model
    table: Table | None
    engine: Path
    settings: Settings

    @property
    def route(self) -> Route:
        if self.table is not None:
            return Route.CACHE if self.release.takes_tables else Route.EXPORT
        converts = self.settings.fp16 and not (self.release.takes_tables or support.uses_float16(self.model))
        return Route.FLOAT16 if converts else Route.DIRECT

    @property
    def sources(self) -> tuple[PathLike, ...]:
        """The files that go into the engine, which must not be overwritten."""
        tables = [] if self.table is None else [origin_of(self.table).source]
        return (self.model.name, *self.model.weight_files, *tables, *self.settings.libraries)


def plan_build(
    release: Release, model_path: Path, table_path: Path | None, engine: Path, settings: Settings
) -> Build:
    model = load_model(model_path)
    table = None if table_path is None else Table.read(table_path)
    if table is not None:
        remedy = f"Drop {table_path}, or give the float model."
        if model.has_qdq:
            raise CalibError(f"{model.name} has Q/DQ nodes, with which TensorRT ignores a table. {remedy}")
        support.refuse_private_qdq(model, remedy)
        check_reusable(table, model, "Make one for this model with `calib run`.")
    elif settings.int8 and not model.has_qdq:
        support.refuse_private_qdq(model, "Drop --int8.")
        raise CalibError(
            f"{model.name} has no Q/DQ nodes, so --int8 needs a table. "
            "Make one with `calib run`, and name it after the model."
        )
    features = support.features_of(model)
    fp8 = Feature.FP8 in features
    settings = replace(
        settings,
        int8=table is not None
        or (model.has_qdq and (not fp8 or ir.DataType.INT8 in support.stored_types(model))),
        fp8=fp8,
        # Without the flag, TensorRT 8 to 10 refuse a float16 model or run it in FP32.
        fp16=settings.fp16 or (release.takes_tables and support.uses_float16(model)),
        shapes=replace(settings.shapes, for_dla=settings.dla_core is not None),
    )
    build = Build(release, model, table, engine, settings)
    _check_target(build, features)
    if table is not None and build.route is Route.CACHE:
        warn_of_erased_scores(table, model)
    return build


def run_build(trt: Any, build: Build) -> tuple[Engine, Explanation]:
    """Build the engine, write it, and explain it."""
    check_writable(build.engine, inputs=build.sources)
    with TemporaryDirectory(prefix="calib-") as folder:
        onnx_file = _model_to_parse(build, Path(folder, "model.onnx"))
        table = build.table if build.route is Route.CACHE else None
        engine = build_engine(trt, onnx_file, build.settings, table=table, source=build.model.name)
        write_bytes(build.engine, engine.plan.tobytes())
        parsed = build.model if build.route in (Route.CACHE, Route.DIRECT) else load_model(onnx_file)
        explanation = explain(engine.kernels, parsed, engine.ranges)
    return engine, replace(explanation, quantized=build.settings.int8 or build.settings.fp8)


def _model_to_parse(build: Build, scratch: Path) -> Path:
    if build.table is not None and build.route is Route.EXPORT:
        export(build.model, build.table, scratch, fp16=build.settings.fp16)
    elif build.route is Route.FLOAT16:
        save(float16_model(build.model).ir, scratch)
    else:
        return Path(build.model.name)
    return scratch


def _check_target(build: Build, features: set[Feature]) -> None:
    release, settings, name = build.release, build.settings, build.model.name
    dla = settings.dla_core is not None
    if dla and release.rtx:
        raise CalibError(f"{release} has no DLA. Drop --useDLA, or build with TensorRT on the Jetson.")
    if refusal := next(release.refusals(features | ({Feature.DLA} if dla else set())), None):
        raise CalibError(f"{name}: {' '.join(refusal)}")
    if settings.fp8 and (dla or (settings.arch and settings.arch.number < FP8_COMPUTE_CAPABILITY)):
        raise CalibError(
            f"{name} is in FP8, which needs a GPU of compute capability {FP8_COMPUTE_CAPABILITY / 10} or later, "
            f"not {'DLA' if dla else settings.arch}. {Feature.FP8.remedy}"
        )
    if dla and not (settings.int8 or settings.fp16):
        raise CalibError("DLA computes only in INT8 and FP16. Give a table, --fp16 or both.")
    for finding in support.check_release(build.model, release, dla):
        warn(f"{name}: {finding.message} {finding.remedy}")
