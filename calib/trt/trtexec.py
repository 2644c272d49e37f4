"""`build_commands`: the trtexec lines that build, time and export an engine and its FP16 baseline elsewhere."""

import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calib.errors import CalibError, notify, option, warn
from calib.files import PathLike, read_bytes
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.graph.saving import source_name
from calib.outputs import ENGINE, QUANTIZED_MODEL, check_outputs
from calib.quantize.fit import check_model_fits, check_table_fits
from calib.quantize.parser_lines import wrapped_layers
from calib.runtime.tensorrt.bindings import import_tensorrt, release_of
from calib.runtime.tensorrt.network import DYNAMIC_ENTRY
from calib.table.header import DEFAULT_VERSION, ENTROPY2, dotted, make_header, parse_header, parse_version
from calib.table.table import TABLE, Table, origin_of
from calib.table.targets import Release
from calib.text import some
from calib.trt.gpus import Arch
from calib.trt.plan import BuildPlan, Route, Settings, plan_build
from calib.trt.shapes import format_shape

# The versions whose trtexec first had an option.
_LAYER_INFO, _LAYER_PRECISIONS, _STATIC_PLUGINS = (8, 2), (8, 4), (8, 6)
# A table from before this version is likelier to be an old one than to be for an old target.
_OLDEST_ASSUMED = (8,)


@dataclass(frozen=True)
class Commands:
    """Lines for a POSIX shell. The first two run on the target, and the third wherever their files are."""

    command: str
    baseline_command: str | None = None
    explain_command: str | None = None


def build_commands(
    model: PathLike,
    table: PathLike | None = None,
    *,
    output: PathLike,
    trt_version: str | None = None,
    baseline: PathLike | None = None,
    **options: Any,
) -> Commands:
    """The trtexec commands that build and time an engine on another machine, and an FP16 one to compare with.

    Args:
        model: An ONNX file, either float or with Q/DQ nodes.
        table: The path of the float model's calibration table.
        output: The engine that the command writes. The other files are named after it.
        trt_version: The target's TensorRT. The default is the installed one, else the table's, else 10.3.
        baseline: The model for the FP16 engine, if `model` has Q/DQ nodes and calib does not find its source.
        options: As for `build`.

    Example:
        print(calib.build_commands("model.onnx", "model.cache", output="model.engine", trt_version="10.3").command)
    """
    if isinstance(table, Table):
        raise CalibError("trtexec reads a file. Write the table to one, and give its path.")
    asked, engine = Settings.of(**options), os.fspath(output)
    plan = plan_build(_release(asked.arch, trt_version, table), model, table, asked, has_parser=False)
    shapes = _shape_options(plan)
    command = _line(plan, engine, shapes)
    fp16_plan, path = _baseline_plan(plan, baseline), Path(engine)
    fp16_engine = str(path.with_stem(f"{path.stem}.fp16"))
    baseline_command = None if fp16_plan is None else _line(fp16_plan, fp16_engine, shapes)
    if plan.settings.int8 and not plan.settings.fp16 and plan.route is not Route.CACHE and asked.fp16 is None:
        where = " of `calib export` or `calib tune`" * plan.settings.typed
        notify(
            f"What is not quantized runs in FP32, which costs speed. For FP16, use {option('fp16')}{where}."
        )
    if not plan.release.has_reached(_LAYER_INFO):
        return Commands(command, baseline_command)
    words = ["calib", "build", _exported(engine) if plan.route is Route.EXPORT else plan.model.name]
    if table is not None and plan.route is Route.CACHE:
        words.append(os.fspath(table))
    words += ["--layer-info", _layer_info(engine), "--profile", _profile(engine)]
    if fp16_plan is not None:
        words += [
            "--baseline-layer-info",
            _layer_info(fp16_engine),
            "--baseline-profile",
            _profile(fp16_engine),
        ]
    if usual := shapes.get("--optShapes"):
        words += ["--shapes", usual]
    return Commands(command, baseline_command, shell_words(words))


def shell_words(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """calib prints no unusual space or control character, so the shell's printf must make those."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = "".join(
        each
        if each.isprintable() and each != "\\"
        else "".join(f"\\0{byte:03o}" for byte in os.fsencode(each))
        for each in word
    )
    return f'"$(printf %b {shlex.quote(escaped)})"'


def _release(arch: Arch | None, version: str | None, table: PathLike | None) -> Release:
    if version is not None:
        return Release.named(version)
    if arch is not None and arch.has_tensorrt_rtx:
        return Release("", rtx=True)
    try:
        return release_of(import_tensorrt("trtexec", rtx=False))
    except CalibError:
        stated = None if table is None else parse_header(Table.read(table).header).version
        return Release(dotted(stated) if stated and stated >= _OLDEST_ASSUMED else DEFAULT_VERSION)


def _baseline_plan(plan: BuildPlan, baseline: PathLike | None) -> BuildPlan | None:
    typed = not plan.release.takes_tables
    wanted = "a float16 model, as `calib tune --precision fp16` writes" if typed else "the float model"
    if baseline is not None:
        given = load_model(baseline)
        if given.has_qdq or (result := _in_fp16(plan, given)) is None:
            raise CalibError(f"{baseline} cannot give the FP16 engine of {plan.release}. Give {wanted}.")
        if any(each.severity == "error" for each in check_model_fits(plan.model, given)):
            raise CalibError(f"{baseline} has other inputs or outputs than {plan.model.name}. Give {wanted}.")
        return result
    if not plan.settings.int8:
        return None
    source = plan.model if plan.table is not None else _source_of(plan.model)
    result = None if source is None else _in_fp16(plan, source)
    if result is None:
        notify(f"For an FP16 engine to compare with, give {option('baseline')} {wanted}.", expected=True)
    return result


def _source_of(quantized: Model) -> Model | None:
    """The float model that calib made this one from, if it lies unchanged beside it or in the working folder."""
    if name := Path(source_name(quantized)).name:
        for path in (Path(quantized.name).with_name(name), Path(name)):
            with suppress(CalibError):
                source = load_model(path)
                if not (source.has_qdq or any(check_model_fits(quantized, source))):
                    return source
    return None


def _in_fp16(plan: BuildPlan, model: Model) -> BuildPlan | None:
    """Where no flag sets the precision, an export with every layer excluded gives the float16 model."""
    settings = replace(plan.settings, int8=False, fp16=True, pinned=(), typed=not plan.release.takes_tables)
    if not settings.typed or model.has_float16:
        return BuildPlan(plan.release, model, None, settings)
    # An export needs a table, as which a Q/DQ model in INT8 serves too.
    with suppress(CalibError):
        table = plan.table or Table.read(plan.model.name)
        if not any(each.severity == "error" for each in check_table_fits(table, model)):
            return BuildPlan(plan.release, model, table, settings, exports=True)
    return None


def _line(plan: BuildPlan, engine: str, shapes: Mapping[str, str]) -> str:
    """trtexec's command, after those that prepare and check its input."""
    settings, release = plan.settings, plan.release
    onnx_file, cache, preparation = _inputs(plan, engine)
    made = [(engine, ENGINE)]
    if preparation:
        made.append((cache, TABLE) if cache else (onnx_file, QUANTIZED_MODEL))
    # The line may be for another machine, so only what is here already can be checked.
    check_outputs([(path, kind) for path, kind in made if Path(path).exists()], inputs=plan.sources)

    words = ["tensorrt_rtx" if release.rtx else "trtexec", f"--onnx={onnx_file}", f"--saveEngine={engine}"]
    if not settings.typed:
        words += ["--int8"] * settings.int8 + ["--fp16"] * bool(settings.fp16)
    elif release.takes_tables:
        words.append("--stronglyTyped")
    if cache is not None:
        words += [f"--calib={cache}", *_pins(plan)]
    if settings.dla_core is not None:
        words += [f"--useDLACore={settings.dla_core}", "--allowGPUFallback"]
    if release.rtx and settings.arch is not None:
        words.append(f"--computeCapabilities={settings.arch.number}")
    words += [f"{flag}={value}" for flag, value in shapes.items()]
    words += [f"{_library_flag(release, path)}={path}" for path in settings.libraries]
    if release.has_reached(_LAYER_INFO):
        words += ["--profilingVerbosity=detailed", "--separateProfileRun"]
        words += [f"--exportLayerInfo={_layer_info(engine)}", f"--exportProfile={_profile(engine)}"]
    # If its cache is missing, empty or of another calibrator, trtexec calibrates on noise and carries on.
    check = f"grep -q {ENTROPY2} < {_quoted(cache)}" if cache else ""
    return " && ".join(filter(None, [shell_words(preparation), check, shell_words(words)]))


def _inputs(plan: BuildPlan, engine: str) -> tuple[str, str | None, list[str]]:
    """The model and the cache to give trtexec, and the command that makes one of them."""
    model, table, release, settings = plan.model.name, plan.table, plan.release, plan.settings
    if plan.route is Route.FLOAT16:
        raise CalibError(
            f"For this build, {release} needs a model that is float16 already, and {model} is not. Make one with "
            f"{option('fp16')} of `calib export` or `calib tune`, or let `calib build` convert it on the target."
        )
    if table is None:
        return model, None, []
    origin = origin_of(table)
    if plan.route is Route.EXPORT:
        exported = _exported(engine)
        flags = ["--fp16"] * bool(settings.fp16 and settings.typed) + ["--exclude", "*"] * (not settings.int8)
        return exported, None, ["calib", "export", model, origin.source, "-o", exported, *flags]
    if layers := wrapped_layers(table, plan.model):
        warn(
            f"{origin.source} has no scales for the tensors that the parser adds around {some(layers, 3)}, so "
            "trtexec may run those in float. `calib build` on the target adds the scales."
        )
    # A header for 10.13.3 suits the target "10.13", and one rewritten for 10.13.0 might not.
    stated, wanted = parse_header(table.header), parse_version(release.version)
    version = stated.version if stated.version and stated.version[: len(wanted)] == wanted else wanted
    if origin.verbatim is not None and table.header == make_header(dotted(version)):
        return model, origin.source, []
    cache = f"{engine}.cache"
    header = ["--trt-version", dotted(version), "--algorithm", "entropy2"]
    return model, cache, ["calib", "convert", origin.source, "-o", cache, "--to", "tensorrt", *header]


def _pins(plan: BuildPlan) -> list[str]:
    """The options that keep the table's float layers in float."""
    can_pin = plan.release.has_reached(_LAYER_PRECISIONS)
    names = [name for name in plan.settings.pinned if can_pin and "," not in name and "'" not in name]
    if left := [name for name in plan.settings.pinned if name not in names]:
        cause = (
            "takes no comma or quote in a name" if can_pin else "can set a layer's precision only from 8.4"
        )
        warn(f"trtexec {cause}, so only the table's missing lines keep {some(left, 3)} in float.")
    precisions = ",".join(f"{name}:{plan.settings.float_type}" for name in names)
    return ["--precisionConstraints=prefer", f"--layerPrecisions={precisions}"] if names else []


def _shape_options(plan: BuildPlan) -> dict[str, str]:
    ranges = plan.settings.shapes.ranges_for(plan.model)
    # trtexec wants a name that holds a colon in quotes.
    named = {f"'{name}'" if ":" in name else name: shapes for name, shapes in ranges.items()}
    columns = {"--minShapes": "smallest", "--optShapes": "usual", "--maxShapes": "largest"}
    return {
        flag: ",".join(f"{name}:{format_shape(getattr(shapes, which))}" for name, shapes in named.items())
        for flag, which in columns.items()
        if ranges
    }


def _library_flag(release: Release, path: PathLike) -> str:
    """The library may be on the target machine only; most register their plugins when loaded."""
    if not release.has_reached(_STATIC_PLUGINS):
        return "--plugins"
    dynamic = Path(path).is_file() and DYNAMIC_ENTRY.encode() in read_bytes(path, 2**32)
    return "--dynamicPlugins" if dynamic else "--staticPlugins"


def _exported(engine: str) -> str:
    return f"{engine}.onnx"


def _layer_info(engine: str) -> str:
    return f"{engine}.layers.json"


def _profile(engine: str) -> str:
    return f"{engine}.profile.json"
