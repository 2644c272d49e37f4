"""An Ultralytics dataset file, such as `data.yaml`: `train` is for calibration and `val` for evaluation."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from calib.data.listing import Files
from calib.data.sample import Sample, Source
from calib.errors import CalibError, option
from calib.files import PathLike, read_text

DATASET_SUFFIXES = (".yaml", ".yml")
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class YoloDataset:
    """`names` has each class's name under its number. The file's `download` script is never run."""

    path: Path
    names: Mapping[int, str]
    settings: Mapping[str, Any]
    datadirs: Sequence[PathLike]

    @classmethod
    def read(cls, path: Path, datadirs: Sequence[PathLike]) -> "YoloDataset":
        import yaml

        try:  # BaseLoader keeps all values as text, so that the classes `no` and `007` keep their names.
            settings = yaml.load(read_text(path, _MAX_BYTES), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
            raise CalibError(f"{path} is not YAML ({' '.join(str(error).split())}). Fix the file.") from None
        if not (isinstance(settings, dict) and settings.keys() & {"train", "val", "validation"}):
            raise CalibError(
                f"{path} has neither 'train' nor 'val', so it is not an Ultralytics dataset file. "
                f"If it describes the preprocessing, give it as {option('preprocess')}."
            )
        settings.setdefault("val", settings.get("validation"))
        return cls(path, _class_names(settings.get("names") or [], path), settings, datadirs)

    @staticmethod
    def label_file(image: PathLike) -> Path:
        """Where Ultralytics looks: the last folder called `images` becomes `labels`, and the suffix `.txt`.

        If the split's folder is a link, the labels may lie beside the link or beside its target.
        """
        given = Path(os.path.abspath(image))  # noqa: PTH100
        files = []
        for path in (given, Path(os.path.realpath(given.parent), given.name)):
            swapped = f"{os.sep}labels{os.sep}".join(str(path).rsplit(f"{os.sep}images{os.sep}", 1))
            files.append(Path(swapped).with_suffix(".txt"))
        return next(filter(os.path.isfile, files), files[0])

    def paths(self, split: str) -> list[Path]:
        """The folders and list files of `train` or `val`."""
        stated = self.settings.get(split)
        entries: list[Any] = stated if isinstance(stated, list) else [stated]
        if not (stated and all(isinstance(entry, str) for entry in entries)):
            raise CalibError(f"{self.path}: '{split}' names no images. Give it a folder or a list file.")
        return [self._located(entry.replace("\\", "/"), split) for entry in entries]

    def _located(self, entry: str, split: str) -> Path:
        # Roboflow writes ../train/images for a folder that lies beside the file.
        spellings = dict.fromkeys([entry, entry.removeprefix("../")])
        places = list(dict.fromkeys(root / each for root in self._roots() for each in spellings))
        for place in filter(os.path.exists, places):
            return place
        raise CalibError(
            f"{self.path}: the images of '{split}' are not at {' or '.join(map(str, places))}. "
            f"Fix 'path' there, or name the folder that holds the dataset with {option('datadir')}."
        )

    def _roots(self) -> list[Path]:
        """`datadir` stands for Ultralytics' `datasets_dir`. A `path` that does not exist is assumed to have moved."""
        beside, given = self.path.parent, list(map(Path, self.datadirs))
        root = self.settings.get("path")
        if not (root and isinstance(root, str)):
            return [beside, *given]
        stated = Path(os.path.expanduser(root.replace("\\", "/")))  # noqa: PTH111
        roots = [folder / stated for folder in (Path(), *given, beside, Path("datasets"))]
        moved = [folder / PureWindowsPath(root).name for folder in (*given, beside)]
        return list(filter(os.path.isdir, roots)) or [*filter(os.path.isdir, moved), *given, beside, stated]


class Split(Source):
    """The images of `train` or `val`. They are listed at first use, since a command needs only one split."""

    has_images = True

    def __init__(self, dataset: YoloDataset, split: str, skip_bad: bool) -> None:
        super().__init__(f"{dataset.path} ({split})", skip_bad)
        self.dataset, self._split = dataset, split

    @property
    def count(self) -> int:
        return self._listing.count

    @property
    def files(self) -> Iterator[PathLike]:
        return chain([self.dataset.path], self._listing.files)

    @property
    def passed_over(self) -> Mapping[str, int]:
        return self._listing.passed_over

    def samples(self) -> Iterator[Sample]:
        return self._listing.samples()

    def identity(self, through: Sample | None = None) -> str:
        return self._listing.identity(through)

    @cached_property
    def _listing(self) -> Files:
        listing = Files(self.dataset.paths(self._split), self.dataset.datadirs, self._skip_bad)
        self.skipped += listing.skipped
        return listing


def _class_names(names: Any, path: Path) -> dict[int, str]:
    if isinstance(names, str):  # Darknet's way: the path of a file of names.
        return {}
    numbered = {str(number): name for number, name in enumerate(names)} if isinstance(names, list) else names
    if not all(key.isdecimal() and len(key) < 10 and isinstance(name, str) for key, name in numbered.items()):
        raise CalibError(f"{path}: 'names' is neither a list of names nor numbers with names. Fix it.")
    return {int(key): name for key, name in numbered.items()}
