"""An ONNX file as TensorRT's parser reads it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from calib.errors import CalibError
from calib.files import PathLike
from calib.runtime.tensorrt.bindings import release_of
from calib.runtime.tensorrt.log import Transcript, logger_for, new_transcript
from calib.table.targets import FP8_COMPUTE_CAPABILITY
from calib.trt.creators import load_libraries

_REMEDIES = {
    "plugin not found": "Name the library that holds the plugin with --plugin-library.",
    "fp32 gemm is not supported": "Add --fp16.",
    "fp8": f"FP8 needs a GPU of compute capability {FP8_COMPUTE_CAPABILITY / 10} or later. "
    "For another GPU, export the model with --precision int8.",
    "zero point": "`calib lint` on the model says what to change.",
    "quantiz": "`calib lint` on the model says what to change.",
}


@contextmanager
def parsed(
    trt: Any, model: PathLike, source: str, libraries: Sequence[PathLike] = ()
) -> Iterator[tuple[Any, Any]]:
    """A builder and its network for `model`, which errors call `source`. The parser owns the weights meanwhile."""
    builder = new_builder(trt, new_transcript(trt))
    # After the builder, without which the registry logs nothing.
    load_libraries(trt, libraries)
    new_transcript(trt)
    network = builder.create_network(_network_flags(trt))
    parser = trt.OnnxParser(network, logger_for(trt))
    _parse(trt, parser, model, source)
    yield builder, network


def new_builder(trt: Any, transcript: Transcript) -> Any:
    try:
        return trt.Builder(logger_for(trt))
    except TypeError:  # pybind11's way of saying that the factory returned null
        raise CalibError(
            f"{release_of(trt)} could not start: {transcript.cause()}. "
            "Run `calib doctor`, or build with no GPU through TensorRT-RTX and --arch."
        ) from None


def _network_flags(trt: Any) -> int:
    release = release_of(trt)
    if release.takes_tables and release.major < 10:
        return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    return 0


def _parse(trt: Any, parser: Any, model: PathLike, source: str) -> None:
    if parser.parse_from_file(os.fspath(model)):
        return
    error = parser.get_error(0) if parser.num_errors else None
    cause = "it is not ONNX" if error is None else " ".join(error.desc().split()).rstrip(".")
    # Errors know their node from TensorRT 10 on.
    operator = getattr(error, "node_operator", str)()
    what = f"the {operator} node '{error.node_name()}'" if error is not None and operator else "it"
    raise refusal(f"{source}: {release_of(trt)} cannot read {what}", cause)


def refusal(what: str, cause: str) -> CalibError:
    remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in cause.lower())
    return CalibError(f"{what}: {cause}. {next(remedies, '--verbose shows its whole log.')}")
