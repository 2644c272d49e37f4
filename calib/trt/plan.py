"""What to build, and how its precisions reach the target's TensorRT. Both the builder and trtexec follow this."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum

from calib.audit.rules.qdq import check_release, features_of
from calib.errors import CalibError, notify, option, warn
from calib.files import PathLike
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.graph.patterns.layers import find_layers
from calib.graph.qdq import refuse_private_qdq
from calib.quantize.fit import require_fit, warn_of_erased_scores
from calib.quantize.float16 import float16_model
from calib.quantize.parser_lines import wrapped_layers
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.placement import place
from calib.quantize.plan.read_qdq import read_qdq
from calib.quantize.reference import Reference
from calib.runtime.tensorrt.network import names_to_pin
from calib.table.table import Table, as_table, origin_of
from calib.table.targets import FP8_COMPUTE_CAPABILITY, Feature, Release
from calib.text import counted
from calib.trt.gpus import Arch, parse_arch
from calib.trt.shapes import ShapeOptions, Shapes


class Route(str, Enum):
    """How the precisions reach the builder."""

    CACHE = "cache"
    EXPORT = "export"
    FLOAT16 = "fp16"
    DIRECT = "direct"


@dataclass(frozen=True)
class Settings:
    """The builder's options. `plan_build` settles those that follow from the model and the table."""

    int8: bool = False
    fp16: bool | None = None
    dla_core: int | None = None
    arch: Arch | None = None
    shapes: ShapeOptions = field(default_factory=ShapeOptions)
    libraries: tuple[PathLike, ...] = ()
    # Whether the precisions come from the model's types alone, and not from `int8` and `fp16`.
    typed: bool = False
    # The layers that must not run in INT8, as the parser names them.
    pinned: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        *,
        int8: bool = False,
        fp16: bool | None = None,
        dla_core: int | None = None,
        arch: str | None = None,
        shapes: Shapes = (),
        min_shapes: Shapes = (),
        max_shapes: Shapes = (),
        plugin_library: PathLike | Sequence[PathLike] = (),
    ) -> "Settings":
        """From the options as users give them."""
        return cls(
            int8,
            fp16,
            dla_core,
            None if arch is None else parse_arch(arch),
            ShapeOptions(min_shapes, shapes, max_shapes, for_dla=dla_core is not None),
            (plugin_library,) if isinstance(plugin_library, str | os.PathLike) else tuple(plugin_library),
        )

    @property
    def float_type(self) -> str:
        return "fp16" if self.fp16 else "fp32"


@dataclass(frozen=True)
class BuildPlan:
    """A build whose inputs have been checked against each other and against the TensorRT that it is for."""

    release: Release
    model: Model
    table: Table | None
    settings: Settings
    # Whether the table's scales go into a Q/DQ model, and not to the builder as a cache.
    exports: bool = False

    @property
    def route(self) -> Route:
        if self.table is not None:
            return Route.EXPORT if self.exports else Route.CACHE
        converts = self.settings.fp16 and self.settings.typed and not self.model.has_float16
        return Route.FLOAT16 if converts else Route.DIRECT

    @property
    def sources(self) -> tuple[PathLike, ...]:
        """The files that go into the engine, which must not be overwritten."""
        tables = [] if self.table is None else [origin_of(self.table).source]
        return (self.model.name, *self.model.weight_files, *tables, *self.settings.libraries)


def plan_build(
    release: Release,
    model_path: PathLike,
    table: Table | PathLike | None,
    asked: Settings,
    *,
    has_parser: bool = True,
) -> BuildPlan:
    """Only a build that `has_parser` can add a table's lines for the tensors that the parser makes."""
    model = load_model(model_path)
    if model.path is None:
        raise CalibError("TensorRT's parser reads a file. Write the model to one, and give its path.")
    table = None if table is None else fitting_table(model, table)
    if table is None and asked.int8 and not model.has_qdq:
        refuse_private_qdq(model, f"Drop {option('int8')}.")
        raise CalibError(
            f"{model.name} has no Q/DQ nodes, so {option('int8')} needs a table. "
            "Make one with `calib run`, and name it after the model."
        )
    features = features_of(model)
    # FP8 convolutions need a strongly typed network, and no other may mix INT8 with FP8.
    typed = not release.takes_tables or Feature.FP8 in features
    needs_parser = table is not None and not has_parser and bool(wrapped_layers(table, model))
    exports = typed or (needs_parser and release.takes(Feature.QDQ) and asked.dla_core is None)
    pinned = () if table is None else float_layers(model, table, as_cache=not exports)
    # Without FP16, the layers that a table leaves in float run in FP32, and so cannot stay on DLA.
    fp16 = bool(pinned) or asked.dla_core is not None if asked.fp16 is None else asked.fp16
    if asked.fp16 is None and typed and table is not None:
        # An export quantizes only the layers, and all between them would run in FP32.
        fp16 = fp16 or _passes_in_float16(model, table)
    settings = replace(
        asked,
        int8=table is not None or Feature.QDQ in features,
        # Without the flag, TensorRT 8 to 10 refuse a float16 model or run it in FP32.
        fp16=fp16 or model.has_float16,
        typed=typed,
        pinned=pinned,
    )
    plan = BuildPlan(release, model, table, settings, exports)
    _check_target(plan, features)
    if table is not None and plan.route is Route.CACHE:
        warn_of_erased_scores(table, model)
    if pinned and asked.fp16 is None:
        notify(
            f"Using FP16 for the {counted(len(pinned), 'layer')} that the table leaves in float.",
            expected=True,
        )
    elif fp16 and plan.route is Route.EXPORT and asked.fp16 is None:
        notify("Using FP16 for what is not quantized.", expected=True)
    return plan


def _passes_in_float16(model: Model, table: Table) -> bool:
    with suppress(CalibError):
        examples = Reference.on_generated_inputs(model, table).examples
        return bool(examples and float16_model(model, examples, table))
    return False


def fitting_table(model: Model, given: Table | PathLike) -> Table:
    table = as_table(given)
    remedy = f"Drop {origin_of(table).source or 'the table'}, or give the float model."
    if model.has_qdq:
        raise CalibError(f"{model.name} has Q/DQ nodes, with which TensorRT ignores a table. {remedy}")
    refuse_private_qdq(model, remedy)
    require_fit(model, table)
    return table


def float_layers(model: Model, table: Table, *, as_cache: bool = True) -> tuple[str, ...]:
    """The layers that `table` leaves in float by omitting lines, as the parser names them."""
    layers = find_layers(model.ir.graph)
    plan = (place_as_cache if as_cache else place)(model, layers, table)
    return tuple(names_to_pin(model, layers, plan.float_layers))


def _check_target(plan: BuildPlan, features: set[Feature]) -> None:
    release, settings, name = plan.release, plan.settings, plan.model.name
    dla, fp8 = settings.dla_core is not None, Feature.FP8 in features
    if dla and release.rtx:
        raise CalibError(
            f"{release} has no DLA. Drop {option('dla_core')}, or build with TensorRT on the Jetson."
        )
    if refusal := next(release.refusals(features | ({Feature.DLA} if dla else set())), None):
        raise CalibError(f"{name}: {' '.join(refusal)}")
    if fp8 and (dla or (settings.arch and settings.arch.number < FP8_COMPUTE_CAPABILITY)):
        raise CalibError(
            f"{name} is in FP8, which needs a GPU of compute capability {FP8_COMPUTE_CAPABILITY / 10} or later, "
            f"not {'DLA' if dla else settings.arch}. {Feature.FP8.remedy}"
        )
    if dla and not settings.fp16 and (settings.pinned or settings.typed or not settings.int8):
        raise CalibError(
            "DLA computes only in INT8 and FP16, and this build has layers in float. Allow FP16."
        )
    for finding in check_release(plan.model, release, dla):
        warn(f"{name}: {finding.message} {finding.remedy}")
    for cause, remedy in release.refusals(_kernels_needed(plan, fp8)):
        warn(f"{name}: {cause} {remedy}")


def _kernels_needed(plan: BuildPlan, fp8: bool) -> set[Feature]:
    """What a Q/DQ model needs to be fast. Without these it still builds."""
    is_ada = plan.settings.arch is not None and plan.settings.arch.number == FP8_COMPUTE_CAPABILITY
    if not plan.model.has_qdq or plan.release.takes(Feature.FP8_ATTENTION_ON_ADA):
        return set()
    layers = read_qdq(plan.model)[1].quantized_layers
    has_attention = any(layer.block for layer in layers)
    needs = {
        Feature.FP8_CONVOLUTIONS: fp8 and any(layer.op == "Conv" for layer in layers),
        Feature.FP8_ATTENTION_ON_ADA: fp8 and has_attention and is_ada,
        Feature.INT8_ATTENTION: not fp8 and has_attention,
    }
    return {feature for feature, is_needed in needs.items() if is_needed}
