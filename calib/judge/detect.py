"""A detector's figures: the share of FP32's detections that INT8 keeps, and mAP."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from calib.data.resize import Geometry
from calib.errors import CalibError
from calib.judge.average_precision import ANY_SIZE, HIT, SIZES, AveragePrecision, GroundTruth, match
from calib.judge.box_labels import NOTHING
from calib.judge.boxes import Boxes, suppress
from calib.judge.comparison import Change, Comparison
from calib.judge.intervals import bootstrap_interval, share
from calib.judge.layouts.layout import Size
from calib.judge.rules import Rules
from calib.text import counted

# NMS's IoU threshold and the most boxes per image. The second pair is what Ultralytics validates with.
_DEPLOYED_NMS, _VALIDATION_NMS = (0.5, 100), (0.7, 300)
# Average precision sweeps the threshold, so it needs the low-confidence detections too.
_MIN_CONFIDENCE = 0.001
_KEPT_IOU = np.array([0.5])
# A misread layout, or the labels of other images, still hit a box or two by chance.
_CHANCE_MAP50 = 0.01


class Detection:
    """Without labels, FP32's confident detections stand in for them."""

    def __init__(self, rules: Rules) -> None:
        assert rules.layout
        self._layout, self._confidence, self._labels = rules.layout, rules.confidence, rules.box_labels
        self._names = dict(rules.class_names)
        self._fp32: list[Boxes] = []
        self._int8: list[Boxes] = []
        self._truths: list[GroundTruth] = []
        self._found = self._found_int8 = self._kept = self._labelled = 0

    def add(self, pair: Comparison) -> Change:
        geometry, least = pair.geometry, min(self._confidence, _MIN_CONFIDENCE)
        both = [self._layout.read(outputs, geometry.canvas, least) for outputs in (pair.fp32, pair.int8)]
        entry = self._labels.of(pair.sample.name, geometry.original) if self._labels else None
        truth, size = entry or (GroundTruth.of(NOTHING), geometry.original)
        self._labelled += entry is not None
        self._truths.append(truth)
        for found, boxes in zip((self._fp32, self._int8), both, strict=True):
            swept = self._suppressed(boxes, *_VALIDATION_NMS)
            found.append(_on_image(swept, geometry, size, clip=self._labels is not None))

        reference, quantized = (
            self._suppressed(boxes.above(self._confidence), *_DEPLOYED_NMS) for boxes in both
        )
        is_kept = match(reference, GroundTruth.of(quantized), _KEPT_IOU)[0] == HIT
        is_matched = match(quantized, GroundTruth.of(reference), _KEPT_IOU)[0] == HIT
        self._found += len(reference)
        self._found_int8 += len(quantized)
        self._kept += int(is_kept.sum())
        return Change(
            float(reference.scores[~is_kept].sum() + quantized.scores[~is_matched].sum()),
            pair.sample,
            f"{(~is_kept).sum()} of {counted(len(reference), 'detection')} lost, {(~is_matched).sum()} new",
            (_on_image(reference, geometry, (1, 1)), _on_image(quantized, geometry, (1, 1))),
        )

    def figures(self) -> dict[str, Any]:
        figures = {
            "layout": self._layout.name,
            **share("agreement", self._kept, self._found),
            "detections_fp32": self._found,
            "detections_int8": self._found_int8,
            "detections_kept": self._kept,
        }
        reference, quantized = self._tables
        if not self._labels:
            return figures | {"map_agreement": quantized.mean().item() if quantized.size else None}
        if not reference.size or reference[:, 0].mean() < _CHANCE_MAP50:
            raise CalibError(
                f"The float model finds nothing that is labelled in {self._labels.path}, so no loss can be measured. "
                f"Its outputs were read as {self._layout.name}, and gave {counted(self._found, 'detection')}. "
                "Check the preprocessing and the labels' classes, or read the outputs with --decode FILE.py:FUNCTION."
            )
        for side, table in (("fp32", reference), ("int8", quantized)):
            figures |= {f"map_{side}": table.mean().item(), f"map50_{side}": table[:, 0].mean().item()}
        return figures | {"drop": figures["map_fp32"] - figures["map_int8"]}

    def details(self) -> dict[str, Any]:
        """The figures that take longer."""
        reference, quantized = self._precisions
        if not len(reference.classes):
            return {}

        def drop(draws: np.ndarray) -> float:
            gaps = reference.table(draws) - quantized.table(draws)
            return gaps.mean() if gaps.size else np.nan

        low, high = bootstrap_interval(drop, len(self._truths))
        by_class = zip(reference.classes.tolist(), reference.counts, *self._tables, strict=True)
        by_size = {name: self._measure(size) for name, size in SIZES.items()}
        key = "drop_interval" if self._labels else "map_agreement_interval"
        return {
            key: (low, high) if self._labels else (1 - high, 1 - low),
            "per_class": [{"class": n, "name": self._names.get(n), **_part(*rest)} for n, *rest in by_class],
            "per_size": [
                {"size": name, **_part(a.counts.sum(), a.table(), b.table())}
                for name, (a, b) in by_size.items()
                if len(a.classes)
            ],
        }

    @cached_property
    def _ground_truth(self) -> Sequence[GroundTruth]:
        if not self._labels:
            return [GroundTruth.of(boxes[boxes.areas > 0].above(self._confidence)) for boxes in self._fp32]
        if not self._labelled:
            raise CalibError(
                f"{self._labels.path} holds labels for none of the images. {self._labels.remedy}"
            )
        truths, names = self._labels.numbered(self._truths, self._fp32)
        self._names |= names
        return truths

    @cached_property
    def _precisions(self) -> list[AveragePrecision]:
        return self._measure(ANY_SIZE)

    @cached_property
    def _tables(self) -> list[np.ndarray]:
        return [each.table() for each in self._precisions]

    def _measure(self, size: tuple[float, float]) -> list[AveragePrecision]:
        return [AveragePrecision(found, self._ground_truth, size) for found in (self._fp32, self._int8)]

    def _suppressed(self, boxes: Boxes, overlap: float, most: int) -> Boxes:
        return suppress(boxes, overlap, most) if self._layout.needs_nms else boxes[:most]


def _on_image(boxes: Boxes, geometry: Geometry, size: Size, *, clip: bool = True) -> Boxes:
    """From the input's pixels to those of the image at `size`, clipped to its edges as labels are."""
    factors = np.flip(np.divide(size, geometry.scaled))
    moved = boxes.moved(factors, -factors * np.flip(geometry.offset))
    return replace(moved, corners=moved.corners.clip(0, size[::-1] * 2)) if clip else moved


def _part(count: int, reference: np.ndarray, quantized: np.ndarray) -> dict[str, Any]:
    return {"count": int(count), "fp32": float(reference.mean()), "int8": float(quantized.mean())}
