"""How to score: the task, its labels, and the detection of the task for `auto`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from calib.data.batch_stream import BatchStream, as_stream
from calib.data.sample import Label
from calib.data.sources import Data
from calib.errors import CalibError, did_you_mean
from calib.files import PathLike
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.patterns.head import reordered
from calib.judge.box_labels import BoxLabels, CocoLabels, YoloLabels
from calib.judge.classify import looks_like_logits
from calib.judge.comparison import Comparison, shapes_of
from calib.judge.embed import ends_in_norm, is_pooler, looks_like_embedding
from calib.judge.layouts import joined, listed, paired
from calib.judge.layouts.decoded import Decode, decoded_by
from calib.judge.layouts.layout import Example, Layout

_YOLO = "[batch, anchors, 5 + classes], [batch, 4 + classes, anchors] or [batch, detections, 6]"
_SSD = "two outputs, scores [batch, anchors, classes] and decoded boxes [batch, anchors, 4]"
# The layouts that each detection task tries, in order, and what an error says that it needs.
_DETECTORS: dict[str, tuple[Sequence[Callable[[Sequence[Example]], Layout | None]], str]] = {
    "detect": (
        (listed.recognise, paired.recognise, joined.recognise),
        "the outputs of a detector that calib knows",
    ),
    "ssd": ((listed.recognise, paired.recognise_ssd), _SSD),
    "yolo": ((listed.recognise, joined.recognise), f"an output of {_YOLO}, with scores from 0 to 1"),
}
TASKS = ("auto", "classify", *_DETECTORS, "embed", "none")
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
    """The user's choices, then what `labelled` adds, then what `settled` does. Class labels come with the samples."""

    task: str = "auto"
    confidence: float = DEFAULT_CONFIDENCE
    p: float = 3.0
    metric: Metric | None = None
    decode: Decode | None = None

    box_labels: BoxLabels | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)
    normalised_outputs: frozenset[str] = frozenset()
    poolers: frozenset[str] = frozenset()
    reordered: frozenset[str] = frozenset()

    layout: Layout | None = None
    is_guess: bool = False

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise CalibError(
                f"There is no task '{self.task}'. Choose one of: {', '.join(TASKS)}.{did_you_mean(self.task, TASKS)}"
            )
        if self.decode and not self.may_detect:
            raise CalibError(
                f"--decode reads a detector's outputs, but the task is {self.task}. Drop one of them."
            )
        if not 0 < self.confidence <= 1:
            raise CalibError(
                f"The confidence is {self.confidence}. Give a score above 0 and up to 1, such as 0.25."
            )
        if not 0 < self.p < math.inf:
            raise CalibError(f"p is {self.p}. Give a finite number above 0, such as 3.")

    @property
    def may_detect(self) -> bool:
        return self.task == "auto" or self.task in _DETECTORS

    @property
    def is_settled(self) -> bool:
        return self.layout is not None or not self.may_detect


def labelled(
    model: Model, data: BatchStream | Data, labels: Labels | None, rules: Rules
) -> tuple[BatchStream, Rules]:
    """Class labels go to the stream. Boxes go to the rules, with what the graph shows about the outputs."""
    stream = as_stream(data).for_inputs(model.inputs)
    path = Path(labels) if isinstance(labels, str | os.PathLike) else None
    boxes: BoxLabels | None = None
    if path and (path.is_dir() or path.suffix.lower() == ".json"):
        if not rules.may_detect:
            raise CalibError(
                f"{path} holds labels for a detector. Pass --task detect, or give a file of classes."
            )
        boxes = YoloLabels(path) if path.is_dir() else CocoLabels(path)
    elif labels is not None:
        if rules.decode or rules.task in _DETECTORS:
            raise CalibError(
                f"{path or 'labels'}: a detector's labels are a folder with one YOLO text file per image, "
                "or a COCO .json file. Check the path."
            )
        stream = stream.with_labels(labels)
    elif (dataset := stream.dataset) and rules.may_detect:
        is_labelled = any(dataset.label_file(sample.name).is_file() for sample in stream.samples())
        boxes = YoloLabels(dataset.path, dataset.label_file) if is_labelled else None
    names = stream.dataset.names if stream.dataset else {}
    normalised = frozenset(name for name in model.outputs if ends_in_norm(model.values[name]))
    return stream, replace(
        rules,
        box_labels=boxes,
        class_names=names,
        normalised_outputs=normalised,
        poolers=frozenset(name for name in model.outputs if is_pooler(model.values[name])),
        reordered=reordered(model.ir.graph),
    )


def settled(rules: Rules, pairs: Sequence[Comparison]) -> Rules:
    """`rules` with a task in place of `auto`, and a detector's layout, from the float outputs of a few samples."""
    if rules.is_settled:
        return rules
    examples = [(pair.fp32, pair.geometry.canvas) for pair in pairs]
    task = "detect" if rules.task == "auto" else rules.task
    recognisers, needs = _DETECTORS[task]
    if rules.decode:
        return replace(rules, task=task, layout=decoded_by(rules.decode, examples[0]))
    is_explicit = rules.task != "auto" or rules.box_labels is not None
    if is_explicit or _may_be_detector(pairs):
        for recognise in recognisers:
            if layout := recognise(examples):
                return replace(rules, task=task, layout=layout)
    if is_explicit:
        asker = f"The task {task} needs" if rules.task != "auto" else "Box labels need"
        raise CalibError(
            f"{asker} {needs}, but the model gives {shapes_of(pairs[0].fp32)}. "
            "Choose another task, or read the outputs with --decode FILE.py:FUNCTION."
        )
    return replace(rules, task=_guess(rules, pairs), is_guess=True)


def _may_be_detector(pairs: Sequence[Comparison]) -> bool:
    takes_images = any(array.ndim > 2 for array in pairs[0].feeds.values())
    gives_values = any(array.any() for pair in pairs for array in pair.fp32.values())
    return takes_images and gives_values and not all(looks_like_logits(pair.fp32) for pair in pairs)


def _guess(rules: Rules, pairs: Sequence[Comparison]) -> str:
    are_logits = all(looks_like_logits(pair.fp32) for pair in pairs)
    if are_logits and pairs[0].sample.label is not None and not rules.normalised_outputs:
        return "classify"
    # A depth map or a matte has the shape of a row of tokens.
    planes = {array.shape[2:] for array in pairs[0].feeds.values() if array.ndim == 4}
    if all(
        array.shape[1:] not in planes and looks_like_embedding(array, name in rules.normalised_outputs)
        for pair in pairs
        for name, array in pair.fp32.items()
    ):
        return "embed"
    return "classify" if are_logits else "none"
