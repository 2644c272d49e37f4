"""Class labels that do not come with the samples: given by the user, or shown by a folder for each class."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING
from unicodedata import normalize

from calib.data.configs.ultralytics import Stated
from calib.data.lists import read_entries
from calib.data.sample import Label
from calib.data.sheet import Columns, as_label, has_file_name, title_key
from calib.errors import CalibError, notify, option
from calib.files import PathLike
from calib.text import some

if TYPE_CHECKING:
    from calib.graph.model import Model

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class GivenLabels:
    """Labels from a file of names and labels, or else one per sample in order, from a file or a sequence."""

    def __init__(self, source: PathLike | Sequence[Label], columns: Columns) -> None:
        self._by_name: dict[str, Label] = {}
        self._in_order: list[Label] = []
        if not isinstance(source, str | os.PathLike):
            self._source, self._in_order = "labels", list(source)
            return
        self._source = str(source)
        try:
            entries, error = read_entries(source, Columns(label=columns.label))
        except CalibError:
            if not columns.data:
                raise
            # `column` is the data's, unless it is needed here.
            entries, error = read_entries(source, columns)
        if error:
            raise CalibError(error)
        if not any(entry.name or has_file_name(entry.whole) for entry in entries):
            self._in_order = [as_label(entry.whole) if entry.whole else entry.label for entry in entries]
            return
        for number, name, label, _ in entries:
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

    def of(self, name: str, position: int) -> Label:
        """The longest ending of the sample's path that has a label decides, with or without its extension."""
        if position < len(self._in_order):
            return self._in_order[position]
        parts = Path(normalize("NFC", str(Path(name).absolute()))).parts
        for tail in (PurePath(*parts[start:]) for start in range(len(parts))):
            for key in (tail.as_posix(), (tail.parent / tail.stem).as_posix()):
                if key in self._by_name:
                    return self._by_name[key]
        remedy = "Give one per sample."
        if self._by_name:
            example = next(iter(self._by_name))
            remedy = f"Add a line for it. A name, such as '{example}', must match the end of its path."
        raise CalibError(f"{self._source} has no label for {name}. {remedy}")


@dataclass(frozen=True)
class FolderLabels:
    """The class of each folder that holds samples."""

    classes: Mapping[str, int]

    @classmethod
    def find(cls, folders: Collection[str], model: "Model") -> "FolderLabels | None":
        """None unless the folders are this model's classes. Nobody asked for these labels, so nothing is raised."""
        count, names = _classes_of(model)
        if len(folders) < 2 or not count:
            return None
        class_names = _class_folders(folders)
        found = sorted(set(class_names.values()))
        if not found or not (numbers := _numbered(found, count, names)):
            return None
        order = "by the model's class names" if title_key(found[0]) in names else "in sorted order"
        notify(f"The folders {some(found, 3)} give the labels, {order}.", expected=True)
        return cls({folder: numbers[name] for folder, name in class_names.items()})

    def of(self, name: str, position: int) -> Label:
        return self.classes[os.path.dirname(name)]  # noqa: PTH120


def _classes_of(model: "Model") -> tuple[int | None, dict[str, int]]:
    """A classifier's number of classes, and the number of each class that its metadata names."""
    from calib.graph.queries import dimensions  # Here, so that a stream alone needs no ONNX.

    if stated := Stated.read(model.ir.metadata_props):
        names = {title_key(name): number for number, name in stated.names.items()}
        return len(stated.names) if stated.task == "classify" else None, names
    shape = dimensions(model.values[model.outputs[0]]) if len(model.outputs) == 1 else None
    sizes = [size or 0 for size in (shape or ())[1:]]
    return math.prod(sizes) if math.prod(sizes) == max(sizes, default=0) else None, {}


def _class_folders(folders: Collection[str]) -> dict[str, str]:
    """For each folder, its first part that the others do not share, below any `train` or `val`."""
    paths = {folder: Path(os.path.abspath(folder)) for folder in folders}  # noqa: PTH100
    root = os.path.commonpath(list(paths.values()))
    parts = {folder: path.relative_to(root).parts for folder, path in paths.items()}
    level = int(all(each and each[0].lower() in _SPLITS for each in parts.values()))
    if any(len(each) <= level for each in parts.values()):
        return {}
    return {folder: normalize("NFC", each[level]) for folder, each in parts.items()}


def _numbered(folders: Sequence[str], count: int, names: Mapping[str, int]) -> dict[str, int] | None:
    """By the model's names, or else in sorted order, as torchvision's ImageFolder numbers them."""
    by_name = {folder: names[title_key(folder)] for folder in folders if title_key(folder) in names}
    if len(set(by_name.values())) == len(folders):
        return by_name
    in_order = {folder: number for number, folder in enumerate(folders)}
    if len(folders) != count or not by_name.items() <= in_order.items():
        return None
    if all(map(str.isdecimal, folders)) and list(folders) != sorted(folders, key=int):
        notify(
            f"The folders {some(folders, 3)} give no labels: their names may be the classes' numbers, or sort "
            f"as text, as in torchvision. To measure accuracy, give {option('labels')}."
        )
        return None
    return in_order
