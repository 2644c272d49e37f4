"""The trtexec command that builds the same engine."""

import shlex
from pathlib import Path

from calib.audit.rules.graph import wrapped_layers
from calib.errors import CalibError, warn
from calib.files import PathLike, check_writable, read_bytes
from calib.graph.model import Model
from calib.table.header import make_header, parse_version
from calib.table.table import origin_of
from calib.text import some
from calib.trt.creators import DYNAMIC_ENTRY
from calib.trt.routes import Build, Route
from calib.trt.shapes import Shape, ShapeFlags, format_shape


def shell_line(build: Build) -> str:
    """trtexec's command, after the calib command that prepares its input if it needs one."""
    settings, release = build.settings, build.release
    onnx_file, cache, preparation = _inputs(build)
    made = [str(build.engine), *([cache or onnx_file] if preparation else [])]
    # The line may be for another machine, so only what is here already can be checked.
    check_writable(*(path for path in made if Path(path).exists()), inputs=build.sources)
    words = [
        "tensorrt_rtx" if release.rtx else "trtexec",
        f"--onnx={onnx_file}",
        f"--saveEngine={build.engine}",
    ]
    if release.takes_tables:
        words += ["--int8"] * settings.int8 + ["--fp8"] * settings.fp8 + ["--fp16"] * settings.fp16
    if cache is not None:
        words.append(f"--calib={cache}")
    if settings.dla_core is not None:
        words += [f"--useDLACore={settings.dla_core}", "--allowGPUFallback"]
    if settings.arch is not None:
        words.append(f"--computeCapabilities={settings.arch.number}")
    words += _shape_words(settings.shapes, build.model)
    old = not release.rtx and parse_version(release.version) < (8, 6)
    words += [f"{'--plugins' if old else _library_flag(path)}={path}" for path in settings.libraries]
    words += ["--profilingVerbosity=detailed", "--buildOnly" if old else "--skipInference"]
    return " && ".join(shlex.join(command) for command in (preparation, words) if command)


def _inputs(build: Build) -> tuple[str, str | None, list[str]]:
    """The model and the cache to give trtexec, and the command that makes one of them."""
    model, table, release = build.model.name, build.table, build.release
    if build.route is Route.FLOAT16:
        raise CalibError(
            f"The command line tool of {release} has no --fp16, and needs a model that is float16 already. "
            "Drop --print-command to let calib convert it, or give a table."
        )
    if table is None:
        return model, None, []
    origin = origin_of(table)
    if build.route is Route.EXPORT:
        exported = f"{build.engine}.qdq.onnx"
        fp16 = ["--fp16"] * build.settings.fp16
        return exported, None, ["calib", "export", model, origin.source, "-o", exported, *fp16]
    if layers := wrapped_layers(table, build.model):
        warn(
            f"{origin.source} has no scales for the tensors that the parser adds around {some(layers, 3)}, so "
            "trtexec may run those in float. `calib build` on the target adds the scales."
        )
    if origin.verbatim is not None and table.header == make_header(release.version):
        return model, origin.source, []
    cache = f"{build.engine}.cache"
    header = ["--trt-version", release.version, "--algorithm", "entropy2"]
    return model, cache, ["calib", "convert", origin.source, "-o", cache, "--to", "tensorrt", *header]


def _shape_words(flags: ShapeFlags, model: Model) -> list[str]:
    ranges = flags.ranges_for(model)
    columns = {"--minShapes": "smallest", "--optShapes": "usual", "--maxShapes": "largest"}
    return [
        f"{flag}={','.join(_entry(name, getattr(shapes, which)) for name, shapes in ranges.items())}"
        for flag, which in columns.items()
        if ranges
    ]


def _entry(name: str, shape: Shape) -> str:
    """trtexec wants a name that holds a colon in quotes."""
    return f"'{name}':{format_shape(shape)}" if ":" in name else f"{name}:{format_shape(shape)}"


def _library_flag(path: PathLike) -> str:
    """The library may be on the target machine only; most register their plugins when loaded."""
    dynamic = Path(path).is_file() and DYNAMIC_ENTRY.encode() in read_bytes(path, 2**32)
    return "--dynamicPlugins" if dynamic else "--staticPlugins"
