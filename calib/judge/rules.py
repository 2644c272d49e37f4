"""What the user says about judging: the task, the labels, and functions of their own."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from calib.data.configs.ultralytics import Stated
from calib.data.dataset import Dataset
from calib.data.sample import Label
from calib.data.yolo_dataset import YoloDataset
from calib.errors import CalibError, did_you_mean, option
from calib.files import PathLike
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.judge.detection.labels import BoxLabels, CocoLabels, YoloLabels
from calib.judge.detection.layout import Decode

DETECTION_TASKS = ("detect", "ssd", "yolo")
TASKS = ("auto", "classify", *DETECTION_TASKS, "embed", "none")
DEFAULT_CONFIDENCE = 0.25

Labels = PathLike | Sequence[Label]


@dataclass(frozen=True)
class Case:
    """What a metric knows of a sample, beside the outputs that it is to score."""

    index: int
    name: str
    label: Label
    fp32: Feeds


Metric = Callable[[Feeds, Case], float]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The user's choices, and then what `labelled` adds. Class labels come with the samples."""

    task: str = "auto"
    confidence: float = DEFAULT_CONFIDENCE
    p: float = 3.0
    metric: Metric | None = None
    decode: Decode | None = None

    box_labels: BoxLabels | None = None
    mask_folder: Path | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)
    stated: Stated | None = None

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise CalibError(
                f"There is no task '{self.task}'. Choose one of: {', '.join(TASKS)}.{did_you_mean(self.task, TASKS)}"
            )
        if self.decode and not self.may_detect:
            raise CalibError(
                f"{option('decode')} reads a detector's outputs, but the task is {self.task}. Drop one of them."
            )
        if not 0 < self.confidence <= 1:
            raise CalibError(
                f"The confidence is {self.confidence}. Give a score above 0 and up to 1, such as 0.25."
            )
        if not 0 < self.p < math.inf:
            raise CalibError(f"p is {self.p}. Give a finite number above 0, such as 3.")

    @property
    def may_detect(self) -> bool:
        return self.task == "auto" or self.task in DETECTION_TASKS


def labelled(model: Model, dataset: Dataset, labels: Labels | None, rules: Rules) -> tuple[Dataset, Rules]:
    """Class labels go to the dataset. Boxes, masks, and what the files state go to the rules."""
    dataset = dataset.for_model(model)
    stated, yolo = Stated.read(model.ir.metadata_props), dataset.yolo
    names = (yolo and yolo.names) or (stated and stated.names) or _alphabet(model)
    rules = replace(rules, stated=stated, class_names=names)
    keypoints = _keypoint_values(stated, yolo)
    path = Path(labels) if isinstance(labels, str | os.PathLike) else None
    if path and path.is_dir() and not any(path.rglob("*.txt")) and any(path.rglob("*.png")):
        return dataset, replace(rules, mask_folder=path)
    if path and (path.is_dir() or path.suffix.lower() == ".json"):
        if not rules.may_detect:
            raise CalibError(
                f"{path} holds labels for a detector. Set {option('task')} to detect, or give a file of classes."
            )
        boxes = YoloLabels(path, keypoints=keypoints) if path.is_dir() else CocoLabels(path)
        return dataset, replace(rules, box_labels=boxes)
    if labels is not None:
        if rules.decode or rules.task in DETECTION_TASKS:
            raise CalibError(
                f"{path or 'labels'}: a detector's labels are a folder with one YOLO text file per image, "
                "or a COCO .json file. Check the path."
            )
        return dataset.with_labels(labels), rules
    if yolo and rules.may_detect and any(yolo.label_file(each.name).is_file() for each in dataset.samples()):
        return dataset, replace(rules, box_labels=YoloLabels(yolo.path, yolo.label_file, keypoints))
    return dataset, rules


def _alphabet(model: Model) -> dict[int, str]:
    """RapidOCR's exports list their characters, one on each line. The blank comes before them, and a space after."""
    characters = model.ir.metadata_props.get("character", "").splitlines()
    return dict(enumerate([*characters, " "], start=1)) if characters else {}


def _keypoint_values(stated: Stated | None, yolo: YoloDataset | None) -> int | None:
    shape = (yolo and yolo.settings.get("kpt_shape")) or (stated and stated.kpt_shape) or ()
    return math.prod(map(int, shape)) if shape and all(str(each).isdecimal() for each in shape) else None
