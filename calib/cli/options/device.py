"""Where the work runs."""
# ruff: noqa: RUF009 (the calls make dataclass fields)

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.cli.options.groups import flags_of
from calib.errors import CalibError

_flag = flags_of("Execution")


@dataclass(frozen=True)
class DeviceOptions:
    device: str = _flag("Where to run the model: auto, cpu or cuda.", "auto")
    threads: int | None = _flag("The number of CPU threads. Default: one for each core.", min=1)
    plugin: list[Path] | None = _flag("Run this Python file, which implements plugin nodes. Can be repeated.")
    memory: str | None = _flag("The memory that samples and activations may use, such as 4G.")

    def arguments(self) -> dict[str, Any]:
        """The keywords that `collect`, `evaluate`, `sensitivity` and `tune` share."""
        return {"device": self.device, "threads": self.threads, "memory": self._bytes()}

    def _bytes(self) -> int | None:
        if self.memory is None:
            return None
        if not (found := re.fullmatch(r"(\d+\.?\d*) ?([kmgt])i?b?", self.memory.lower())):
            raise CalibError(f"--memory is '{self.memory}'. Give a number and a unit, such as 512M or 4G.")
        return max(1, int(float(found[1]) * 1024 ** ("kmgt".index(found[2]) + 1)))


@dataclass(frozen=True)
class ScaleOptions:
    shard: str = _flag("Process only part I of N of the samples, counting from 0.", "0/1", metavar="I/N")
    scheduler: str | None = _flag("Distribute the work with Dask: a scheduler's address, or local.")
    resume: bool = _flag("Resume an interrupted run from its checkpoint.", False)
    checkpoint_seconds: float = _flag("The number of seconds between checkpoints.", 60, min=0)

    def share(self) -> tuple[int, int]:
        if not (found := re.fullmatch(r"(\d+)/(\d+)", self.shard)):
            raise CalibError(f"--shard is '{self.shard}'. Write it as I/N, such as 0/8 for the first of 8.")
        return int(found[1]), int(found[2])
