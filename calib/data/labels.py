"""Class labels that are given separately from the data."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from unicodedata import normalize

from calib.data.columns import as_label
from calib.data.named_rows import NamedRows
from calib.data.sample import Label, Sample
from calib.errors import CalibError, warn
from calib.files import PathLike


class Labels:
    """Labels from a file of names and labels, or else one per sample in order, from a file or a sequence."""

    def __init__(self, source: PathLike | Sequence[Label]) -> None:
        self._by_name: dict[str, Label] = {}
        if not isinstance(source, str | os.PathLike):
            self._source, self._in_order = "labels", list(source)
            return
        self._source, file = str(source), NamedRows(source)
        if file.label_error:
            raise CalibError(file.label_error)
        rows = [row for row in file if not row.is_comment]
        self._in_order = []
        if not any(row.name for row in rows):
            self._in_order = [as_label(row.text) if row.is_plain else row.label for row in rows]
            return
        for number, _, name, label, _ in rows:
            if not name or label is None:
                raise CalibError(f"{source}, line {number} has no label. Write a file name, then its label.")
            key = PurePath(normalize("NFC", name).replace("\\", "/")).as_posix()
            if self._by_name.setdefault(key, label) != label:
                raise CalibError(f"{source}, line {number} gives '{name}' a second label. Keep one.")

    def check_count(self, possible: Sequence[int | None]) -> None:
        """`possible` are the numbers of samples that the data may have. None allows any."""
        if not self._by_name and None not in possible and len(self._in_order) not in possible:
            raise CalibError(
                f"{self._source} has {len(self._in_order):,} labels for {possible[0]:,} samples. "
                "Give one per sample, or put a file name before each label."
            )

    def of(self, sample: Sample) -> Label:
        if sample.position < len(self._in_order):
            return self._in_order[sample.position]
        parts = Path(normalize("NFC", str(Path(sample.name).absolute()))).parts
        tails = [PurePath(*parts[start:]) for start in range(len(parts))]
        names = [name.as_posix() for tail in tails for name in (tail, tail.parent / tail.stem)]
        for name in names:
            if name in self._by_name:
                return self._by_name[name]
        for name in names:
            if moved := self._by_tail.get(name):
                if self._is_renamed(parts[: -name.count("/") - 1], moved):
                    folder, label = next(iter(moved.items()))
                    warn(
                        f"{self._source}: the data is not in '{folder}', so names are matched without that folder."
                    )
                    return label
                break
        raise CalibError(
            f"{self._source} has no label for {sample.name}. Add a line with its name and label."
        )

    def _is_renamed(self, folder: Sequence[str], candidates: Collection[str]) -> bool:
        """Whether the folder was renamed. `train/1.jpg` must not label `val/1.jpg` if other names use `val`."""
        return len(candidates) == 1 and not (folder and folder[-1] in self._folder_names)

    @cached_property
    def _by_tail(self) -> dict[str, dict[str, Label]]:
        """Maps each suffix of a path to its labels, keyed by the rest of that path."""
        tails: dict[str, dict[str, Label]] = defaultdict(dict)
        for name, label in self._by_name.items():
            parts = name.split("/")
            for start in range(max(1, len(parts) - 8), len(parts)):
                tails["/".join(parts[start:])]["/".join(parts[:start])] = label
        return tails

    @cached_property
    def _folder_names(self) -> set[str]:
        return {part for name in self._by_name for part in PurePosixPath(name).parts[:-1]}
