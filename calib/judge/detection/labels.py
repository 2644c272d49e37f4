"""A detector's labels: a folder of YOLO text files, or a COCO JSON file."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any
from unicodedata import normalize

import numpy as np

from calib.errors import CalibError
from calib.files import read_text, text_lines
from calib.judge.detection.average_precision import GroundTruth
from calib.judge.detection.boxes import Boxes, from_centres, iou
from calib.judge.detection.layout import Size

NOTHING = Boxes(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))

# COCO's ids run to 90 with these gaps. DETR answers with the id, and YOLO's labels count the 80 that are left.
_COCO_IDS = np.setdiff1d(np.arange(1, 91), [12, 26, 29, 30, 45, 66, 68, 69, 71, 83])

Numbered = tuple[Sequence[GroundTruth], Mapping[int, str]]


@dataclass(frozen=True)
class YoloLabels:
    """`file_of` says where the label file of an image would be. `keypoints` is how many values follow a pose's box."""

    path: Path
    file_of: Callable[[str], Path | None] | None = None
    keypoints: int | None = None
    are_rotated: bool = False
    remedy = "Name each label file after its image, with .txt."

    def of(self, image: str, size: Size) -> tuple[GroundTruth, Size] | None:
        """The image's objects, in pixels of the size that comes with them. None if it has no entry."""
        path = (self.file_of or self._search)(image)
        if path is None or not path.is_file():
            return None
        boxes = read_labels(path, self.keypoints, are_rotated=self.are_rotated)
        return GroundTruth.of(boxes.moved(np.flip(size), np.zeros(2))), size

    def numbered(
        self, truths: Sequence[GroundTruth], found: Sequence[Boxes], names: Mapping[int, str]
    ) -> Numbered:
        """The objects under the model's own class numbers, and the names of those."""
        if any((truth.boxes.classes >= len(_COCO_IDS)).any() for truth in truths):
            return truths, names
        ids = np.arange(len(_COCO_IDS))
        return _renumbered(truths, found, ids, [ids, _COCO_IDS], names)

    def _search(self, image: str) -> Path | None:
        """Labels may lie in the same subfolders as their images."""
        paths = ((self.path / tail).with_suffix(".txt") for tail in _tails(image))
        return next((path for path in paths if path.is_file()), None)


class CocoLabels:
    remedy = "Each image needs an entry under 'images', with its 'file_name'."

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            document = json.loads(read_text(path))
            self._names = {
                int(each["id"]): str(each.get("name") or each["id"]) for each in document["categories"]
            }
            objects = defaultdict(list)
            for each in document["annotations"]:
                objects[each["image_id"]].append(self._row(each))
            self._images = {
                PurePath(normalize("NFC", each["file_name"]).replace("\\", "/")): (
                    np.array(objects[each["id"]]).reshape(-1, 7),
                    _size_of(each),
                )
                for each in document["images"]
            }
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise CalibError(
                f"{path} is not a COCO annotation file ({cause}). It needs 'images', 'categories', and "
                "'annotations' that each have an 'image_id', a 'category_id' and a 'bbox'."
            ) from None
        by_name = defaultdict(list)
        for name, entry in self._images.items():
            by_name[PurePath(name.name)].append(entry)
        # The file may name folders that the images have been moved out of.
        self._images = {name: each[0] for name, each in by_name.items() if len(each) == 1} | self._images

    def of(self, image: str, size: Size) -> tuple[GroundTruth, Size] | None:
        tails = _tails(normalize("NFC", image))
        entry = next((self._images[tail] for tail in tails if tail in self._images), None)
        if entry is None:
            return None
        rows, stated = entry
        boxes = Boxes(rows[:, :4], rows[:, 4].astype(int), np.ones(len(rows)))
        return GroundTruth(boxes, rows[:, 5], rows[:, 6] > 0), stated

    def numbered(
        self, truths: Sequence[GroundTruth], found: Sequence[Boxes], names: Mapping[int, str]
    ) -> Numbered:
        """Models number categories in the order of their ids, in the order of the file, by id, or by id - 1."""
        ids, listed = np.unique(list(self._names), return_index=True)
        return _renumbered(truths, found, ids, [np.arange(len(ids)), listed, ids, ids - 1], self._names)

    def _row(self, annotation: dict[str, Any]) -> list[float]:
        left, top, width, height = map(float, annotation["bbox"])
        if not (math.isfinite(left + top + width + height) and min(width, height) >= 0):
            raise ValueError(f"the bbox {annotation['bbox']} is not a left, a top, a width and a height")
        if (category := int(annotation["category_id"])) not in self._names:
            raise ValueError(f"the category {category} is not among the 'categories'")
        area, is_crowd = annotation.get("area") or width * height, annotation.get("iscrowd") or 0
        return [left, top, left + width, top + height, category, float(area), float(is_crowd)]


BoxLabels = YoloLabels | CocoLabels


def read_labels(path: Path, keypoints: int | None = None, *, are_rotated: bool = False) -> Boxes:
    """One image's boxes, as fractions of its size. A polygon gives its bounding box, and keypoints are ignored."""
    corners, classes, spreads = [], [], []
    for number, line in text_lines(read_text(path), path):
        try:
            # Spreadsheets in many languages write a decimal comma.
            label, *values = (float(word.replace(",", ".")) for word in line.split())
        except ValueError:
            label, values = -1.0, []
        # After a pose's box come an x, a y and a visibility for each keypoint.
        has_visibilities = len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
        is_pose = has_visibilities or (keypoints is not None and len(values) == 4 + keypoints)
        points = np.array(values[:4] if is_pose else values)
        whole = len(points) == 4 or (len(points) >= 6 and len(points) % 2 == 0)
        if not (whole and 0 <= label < 2**31 and label.is_integer() and (np.abs(points - 0.5) <= 1).all()):
            raise CalibError(
                f"{path}, line {number} is not a YOLO label. Write 'class x y width height', with the box's "
                "centre and size as fractions of the image."
            )
        pairs = points.reshape(-1, 2)
        corners.append(from_centres(points[None])[0] if len(points) == 4 else [*pairs.min(0), *pairs.max(0)])
        classes.append(int(label))
        # A rectangle's four corners spread three times as much as its area.
        spreads.append(np.diag(pairs[1] ** 2 / 12) if len(points) == 4 else np.cov(pairs.T, bias=True) / 3)
    boxes = Boxes(np.array(corners).reshape(-1, 4), np.array(classes, int), np.ones(len(classes)))
    return replace(boxes, spreads=np.array(spreads).reshape(-1, 2, 2)) if are_rotated else boxes


def _renumbered(
    truths: Sequence[GroundTruth],
    found: Sequence[Boxes],
    ids: np.ndarray,
    numberings: Sequence[np.ndarray],
    names: Mapping[int, str],
) -> Numbered:
    """Each numbering gives a class for each of the sorted `ids`. The float model's detections show which is its own."""
    places = [np.searchsorted(ids, truth.boxes.classes) for truth in truths]
    votes, choices = np.zeros(len(numberings)), np.array(numberings)
    for boxes, truth, place in zip(found, truths, places, strict=True):
        rows, columns = np.nonzero(iou(boxes, truth.boxes) >= 0.5)
        votes += (choices[:, place[columns]] == boxes.classes[rows]) @ boxes.scores[rows]
    numbers = choices[votes.argmax()]
    renumbered = [
        replace(truth, boxes=replace(truth.boxes, classes=numbers[place]))
        for truth, place in zip(truths, places, strict=True)
    ]
    return renumbered, {int(new): names[old] for new, old in zip(numbers, ids, strict=True) if old in names}


def _size_of(image: dict[str, Any]) -> Size:
    if min(size := (int(image["height"]), int(image["width"]))) < 1:
        raise ValueError(f"the image {image['id']} has no size")
    return size


def _tails(image: str) -> Iterator[PurePath]:
    """The suffixes of the image's path, from the longest to the shortest."""
    parts = Path(image).absolute().parts
    return (PurePath(*parts[start:]) for start in range(1, len(parts)))
