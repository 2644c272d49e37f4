"""A detector's labels: a folder of YOLO text files, or a COCO JSON file."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from calib.errors import CalibError
from calib.files import decode_text, read_bytes, text_lines
from calib.judge.average_precision import GroundTruth
from calib.judge.boxes import Boxes, from_centres, iou
from calib.judge.layouts.layout import Size

NOTHING = Boxes(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))


class YoloLabels:
    """`file_of` says where the label file of an image would be."""

    remedy = "Name each label file after its image, with .txt."

    def __init__(self, path: Path, file_of: Callable[[str], Path | None] | None = None) -> None:
        self.path, self._file_of = path, file_of or self._search

    def of(self, image: str, size: Size) -> tuple[GroundTruth, Size] | None:
        """The image's objects, in pixels of the size that comes with them. None if it has no entry."""
        path = self._file_of(image)
        if path is None or not path.is_file():
            return None
        return GroundTruth.of(read_labels(path).moved(np.flip(size), np.zeros(2))), size

    def numbered(
        self, truths: Sequence[GroundTruth], found: Sequence[Boxes]
    ) -> tuple[Sequence[GroundTruth], dict[int, str]]:
        """The objects under the model's own class numbers, and the names of those."""
        return truths, {}

    def _search(self, image: str) -> Path | None:
        """Labels may lie in the same subfolders as their images."""
        paths = ((self.path / tail).with_suffix(".txt") for tail in _tails(image))
        return next((path for path in paths if path.is_file()), None)


class CocoLabels:
    remedy = "Each image needs an entry under 'images', with its 'file_name'."

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            document = json.loads(decode_text(read_bytes(path)))
            self._names = {
                int(each["id"]): str(each.get("name") or each["id"]) for each in document["categories"]
            }
            objects = defaultdict(list)
            for each in document["annotations"]:
                objects[each["image_id"]].append(self._row(each))
            self._images = {
                PurePath(each["file_name"].replace("\\", "/")): (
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
        entry = next((self._images[tail] for tail in _tails(image) if tail in self._images), None)
        if entry is None:
            return None
        rows, stated = entry
        boxes = Boxes(rows[:, :4], rows[:, 4].astype(int), np.ones(len(rows)))
        return GroundTruth(boxes, rows[:, 5], rows[:, 6] > 0), stated

    def numbered(
        self, truths: Sequence[GroundTruth], found: Sequence[Boxes]
    ) -> tuple[Sequence[GroundTruth], dict[int, str]]:
        """Models number categories by position, by id, or by id - 1. The float model's detections show which."""
        ids = np.array(sorted(self._names), int)
        numberings = np.array([np.arange(len(ids)), ids, ids - 1])
        places = [np.searchsorted(ids, truth.boxes.classes) for truth in truths]
        votes = np.zeros(len(numberings))
        for boxes, truth, place in zip(found, truths, places, strict=True):
            rows, columns = np.nonzero(iou(boxes, truth.boxes) >= 0.5)
            votes += (numberings[:, place[columns]] == boxes.classes[rows]) @ boxes.scores[rows]
        numbers = numberings[votes.argmax()]
        return [
            replace(truth, boxes=replace(truth.boxes, classes=numbers[place]))
            for truth, place in zip(truths, places, strict=True)
        ], {int(number): self._names[category] for number, category in zip(numbers, ids, strict=True)}

    def _row(self, annotation: dict[str, Any]) -> list[float]:
        left, top, width, height = map(float, annotation["bbox"])
        if not (math.isfinite(left + top + width + height) and min(width, height) >= 0):
            raise ValueError(f"the bbox {annotation['bbox']} is not a left, a top, a width and a height")
        if (category := int(annotation["category_id"])) not in self._names:
            raise ValueError(f"the category {category} is not among the 'categories'")
        area, is_crowd = annotation.get("area") or width * height, annotation.get("iscrowd") or 0
        return [left, top, left + width, top + height, category, float(area), float(is_crowd)]


BoxLabels = YoloLabels | CocoLabels


def read_labels(path: Path) -> Boxes:
    """One image's boxes, as fractions of its size. A polygon gives its bounding box, and keypoints are ignored."""
    corners, classes = [], []
    for number, line in text_lines(decode_text(read_bytes(path)), path):
        try:
            # Spreadsheets in many languages write a decimal comma.
            label, *values = (float(word.replace(",", ".")) for word in line.split())
        except ValueError:
            label, values = -1.0, []
        # After a pose's box come an x, a y and a visibility for each keypoint.
        is_pose = len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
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
    return Boxes(np.array(corners).reshape(-1, 4), np.array(classes, int), np.ones(len(classes)))


def _size_of(image: dict[str, Any]) -> Size:
    if min(size := (int(image["height"]), int(image["width"]))) < 1:
        raise ValueError(f"the image {image['id']} has no size")
    return size


def _tails(image: str) -> Iterator[PurePath]:
    """The suffixes of the image's path, from the longest to the shortest."""
    parts = Path(image).absolute().parts
    return (PurePath(*parts[start:]) for start in range(1, len(parts)))
