"""An ONNX file as TensorRT's parser reads it, with the plugin libraries that it needs."""

import ctypes
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.errors import CalibError, option
from calib.files import PathLike, reading
from calib.graph.outline import is_builder_made
from calib.runtime.tensorrt.bindings import Transcript, logger_for, new_transcript, release_of
from calib.table.targets import FP8_COMPUTE_CAPABILITY

if TYPE_CHECKING:
    from calib.graph.model import Model
    from calib.graph.patterns.layers import Layer

# A library that exports this hands its creators over on request; older ones register them when loaded.
DYNAMIC_ENTRY = "setLoggerFinder"
_MULTIPLYING = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")


@contextmanager
def parsed(
    trt: Any, model: PathLike, source: str, libraries: Sequence[PathLike] = (), *, typed: bool = False
) -> Iterator[tuple[Any, Any]]:
    """A builder and its network for `model`, which errors call `source`. The parser owns the weights meanwhile.

    A `typed` network takes its precisions from the model alone, as all do in TensorRT 11 and TensorRT-RTX.
    """
    builder = new_builder(trt, new_transcript(trt))
    # After the builder, without which the registry logs nothing.
    load_libraries(trt, libraries)
    new_transcript(trt)
    network = builder.create_network(_network_flags(trt, typed))
    parser = trt.OnnxParser(network, logger_for(trt))
    _parse(trt, parser, model, source)
    yield builder, network


def new_builder(trt: Any, transcript: Transcript) -> Any:
    try:
        return trt.Builder(logger_for(trt))
    except TypeError:  # pybind11's way of saying that the factory returned null
        raise CalibError(
            f"{release_of(trt)} could not start: {transcript.cause()}. "
            f"Run `calib doctor`, or build with no GPU through TensorRT-RTX and {option('arch')}."
        ) from None


def names_to_pin(model: "Model", layers: Sequence["Layer"], float_layers: Collection[str]) -> list[str]:
    """The parser's names for those `float_layers` that could run in INT8, and so need their precision set."""
    return [
        (node.name if (node := model.values[layer.output].producer()) else "") or f"node_of_{layer.output}"
        for layer in layers
        if layer.name in float_layers and not layer.obstacle
    ]


def network_layers_to_pin(network: Any, lines: Collection[str]) -> list[str]:
    """The same for a parsed network: the layers that multiply a tensor of the model's which has no line."""
    return [
        layer.name
        for layer in map(network.get_layer, range(network.num_layers))
        if layer.type.name in _MULTIPLYING
        and (name := layer.get_input(0).name) not in lines
        and not is_builder_made(name)
    ]


def refusal(what: str, cause: str) -> CalibError:
    """TensorRT's own `cause`, with a remedy if its words show one."""
    remedies = {
        ("plugin not found",): f"Name the library that holds the plugin with {option('plugin_library')}.",
        ("fp32 gemm is not supported",): f"Add {option('fp16')}.",
        ("fp8",): f"FP8 needs a GPU of compute capability {FP8_COMPUTE_CAPABILITY / 10} or later. "
        "For another GPU, export the model in INT8.",
        ("zero point", "quantiz"): "`calib lint` on the model says what to change.",
    }
    found = (remedy for signs, remedy in remedies.items() if any(sign in cause.lower() for sign in signs))
    fallback = f"{option('verbose')} shows its whole log."
    return CalibError(f"{what}: {cause}. {next(found, fallback)}")


def load_libraries(trt: Any, paths: Sequence[PathLike]) -> None:
    """Register TensorRT's own plugins, and those in the libraries at `paths`."""
    _register_stock(trt)
    for path in paths:
        with reading(path):
            # A bare name would send the loader through the system's folders, and never to this one.
            whole_path = str(Path(path).resolve())
        try:
            _load(trt, whole_path)
        except OSError as error:
            cause = str(error).removeprefix(f"{whole_path}: ")
            raise CalibError(
                f"{path} cannot be loaded ({cause}). Rebuild it on this machine against {release_of(trt)}; "
                "`calib doctor` gives the compiler flags."
            ) from error


@cache
def _register_stock(trt: Any) -> None:
    trt.init_libnvinfer_plugins(logger_for(trt), "")


@cache
def _load(trt: Any, path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    if hasattr(library, DYNAMIC_ENTRY):
        transcript = new_transcript(trt)
        handle = trt.get_plugin_registry().load_library(path)
        # A library that registers in both ways is refused the second time, with its plugins in place.
        if handle is None and transcript.errors and "already" not in transcript.cause():
            raise OSError(transcript.cause())
    return library


def _network_flags(trt: Any, typed: bool) -> int:
    release, flags = release_of(trt), trt.NetworkDefinitionCreationFlag
    if not release.takes_tables:
        return 0
    if release.major < 10:
        return 1 << int(flags.EXPLICIT_BATCH)
    return 1 << int(flags.STRONGLY_TYPED) if typed else 0


def _parse(trt: Any, parser: Any, model: PathLike, source: str) -> None:
    if parser.parse_from_file(os.fspath(model)):
        return
    error = parser.get_error(0) if parser.num_errors else None
    cause = "it is not ONNX" if error is None else " ".join(error.desc().split()).rstrip(".")
    # Errors know their node from TensorRT 10 on.
    operator = getattr(error, "node_operator", str)()
    what = f"the {operator} node '{error.node_name()}'" if error is not None and operator else "it"
    raise refusal(f"{source}: {release_of(trt)} cannot read {what}", cause)
