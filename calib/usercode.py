"""The user's own Python, such as a plugin reference or a preprocessing function: loading it, and describing it."""

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from calib.errors import CalibError, did_you_mean
from calib.files import PathLike, read_bytes

# A stray sys.exit(0) must not look like success.
FAILURES = (Exception, SystemExit)


def load_module(path: PathLike) -> ModuleType:
    """Runs the file, so it must be one that the user named on purpose."""
    source = read_bytes(path)
    module = ModuleType(f"_calib_user_{Path(path).stem}")
    module.__file__ = str(Path(path).absolute())
    # Registered only while it runs, as dataclasses require; afterwards its functions pickle by value,
    # which lets them reach Dask workers.
    sys.modules[module.__name__] = module
    if (folder := str(Path(module.__file__).parent)) not in sys.path:
        sys.path.append(folder)  # Last, so that its neighbours can be imported but shadow nothing.
    try:
        exec(compile(source, module.__file__, "exec"), module.__dict__)
    except FAILURES as error:
        raise CalibError(f"{path} failed to load: {describe_failure(error)}. Fix the file.") from error
    finally:
        sys.modules.pop(module.__name__, None)
    return module


def load_function(reference: str) -> Callable[..., Any]:
    """The function that `file.py:function` names."""
    path, _, name = reference.rpartition(":")
    if not path or not name.isidentifier():
        raise CalibError(f"'{reference}' does not name a function. Write it as file.py:function.")
    functions = {key: value for key, value in vars(load_module(path)).items() if callable(value)}
    if name not in functions:
        raise CalibError(f"{path} has no function '{name}'. Check the name.{did_you_mean(name, functions)}")
    return functions[name]


def files_behind(*references: PathLike | None) -> list[str]:
    """The files that options name, whether plainly or as `file.py:function`."""
    return [re.sub(r"(?<=\.py):\w+$", "", str(reference)) for reference in references if reference]


def describe_failure(error: BaseException) -> str:
    """An exception from the user's code on one line, with the place in that code."""
    frames = traceback.extract_tb(error.__traceback__)[1:2]
    places = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames)
    return f"{type(error).__name__}: {error}{places}"


def describe_function(function: Callable[..., Any]) -> str:
    """Its name, and a digest of its source and the constants that it names, or of an object's `repr`.

    Statistics record this, so that those made with different functions are not merged.
    """
    import numpy as np  # Here, so that a command's help does not wait for it.

    parts: list[Any] = [function]
    with suppress(OSError, TypeError, ValueError):
        parts = [inspect.getsource(function)]
        named = inspect.getclosurevars(function)
        values = [value for _, value in sorted({**named.globals, **named.nonlocals}.items())]
        parts += [value for value in values if isinstance(value, int | float | str | tuple | np.ndarray)]
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(parts))
    name = getattr(function, "__name__", type(function).__name__)
    return f"function {name} (source {hashlib.sha256(text.encode()).hexdigest()[:8]})"


def are_alike(one: str, other: str) -> bool:
    """Compares texts that may describe functions. Version 1 statistics have another digest, so there names decide."""
    if ("(source " in one) != ("(source " in other):
        one, other = (re.sub(r" \((source )?[0-9a-f]{8}\)", "", text) for text in (one, other))
    return one == other
