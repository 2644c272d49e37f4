"""The running command, from whose arguments and flags the suggested commands are built."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any

import typer

from calib.audit.commands import Commands, Inputs, command, new_file
from calib.cli.options.data import StreamOptions
from calib.cli.options.device import DeviceOptions

# The parameters that say how to read the data and run the model.
READING = {each.name for group in (StreamOptions, DeviceOptions) for each in fields(group)}
_LIMITS = {"samples", "max_batches", "first_batch"}


@dataclass(frozen=True)
class Invocation:
    """Maps each parameter's name to its value, whether that was typed or came from a recipe."""

    context: typer.Context

    def __getitem__(self, name: str) -> Any:
        return self.context.params[name]

    @property
    def parameters(self) -> set[str]:
        return set(self.context.params)

    def in_recipe(self, name: str) -> dict[str, Any]:
        """The values that the recipe, if there is one, gives the command `name`."""
        return self.context.meta["recipe"](name) if "recipe" in self.context.meta else {}

    def command(self, name: str, subject: Sequence[str], kept: Collection[str], *more: str) -> str:
        """`calib NAME MODEL SUBJECT DATA`, with the flags of the `kept` parameters and then `more`."""
        return command(name, str(self["model"]), *subject, *self["data"], *self._flags(kept), *more)

    def new_file(self, tag: str, suffix: str) -> str:
        return new_file(Path(self["model"]).name, tag, suffix)

    def inputs(self, model: Path, data: Sequence[str], samples: int) -> Inputs | None:
        """None for data from a pipe, which a pasted command could not read again."""
        if any(map(_is_stream, data)):
            return None
        return Inputs(str(model), data, samples, self._flags(READING - _LIMITS), self._flags(_LIMITS))

    def commands(self, table: Path | None, stats: Path | None, inputs: Inputs | None) -> Commands:
        """The commands for the table that `run` or `table` wrote."""
        table_flags = self._flags({"exclude", "algorithm", "trt_version"})
        method_flags = self._flags({"method", "percentile", "p", "quantize_head"})
        return Commands(_file(table), "tensorrt", _file(stats), inputs, table_flags, method_flags)

    def _flags(self, kept: Collection[str]) -> list[str]:
        """The flags of the `kept` parameters that are not at their defaults."""
        words = []
        for each in self.context.command.params:
            value = self.context.params.get(str(each.name))
            if each.name in kept and each.param_type_name == "option" and value not in (None, each.default):
                for item in value if isinstance(value, list | tuple) else [value]:
                    text = str(item.value if isinstance(item, Enum) else item)
                    words += [each.opts[0]] if item is True else [each.opts[0], text]
        return words


def _file(path: Path | None) -> str | None:
    return None if path is None or _is_stream(str(path)) else str(path)


def _is_stream(name: str) -> bool:
    """Whether it is a device or a pipe. /dev/stdout counts even if it leads to a file."""
    is_special = os.path.exists(name) and not (Path(name).is_file() or Path(name).is_dir())  # noqa: PTH110
    return is_special or name == "-" or name.startswith(("/dev/std", "/dev/fd/"))
