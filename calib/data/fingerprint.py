"""Fingerprints a user's function, so that statistics made with different functions are never merged."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

_MAX_OBJECTS, _MAX_DEPTH = 100_000, 40
# A larger array is hashed as raw bytes.
_MAX_LISTED = 2**20


def describe_function(function: Callable[..., Any]) -> str:
    """Its name, and a digest that changes with its code and with the state that it can be seen to use."""
    name = getattr(function, "__name__", type(function).__name__)
    return f"function {name} ({hashlib.sha256(repr(_fingerprint(function, {}, 0)).encode()).hexdigest()[:8]})"


def _fingerprint(thing: Any, seen: dict[int, Any], depth: int) -> object:
    """What stays the same from process to process: no addresses, and libraries' code by name only."""
    if isinstance(thing, str | bytes | int | float | None):
        return thing
    if hasattr(thing, "tolist") and not isinstance(thing, type):
        return _values(thing)
    is_library = isinstance(thing, ModuleType) or (
        isinstance(thing, type) and not _is_users(thing.__module__)
    )
    if is_library or id(thing) in seen or len(seen) > _MAX_OBJECTS or depth > _MAX_DEPTH:
        return getattr(thing, "__name__", None)
    seen[id(thing)] = thing  # Kept, or a later object might get its address.
    if isinstance(thing, set | frozenset):
        return sorted(repr(_fingerprint(each, dict(seen), depth + 1)) for each in thing)
    return [_fingerprint(part, seen, depth + 1) for part in _parts(thing)]


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, staticmethod | classmethod | property):
        return [thing.fget if isinstance(thing, property) else thing.__func__]
    if isinstance(thing, type):
        own = {
            key: value for key, value in vars(thing).items() if key == "__call__" or not key.startswith("__")
        }
        return [thing.__name__, own, thing.__bases__]
    if isinstance(thing, FunctionType) and "-packages" not in thing.__code__.co_filename:
        return [_source(thing), thing.__defaults__, thing.__kwdefaults__, *_variables(thing)]
    parts = [getattr(thing, "__name__", type(thing).__name__), _state(thing)]
    if isinstance(thing, FunctionType):
        return parts + _enclosed(thing)
    return [*parts, type(thing)] if _is_users(type(thing).__module__) else parts


def _state(thing: Any) -> Any:
    """What pickle would keep of it, which covers slots and paths, and leaves out a logger's many links."""
    if not (callable(thing) and hasattr(thing, "__dict__")):
        with suppress(Exception):  # Unpicklable types raise many kinds of exception.
            reduced = thing.__reduce_ex__(4)
            if not isinstance(reduced, str) and not inspect.isbuiltin(thing):
                return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
    return getattr(thing, "__dict__", None)


def _values(array: Any) -> object:
    if getattr(array, "nbytes", 0) > _MAX_LISTED:
        with suppress(AttributeError, TypeError):
            plain = array.detach().cpu().numpy() if hasattr(array, "detach") else array
            return tuple(plain.shape), hashlib.sha256(plain.tobytes()).digest()
    return array.tolist()


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return package != "calib" and package not in sys.stdlib_module_names and "-packages" not in file


def _source(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, SyntaxError):
        constants = [each for each in function.__code__.co_consts if not inspect.iscode(each)]
        return repr([constants, function.__code__.co_names, function.__code__.co_code])


def _enclosed(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            values.append(cell.cell_contents)
    return values


def _variables(function: FunctionType) -> list[Any]:
    """The enclosed values and globals that it names, in its comprehensions and the user's other modules too."""
    codes = [function.__code__]
    names: set[str] = set()
    for code in codes:
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)

    def named_in(scope: dict[str, Any]) -> list[Any]:
        return [scope[name] for name in sorted(names & scope.keys())]

    found = [*_enclosed(function), *named_in(function.__globals__)]
    modules = [each for each in found if isinstance(each, ModuleType) and _is_users(each.__name__)]
    return found + [value for module in modules for value in named_in(vars(module))]
