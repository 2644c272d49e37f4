"""`--recipe`: a TOML file whose keys are the commands' own flags and arguments, and become their defaults."""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from calib.errors import CalibError, did_you_mean
from calib.files import read_text

Values = dict[str, Any]

_HELP = "Read arguments and flags from this TOML file. The command line overrides it."
_MOST_BYTES = 2**20
# Paths that the commands take as text, since they may also be a glob, `-` or `file.py:function`.
_TEXT_PATHS = ("data", "preprocess", "metric", "decode", "tokenizer")
# The other keys that a key overrides, since the command would refuse the two together.
_CONFLICTS = {"preset": ("preprocess",), "preprocess": ("preset",), "method": ("percentile", "p")}


class _Decimal(str):
    """A number as it was written. As floats, the versions 10.1 and 10.10 would be the same."""


def with_recipe(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the flag. The application's `obj` loads all the commands, whose keys a recipe may mix."""
    own = signature(command).parameters

    def load(context: typer.Context, path: str | None) -> None:
        if path is not None:
            context.default_map = _defaults(path, context, own)

    @wraps(command)
    def run(*, context: typer.Context, recipe: str | None, **values: Any) -> None:
        if (defaults := context.default_map) is not None:
            typed = {name: values[name] for name in values if _is_typed(context, name)}
            values |= dict.fromkeys(defaults.keys() - _overridden(defaults, typed).keys())
            if context.info_name == "run" and values["model"] is None:  # It would calibrate the demo.
                raise CalibError("The recipe has no 'model'. Add it, or type it after the command.")
        command(**values, **({"context": context} if "context" in own else {}))

    flag = typer.Option(metavar="FILE.toml", help=_HELP, is_eager=True, callback=load)
    added = (
        Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context),
        Parameter("recipe", Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, flag]),
    )
    parameters = [*(each for each in own.values() if each.name != "context"), *added]
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _is_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _defaults(path: str, context: typer.Context, signed: Mapping[str, Parameter]) -> Values:
    """The recipe's values for the running command, by parameter name."""
    recipe = _read(path)
    sections = {key: _dashed(value) for key, value in recipe.items() if isinstance(value, dict)}
    shared = _dashed({key: value for key, value in recipe.items() if key not in sections})
    _check_keys(path, shared, sections, {name: _by_key(each) for name, each in context.obj().items()})

    parameters = _by_key(context.command)
    defaults: Values = {}
    for layer in shared, sections.get(str(context.info_name), {}):
        values = {}
        for key in filter(parameters.__contains__, layer):
            name = parameters[key].name
            values[name] = _as_typed(path, key, layer[key], _types_in(signed[name].annotation))
            try:
                parameters[key].process_value(context, values[name])
            except typer.BadParameter as error:
                raise CalibError(f"{path}: '{key}' cannot be used: {error.message}") from None
        defaults = _overridden(defaults, values)
    return defaults


def _read(path: str) -> Values:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(read_text(path, _MOST_BYTES), parse_float=_Decimal)
    except (ValueError, RecursionError) as error:
        raise CalibError(
            f"{path} is not TOML: {error}. Put text in quotes, and a path with backslashes in single quotes."
        ) from error


def _by_key(command: Any) -> dict[str, Any]:
    """Click's parameters by recipe key, which is a long flag without its dashes, or an argument's name."""
    return {
        spelling.lstrip("-").replace("_", "-"): each
        for each in command.params
        for spelling in each.opts
        if each.name != "recipe" and (spelling.startswith("--") or not spelling.startswith("-"))
    }


def _dashed(table: Values) -> Values:
    return {key.replace("_", "-"): value for key, value in table.items()}


def _check_keys(
    path: str, shared: Values, sections: Mapping[str, Values], keys: Mapping[str, Collection[str]]
) -> None:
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


def _overridden(lower: Mapping[str, Any], upper: Values) -> Values:
    conflicts = {other for key in upper if upper[key] != lower.get(key) for other in _CONFLICTS.get(key, ())}
    return {key: value for key, value in lower.items() if key not in conflicts} | upper


def _types_in(annotation: Any) -> list[Any]:
    """`list[Path] | None` holds `list` and `Path`, among others."""
    inner = (each for argument in get_args(annotation) for each in _types_in(argument))
    return [getattr(annotation, "__origin__", annotation), *inner]


def _as_typed(path: str, key: str, value: Any, types: Collection[Any]) -> Any:
    """`value` as it would be on the command line, with paths taken from the recipe's folder."""
    if bool in types:
        if not isinstance(value, bool):
            raise CalibError(f"{path}: '{key}' is a switch. Write true or false, without quotes.")
        return value
    items, repeats = value if isinstance(value, list) else [value], list in types
    # Where a flag does not repeat, a list stands for numbers with commas.
    allowed = (int, _Decimal) if items is value and not repeats else (str, int, _Decimal)
    if not all(type(each) in allowed and "\0" not in str(each) for each in items):
        raise CalibError(
            f"{path}: '{key}' takes {'one value or a list' if repeats else 'one value'}, as its flag does."
        )
    texts = [str(each) for each in items]
    if Path in types or key in _TEXT_PATHS:
        texts = [each if each == "-" else str(Path(path).parent / os.path.expanduser(each)) for each in texts]  # noqa: PTH111
    return texts if repeats else ",".join(texts)
