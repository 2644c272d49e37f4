"""Makes TensorRT's plugins from Python: their creators, and fields that cannot dangle, overflow or be misread."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.errors import CalibError, did_you_mean
from calib.files import PathLike
from calib.runtime.tensorrt.bindings import import_tensorrt, release_of
from calib.runtime.tensorrt.network import load_libraries
from calib.text import counted, some

_MOST_LISTED = 100
_NUMERIC = ("FLOAT16", "FLOAT32", "FLOAT64", "INT8", "INT16", "INT32", "INT64")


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
        f"It has: {', '.join(listed[:_MOST_LISTED]) or 'none'}. Choose one, or name the plugin's library."
    )


def plugin_fields(values: Mapping[str, Any], creator: Any = None) -> Any:
    """Returns a `PluginFieldCollection` that stays valid after the Python values are freed.

    Args:
        values: Each field's value by name: a number, a list, an array or text.
        creator: If given, names are checked against it and values take its declared types. Otherwise NumPy
            values keep their type, and Python values become int32, float32 or text.

    Example:
        plugin = creator.create_plugin("clip", calib.plugin_fields({"limit": 6.0}, creator))
    """
    trt = import_tensorrt("plugin_fields")
    declared = None if creator is None else {field.name: field for field in creator.field_names or ()}
    fields = []
    for name, value in values.items():
        if declared is not None and name not in declared:
            choices = f"Its fields are {some(list(declared), most=30)}." if declared else "It declares none."
            raise CalibError(f"{creator.name} has no field '{name}'.{did_you_mean(name, declared)} {choices}")
        kind, data = _encode(name, value, declared[name] if declared else None)
        fields.append(_lasting_field(trt, name, kind, data))
    return trt.PluginFieldCollection(fields)


def _described(name: str, version: str, namespace: str) -> str:
    return f"{name} (version {version}{f', namespace {namespace}' if namespace else ''})"


# A collection holds bare pointers to its fields' names and data. So does every copy of it, and so may
# a plugin made from it, where Python cannot see. Fields therefore live for ever, one for each value.
@cache
def _lasting_field(trt: Any, name: str, kind: str, data: bytes) -> Any:
    if not hasattr(trt.PluginFieldType, kind):
        raise CalibError(f"The field '{name}' is {kind.lower()}, which this TensorRT lacks. Use int32.")
    # Plugins read text either by its length or up to a zero, so a zero follows and is not counted.
    array = np.frombuffer(data + b"\0", np.int8)[:-1] if kind == "CHAR" else np.frombuffer(data, kind.lower())
    return trt.PluginField(name, array, getattr(trt.PluginFieldType, kind))


def _encode(name: str, value: Any, declared: Any) -> tuple[str, bytes]:
    """The field's type, and its values as contiguous bytes of that type."""
    kind = "UNKNOWN" if declared is None else declared.type.name
    if isinstance(value, str | bytes) and kind in ("CHAR", "UNKNOWN"):
        return "CHAR", value.encode() if isinstance(value, str) else value
    if kind == "CHAR":
        raise CalibError(f"The field '{name}' is text, not {type(value).__name__}. Give a str or bytes.")
    numbers = _numbers(name, value)
    if kind == "UNKNOWN":
        kind = _natural_kind(value, numbers)
    if kind not in _NUMERIC:
        raise CalibError(
            f"The field '{name}' is {kind.lower()}, which calib cannot pass. "
            f"It passes text and {', '.join(_NUMERIC).lower()}."
        )
    # Creators often declare one value for a list of any length, so only too few is a sure mistake.
    if declared is not None and numbers.size < declared.size:
        raise CalibError(
            f"The field '{name}' has {counted(numbers.size, 'value')}, and the plugin reads {declared.size}. "
            "Give them all."
        )
    dtype = np.dtype(kind.lower())
    _check_fit(name, numbers, dtype)
    return kind, numbers.astype(dtype).tobytes()


def _numbers(name: str, value: Any) -> NDArray[Any]:
    try:
        numbers = np.asarray(value).ravel()
    except ValueError:
        raise CalibError(f"The field '{name}' has rows of different lengths. Give one flat list.") from None
    # Integers beyond 64 bits arrive as objects, and are refused later with the nearest that fits.
    if numbers.dtype.kind in "biuf" or all(isinstance(item, int) for item in numbers):
        return numbers
    raise CalibError(f"The field '{name}' takes numbers, not {value!r:.60}. Give a number or a list of them.")


def _natural_kind(value: Any, numbers: NDArray[Any]) -> str:
    if isinstance(value, np.ndarray | np.generic) and numbers.dtype.name.upper() in _NUMERIC:
        return numbers.dtype.name.upper()
    return "FLOAT32" if numbers.dtype.kind == "f" else "INT32"


def _check_fit(name: str, numbers: NDArray[Any], dtype: np.dtype[Any]) -> None:
    low: float
    high: float
    if dtype.kind == "f":
        low, high = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
        if numbers.dtype.kind == "f":
            numbers = numbers[np.isfinite(numbers)]
    else:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if numbers.dtype.kind == "f":
            fractions = numbers[~np.isfinite(numbers) | (numbers != np.rint(numbers))]
            if fractions.size:
                raise CalibError(
                    f"The field '{name}' is {dtype}, and {fractions[0]} is not an integer. Give a whole number."
                )
    # As Python numbers, which compare exactly.
    for extreme in np.sort(numbers)[[0, -1]].tolist() if numbers.size else ():
        if not low <= extreme <= high:
            nearest = min(max(extreme, low), high)
            raise CalibError(
                f"The field '{name}' is {dtype}, which cannot hold {extreme}. "
                f"The nearest that fits is {nearest}."
            )
