"""List files: the names of images or arrays, with or without their labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from unicodedata import normalize

from calib.data.columns import HEAD_LINES, unquoted
from calib.data.named_rows import NamedRows, Row
from calib.data.netpbm import is_netpbm
from calib.data.other_kinds import kind_of
from calib.data.sample import Label
from calib.data.titles import SUFFIXES, has_names
from calib.errors import CalibError, notify
from calib.files import PathLike, reading

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")


class ListFile:
    """Names are looked up beside the list, then in each data folder, then in the working directory."""

    def __init__(self, path: PathLike, datadirs: Sequence[PathLike]) -> None:
        self._path = path
        self._folders = list(dict.fromkeys([Path(path).parent, *map(Path, datadirs), Path()]))
        # A leading folder in the names that no longer exists.
        self._old_folder = ""
        self._rows = NamedRows(path, lambda name: self._find(name) is not None)
        self.label_error = self._rows.label_error

    def entries(self, reject: Callable[[CalibError], None]) -> Iterator[tuple[str, Label]]:
        rows = iter(self._rows)
        head = list(islice(rows, HEAD_LINES))
        if not any(map(self._entry, head)):
            self._diagnose([row for row in head if not row.is_comment])
        for row in chain(head, rows):
            if entry := self._entry(row):
                yield entry
            elif not row.is_comment:
                places = " or ".join(repr(str(folder)) for folder in self._folders)
                name = row.name if row.name and has_names([row.name]) else row.text
                cause = f"{self._path}, line {row.number}: there is no file '{name}' in {places}."
                reject(
                    CalibError(f"{cause} Fix the line, name its folder with --datadir, or pass --skip-bad.")
                )

    def _entry(self, row: Row) -> tuple[str, Label] | None:
        """A name may hold spaces and commas, so a plain line is tried as one name first."""
        readings = [(unquoted(row.text), None)] * row.is_plain + [(row.name or "", row.label)]
        if has_names([row.name or ""]) and not has_names([row.text]):  # Failed look-ups are slow.
            readings.reverse()
        return next(((file, label) for name, label in readings if (file := self._find(name))), None)

    def _diagnose(self, rows: Sequence[Row]) -> None:
        """If the first rows name no file, check whether their folder was renamed or they are sentences."""
        for row in rows[:8]:
            name = (row.name or unquoted(row.text)).replace("\\", "/")
            for end in [place + 1 for place, character in enumerate(name) if character == "/"][:64]:
                self._old_folder = name[:end]
                if self._entry(row):
                    notify(
                        f"{self._path}: its folder '{name[:end]}' does not exist, so names are looked up without it."
                    )
                    return
        self._old_folder = ""
        sentences = sum(
            row.text.count(" ") > 2 and not any(map(row.text.__contains__, SUFFIXES)) for row in rows
        )
        if 2 * sentences > len(rows):
            raise CalibError(
                f"{self._path} holds sentences, not the names of files. To calibrate on text, pass the model's "
                "tokenizer with --tokenizer tokenizer.json."
            )

    def _find(self, name: str) -> str | None:
        moved = name.replace("\\", "/").removeprefix(self._old_folder)
        # macOS and other systems spell accents differently.
        spellings = [name, name.replace("\\", "/"), moved, normalize("NFC", moved), normalize("NFD", moved)]
        for spelling in dict.fromkeys(spellings) if name else ():
            for folder in self._folders:
                for suffix in ("", *SUFFIXES):
                    # Unlike Path.is_file, this answers False for a name too long to exist.
                    if os.path.isfile(candidate := os.path.join(folder, spelling + suffix)):  # noqa: PTH113, PTH118
                        return str(Path(candidate))
        return None


def is_list(path: Path) -> bool:
    """Raises for a file that is not a list, an image or an array."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES or path.is_fifo():
        return suffix in LIST_SUFFIXES
    with reading(path) as file:
        start = file.peek(64)[:64]
        is_image = is_netpbm(file) or start.startswith((b"\xff\xd8\xff", b"\x89PNG"))
    if is_image and suffix not in LIST_SUFFIXES:
        return False
    if kind := kind_of(path, start):
        raise CalibError(f"{path} {kind}")
    return True
