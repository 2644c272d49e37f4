"""Errors, warnings and notices."""

import logging
import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import FrameType
from typing import Any

from calib.progress import bar_hidden

# The command line sets this, so that messages name its flags in place of Python's arguments.
speaks_in_flags = False


class CalibError(Exception):
    """An error that the user can fix. Its message names the file, the cause and the remedy."""


class CalibWarning(UserWarning):
    """The work continued, but its result should be checked."""


def warn(message: str) -> None:
    """Raise a `CalibWarning` that points at the caller's own code."""
    level = 1
    frame: FrameType | None = sys._getframe()
    # A context manager that is used as a decorator puts a frame of contextlib between the caller and calib.
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("calib.", "contextlib")):
        level, frame = level + 1, frame.f_back
    with bar_hidden():
        warnings.warn(message, CalibWarning, stacklevel=level)


def notify(message: str, *, expected: bool = False) -> None:
    """Log a decision made for the user. One that is `expected` is shown only on the command line."""
    with bar_hidden():
        logging.getLogger("calib").log(logging.INFO if expected else logging.WARNING, "%s", message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no choice comes close."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def option(name: str, *, flag: str | None = None) -> str:
    """An argument such as `max_drop`, as the user would type it: in Python, or as a `flag`, if that differs."""
    return f"--{flag or name.replace('_', '-')}" if speaks_in_flags else name


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise CalibError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"In calib's folder, run: pip install '.[{extra}]'"
        ) from error
