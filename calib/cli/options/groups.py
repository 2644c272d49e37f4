"""A command decorated with `with_groups` takes a group of flags as one parameter, such as `source: StreamOptions`."""

from collections.abc import Callable
from dataclasses import Field, field, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer


def flags_of(panel: str) -> Callable[..., Any]:
    """Makes the fields of a group, which --help lists under `panel`. Further keywords go to `typer.Option`."""
    return lambda help, default=None, **more: field(
        default=default, metadata={"help": help, "rich_help_panel": panel, **more}
    )


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a dataclass parameter as a flag, and pass the command the dataclass."""
    own = signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def regrouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in fields(group)})
        command(**values)

    flat = [each.replace(kind=each.KEYWORD_ONLY) for name, each in own.items() if name not in groups]
    flat += (_as_flag(each) for group in groups.values() for each in fields(group))
    regrouped.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {each.name: each.annotation for each in flat}
    return regrouped


def _as_flag(each: Field[Any]) -> Parameter:
    option = typer.Option(f"--{each.name.replace('_', '-')}", **each.metadata)
    return Parameter(
        each.name, Parameter.KEYWORD_ONLY, default=each.default, annotation=Annotated[each.type, option]
    )
