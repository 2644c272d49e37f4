"""Reads a recipe: a TOML file whose keys are the commands' own flags and arguments."""

import os
import sys
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

import typer

from calib.errors import CalibError, did_you_mean
from calib.files import decode_text, read_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Click's own types, which some releases of Typer import and others carry inside.
Command: TypeAlias = Any
Parameter: TypeAlias = Any
Values = dict[str, Any]

_MOST_BYTES = 2**20
# Paths that the commands take as text, since they may also be a glob, `-` or `file.py:function`.
_TEXT_PATHS = ("data", "preprocess", "metric", "decode", "tokenizer")
# The other keys that a flag overrides, since the command would refuse the two together.
_CONFLICTS = {"preset": ("preprocess",), "preprocess": ("preset",), "method": ("percentile", "p")}


def read_recipe(path: str, name: str, commands: Mapping[str, Command], typed: Values, context: Any) -> Values:
    """The recipe's values for the command `name`, by parameter name, except those that were `typed`."""
    try:
        # As floats, the versions 10.1 and 10.10 would be the same.
        recipe = tomllib.loads(decode_text(read_bytes(path, _MOST_BYTES)), parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise CalibError(
            f"{path} is not TOML: {error}. Put text in quotes, and a path with backslashes in single quotes."
        ) from error
    keys = {each: _parameters(command) for each, command in commands.items()}
    sections = {key: _dashed(value) for key, value in recipe.items() if isinstance(value, dict)}
    shared = _dashed({key: value for key, value in recipe.items() if key not in sections})
    _check_keys(path, shared, sections, keys)

    values: Values = {}
    for layer in shared, sections.get(name, {}):
        own = {keys[name][key]: (key, value) for key, value in layer.items() if key in keys[name]}
        values = _overridden(values, {each.name: _checked(path, each, *own[each], context) for each in own})
    return {key: value for key, value in _overridden(values, typed).items() if key not in typed}


def _parameters(command: Command) -> dict[str, Parameter]:
    """The parameters by recipe key, which is a long flag without its leading dashes, or an argument's name."""
    spellings = ((spelling, each) for each in command.params for spelling in each.opts)
    return {
        spelling.lstrip("-").replace("_", "-"): each
        for spelling, each in spellings
        if each.name != "recipe" and (spelling.startswith("--") or each.param_type_name == "argument")
    }


def _dashed(table: Values) -> Values:
    return {key.replace("_", "-"): value for key, value in table.items()}


def _check_keys(path: str, shared: Values, sections: dict[str, Values], keys: dict[str, Values]) -> None:
    """Checks the whole file, so that a mistake shows even before the command that it concerns is run."""
    every_key = {key for each in keys.values() for key in each}
    for key in shared:
        if key not in every_key:
            hint = did_you_mean(key, every_key)
            raise CalibError(f"{path}: no command has a flag or argument '{key}'.{hint}")
    if "output" in shared:
        raise CalibError(
            f"{path}: every command would overwrite the same 'output'. Move it under one command, such as [run]."
        )
    for name, section in sections.items():
        if name not in keys:
            raise CalibError(f"{path}: [{name}] is not a command.{did_you_mean(name, keys)}")
        for key in section:
            if key not in keys[name]:
                hint = " Keys that all commands share go above the first [table]." if key in every_key else ""
                raise CalibError(
                    f"{path}: calib {name} has no flag or argument '{key}'.{hint or did_you_mean(key, keys[name])}"
                )


def _overridden(lower: Values, upper: Values) -> Values:
    conflicts = {other for key in upper if upper[key] != lower.get(key) for other in _CONFLICTS.get(key, ())}
    return {key: value for key, value in lower.items() if key not in conflicts} | upper


def _checked(path: str, parameter: Parameter, key: str, value: Any, context: Any) -> Any:
    """`value` as it would be typed, with paths taken from the recipe's folder."""
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise CalibError(f"{path}: '{key}' is a switch. Write true or false, without quotes.")
        return value
    items = value if isinstance(value, list) else [value]
    repeats = parameter.multiple or parameter.nargs == -1
    kinds = (str, int, Decimal) if repeats or items is not value else (int, Decimal)
    if not all(type(each) in kinds and "\0" not in str(each) for each in items):
        raise CalibError(
            f"{path}: '{key}' takes {'one value or a list' if repeats else 'one value'}, as its flag does."
        )
    texts = [str(each) for each in items]
    if parameter.type.name == "path" or parameter.name in _TEXT_PATHS:
        texts = [each if each == "-" else str(Path(path).parent / os.path.expanduser(each)) for each in texts]  # noqa: PTH111
    typed = texts if repeats else ",".join(texts)
    try:
        parameter.type_cast_value(context, typed)
    except typer.BadParameter as error:
        raise CalibError(f"{path}: '{key}' cannot be used: {error.message}") from None
    return typed
