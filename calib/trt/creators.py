"""Loads plugin libraries, and finds a plugin's creator."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from calib.errors import CalibError, did_you_mean
from calib.files import PathLike, reading
from calib.runtime.tensorrt.bindings import import_tensorrt, release_of
from calib.runtime.tensorrt.log import logger_for, new_transcript

# A library that exports this hands its creators over on request; older ones register them when loaded.
DYNAMIC_ENTRY = "setLoggerFinder"
_MAX_LISTED = 100


def plugin_creator(
    name: str, version: str = "1", *, namespace: str = "", library: PathLike | None = None
) -> Any:
    """Look up a plugin's creator in TensorRT's registry.

    Args:
        name: The plugin's name, with its `version` and `namespace`.
        library: A shared library to load first, for a plugin that does not come with TensorRT.
    Returns:
        The `IPluginCreator`.
    Example:
        creator = calib.plugin_creator("ScaledClip_TRT", library="libclip.so")
    """
    trt = import_tensorrt("plugin_creator")
    load_libraries(trt, [] if library is None else [library])
    registry = trt.get_plugin_registry()
    # Before TensorRT 10 there is only the second list; in 10 it lacks the V3 plugins.
    is_new = hasattr(registry, "all_creators")
    creators = (registry.all_creators if is_new else registry.plugin_creator_list) or []
    for each in creators:
        if (each.name, each.plugin_version, each.plugin_namespace) == (name, str(version), namespace):
            return each
    candidates = [creator for creator in creators if creator.name == name] or creators
    listed = sorted(_described(each.name, each.plugin_version, each.plugin_namespace) for each in candidates)
    names = {creator.name for creator in candidates} - {name}
    raise CalibError(
        f"{release_of(trt)} has no plugin {_described(name, version, namespace)}.{did_you_mean(name, names)} "
        f"It has: {', '.join(listed[:_MAX_LISTED]) or 'none'}. Choose one, or name the plugin's library."
    )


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


def _described(name: str, version: str, namespace: str) -> str:
    return f"{name} (version {version}{f', namespace {namespace}' if namespace else ''})"
