"""Builds the commands that warnings, verdicts and pages suggest. Each works when pasted, or is not offered."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from calib.audit.context import Context
from calib.table.header import DEFAULT_VERSION, dotted, parse_header
from calib.table.table import Table, origin_of

if TYPE_CHECKING:
    from calib.stats.records import Provenance

# A command names no more tensors than this, so that it fits a screen. The next run names the rest.
MOST_NAMES = 24
FEWEST_TO_TUNE = 4
# Advice, and the command that follows it if the files for one are known.
Remedy = tuple[str, str | None]


@dataclass(frozen=True)
class Inputs:
    """The model, the data and the flags for reading them. `limits` are the flags that leave samples out."""

    model: str
    data: Sequence[str]
    samples: int
    flags: Sequence[str] = ()
    limits: Sequence[str] = ()

    @property
    def words(self) -> tuple[str, ...]:
        return self.model, *self.data, *self.flags, *self.limits

    @classmethod
    def recorded_in(cls, provenance: "Provenance") -> "Inputs | None":
        """None unless the files still exist, and were preprocessed by a preset or not at all."""
        from calib.data.preprocess import PRESETS, Preprocess

        flags = {str(Preprocess.preset(name)): ["--preset", name] for name in PRESETS}
        # Text needs a tokenizer, which is not recorded.
        if Path(provenance.data).suffix in ("", ".npy", ".npz"):
            flags["none"] = []
        is_there = os.path.isfile(provenance.model) and os.path.exists(provenance.data)  # noqa: PTH110, PTH113
        if not is_there or provenance.preprocessing not in flags:
            return None
        is_part = any(part.picked or part.start or part.stop for part in provenance.parts)
        return cls(
            provenance.model,
            [provenance.data],
            provenance.samples,
            [*flags[provenance.preprocessing], *["--skip-bad"] * bool(provenance.skipped)],
            ["--samples", str(provenance.samples)] * is_part,
        )


@dataclass(frozen=True)
class Commands:
    """The commands for one table. Each method returns None if a file that it needs is not known."""

    table: str | None = None
    format: str = "tensorrt"
    stats: str | None = None
    inputs: Inputs | None = None
    table_flags: Sequence[str] = ()
    method_flags: Sequence[str] = ()
    model: str | None = None

    @classmethod
    def of(cls, table: Table, context: Context) -> "Commands":
        """For a table from any tool. A new table gets the same header and, if they are few, the same exclusions."""
        flags, inputs, format = _header_flags(table), None, origin_of(table).format
        if stats := context.statistics:
            from calib.stats.head import find_head

            inputs, head = Inputs.recorded_in(stats.provenance), set(find_head(stats.tensors))
            in_float = [name for name in stats.histograms if name not in table and name not in head]
            # A Q/DQ model has scales only for its layers' inputs, so the other tensors were not excluded.
            if format != "qdq" and len(in_float) <= MOST_NAMES:
                flags += repeated("--exclude", in_float)
        format = "tensorrt" if format == "qdq" else format
        return cls(file_of(table), format, context.stats_file, inputs, flags, model=context.model_file)

    def exclude(self, table: Table, names: Iterable[str]) -> str | None:
        present = [name for name in dict.fromkeys(names) if name in table][:MOST_NAMES]
        return self.convert(*repeated("--exclude", present)) if len(present) < len(table) else None

    def convert(self, *flags: str) -> str | None:
        """Edits a copy of the table."""
        if self.table is None:
            return None
        if self.format == "tensorrt":
            return command("convert", self.table, *flags, "-o", self._new_file("fixed"))
        output = self._new_file("fixed", Path(self.table).suffix)
        return command("convert", self.table, *flags, "--to", self.format, "-o", output)

    def recalibrate(self, method: str) -> str | None:
        """Uses the saved statistics where they are enough, because that needs no inference."""
        flags = *self.table_flags, "--method", method, "-o", self._new_file(method)
        if self.stats and method != "auto":
            return command("table", self.stats, *flags)
        return command("run", *self.inputs.words, *flags) if self.inputs else None

    def run_on_all_samples(self) -> str | None:
        if not (self.inputs and self.inputs.limits):
            return None
        words = replace(self.inputs, limits=()).words
        return command("run", *words, *self.table_flags, *self.method_flags, "-o", self._new_file("all"))

    def tune(self, *flags: str) -> str | None:
        if not self.inputs or self.inputs.samples < FEWEST_TO_TUNE:
            return None
        return command("tune", *self.inputs.words, *flags, "--export", self._new_file("tuned", ".onnx"))

    def export(self) -> str | None:
        model = self.model or (self.inputs and self.inputs.model)
        if not (model and self.table):
            return None
        return command("export", model, self.table, "-o", self._new_file("int8", ".onnx"))

    def to_float_model(self) -> str | None:
        """For a Q/DQ model in the table's place."""
        if not (self.inputs and self.table):
            return None
        outputs = "--float-model", self._new_file("float", ".onnx"), "-o", self._new_file("float")
        return command("run", self.table, *self.inputs.words[1:], *self.table_flags, *outputs)

    def evaluate(self, *others: Table) -> str | None:
        files = [file for other in others if (file := file_of(other))]
        if not (self.inputs and self.table and len(files) == len(others)):
            return None
        model, *rest = self.inputs.words
        return command("eval", model, self.table, *rest, *repeated("--compare", files))

    def _new_file(self, tag: str, suffix: str = ".cache") -> str:
        return new_file(self.table or Path(self.inputs.model if self.inputs else "table").name, tag, suffix)


def new_file(beside: str, tag: str, suffix: str) -> str:
    """A name like that of `beside` which no file has, so that a pasted command replaces nothing."""
    like = Path(beside)
    names = (like.with_name(f"{like.stem}.{tag}{f'-{n}' if n > 1 else ''}{suffix}") for n in count(1))
    return next(str(name) for name in names if not os.path.lexists(name))


def command(*words: str) -> str:
    return shlex.join(["calib", *words])


def ending_in(remedy: str, command: str | None) -> str:
    """Nothing follows the command, not even a full stop, so that it can be copied to the end of the line."""
    return f"{remedy.removesuffix('.')}: {command}" if command else remedy


def repeated(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def file_of(table: Table) -> str | None:
    """The table's path, or None if it came from memory or from a pipe."""
    source = origin_of(table).source
    return source if os.path.isfile(source) else None  # noqa: PTH113


def _header_flags(table: Table) -> list[str]:
    """The flags that give a new table this one's header."""
    header = parse_header(table.header)
    flags: list[str] = []
    if header.version and (version := dotted(header.version)) != DEFAULT_VERSION:
        flags += "--trt-version", version
    if header.version and header.algorithm != "EntropyCalibration2":
        flags += "--algorithm", header.algorithm
    return flags
