"""A detector, judged at the confidence at which it is deployed, and by mAP, which cannot see that."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calib.data.resize import Geometry
from calib.errors import CalibError, option
from calib.judge.detection import extras, joined, listed, paired
from calib.judge.detection.average_precision import SIZES, AveragePrecision, GroundTruth
from calib.judge.detection.boxes import Boxes, likeness, matched, suppress
from calib.judge.detection.labels import NOTHING, BoxLabels, YoloLabels
from calib.judge.detection.layout import Anchors, Example, Layout, Size, UserLayout, anchors_per_cell
from calib.judge.detection.stated import stated_layout
from calib.judge.intervals import Interval, bootstrap_interval, share_interval
from calib.judge.judge import (
    Accuracy,
    Breakdown,
    Change,
    Check,
    Figure,
    Hearing,
    Judge,
    Judgement,
    Limits,
    Mark,
    Part,
)
from calib.judge.kinds.numbers import NOISE
from calib.judge.noise import Noise, decibels, energy, ratio_of
from calib.judge.pair import Pair, shapes_of
from calib.text import counted

# Each as a share of the float model's detections.
_LOST = _INVENTED = Limits(0.13, 0.27)
_COUNT = Limits(0.08, 0.25)
# Those that change by far more than a flicker about the threshold.
_OUTRIGHT = Limits(0.02, 0.08)
# Those that are kept, but whose mask, keypoints or angle are mostly wrong.
_SPOILED = Limits(0.02, 0.05)
# The squared change in scores, and in boxes over their size, against the squared scores. It tracks the loss of mAP.
_DRIFT = Limits(0.025, 0.13)

# NMS's IoU threshold and the most boxes per image. The second pair is what Ultralytics validates with.
_DEPLOYED_NMS, _VALIDATION_NMS = (0.5, 100), (0.7, 300)
# Average precision sweeps the threshold, so it needs the low-confidence detections too.
_MIN_CONFIDENCE = 0.001
_LEAST_SCORE = 0.01
_SAME_IOU = 0.5
# A misread layout, or the labels of other images, still hit a few boxes by chance.
_CHANCE_MAP50 = 0.05

_YOLO = "[batch, anchors, 5 + classes], [batch, 4 + classes, anchors] or [batch, detections, 6]"
_SSD = "two outputs, scores [batch, anchors, classes] and decoded boxes [batch, anchors, 4]"
# The layouts that each task tries, in order, and what an error says that it needs.
_LAYOUTS: dict[str, tuple[Sequence[Callable[[Sequence[Example]], Layout | None]], str]] = {
    "detect": (
        (listed.recognise, paired.recognise, joined.recognise),
        "the outputs of a detector that calib knows",
    ),
    "ssd": ((listed.recognise, paired.recognise_ssd), _SSD),
    "yolo": ((listed.recognise, joined.recognise), f"an output of {_YOLO}, with scores from 0 to 1"),
}


def detections(hearing: Hearing) -> Iterator[Judge]:
    rules, task = hearing.rules, "detect" if hearing.rules.task == "auto" else hearing.rules.task
    examples = [
        ({name: pair.fp32[name] for name in hearing.outputs}, pair.geometry.canvas)
        for pair in hearing.examples
    ]
    if not rules.may_detect or not (layout := _layout(hearing, task, examples)):
        return
    found = [layout.read(*each, _LEAST_SCORE)[: _DEPLOYED_NMS[1]] for each in examples]
    stated_task = hearing.model.ir.metadata_props.get("task")
    carried = extras.recognise(found, examples[0][0], rules.stated, stated_task)
    labels = rules.box_labels
    if isinstance(labels, YoloLabels) and isinstance(carried, extras.Angles):
        labels = replace(labels, are_rotated=True)
    outputs = (*layout.reads, *(carried.reads if carried else ()))
    has_anchors = hearing.examples[0].reordered.isdisjoint(outputs)
    sees = any(len(each.above(rules.confidence)) for each in found)
    yield Detections(
        outputs,
        task,
        layout,
        carried,
        rules.confidence,
        labels,
        rules.class_names,
        hearing.inner,
        has_anchors,
        sees,
    )


@dataclass(frozen=True)
class _Deployed:
    """Both models' detections from the confidence up, and the indices in each of those that they share."""

    fp32: Boxes
    quantized: Boxes
    shared: tuple[np.ndarray, np.ndarray]

    @property
    def kept(self) -> tuple[Boxes, Boxes]:
        return self.fp32[self.shared[0]], self.quantized[self.shared[1]]

    @property
    def lost(self) -> Boxes:
        return self.fp32[np.setdiff1d(np.arange(len(self.fp32)), self.shared[0])]

    @property
    def invented(self) -> Boxes:
        return self.quantized[np.setdiff1d(np.arange(len(self.quantized)), self.shared[1])]


@dataclass
class Detections(Judge):
    """SQNR is taken at the `inner` tensors, since in the outputs the boxes outweigh the scores.

    `has_anchors` is false where noise may reorder the rows, and `sees` where the examples held nothing to detect.
    """

    outputs: tuple[str, ...]
    task: str = field()
    layout: Layout
    carried: extras.Extras | None
    confidence: float
    labels: BoxLabels | None
    names: Mapping[int, str]
    inner: Sequence[str]
    has_anchors: bool
    sees: bool
    kind = "detections"
    reads_inner = True
    _swept: tuple[list[Boxes], list[Boxes]] = field(init=False, default_factory=lambda: ([], []))
    _truths: list[GroundTruth] = field(init=False, default_factory=list)
    _sums: Counter[str] = field(init=False, default_factory=Counter)
    _drift: np.ndarray = field(init=False, default_factory=lambda: np.zeros(2))
    _extra_errors: list[float] = field(init=False, default_factory=list)
    _noise: dict[str, Noise] = field(init=False, default_factory=dict)

    def energies(self, pair: Pair) -> Sequence[tuple[float, float]]:
        if not self.sees:
            both = map(pair.both, self.inner or self.outputs)
            return [(energy(after - before), energy(before) * NOISE.good) for before, after in both]
        noise, signal = _drift(*self._anchors(pair))
        parts = [(noise, signal * _DRIFT.good)]
        if self.carried:
            found = self._deployed([self._read(pair, side, self.confidence) for side in range(2)])
            errors = self.carried.errors(pair, *found.kept)
            parts.append((errors.sum(), len(errors) * self.carried.limits.good))
        return parts

    def add(self, pair: Pair) -> float:
        least = min(self.confidence / 5, _MIN_CONFIDENCE if self.labels else 1)
        both = [self._read(pair, side, least) for side in range(2)]
        entry = self.labels.of(pair.sample.name, pair.geometry.original) if self.labels else None
        truth, size = entry or (GroundTruth.of(NOTHING), pair.geometry.original)
        self._truths.append(truth)
        for swept, boxes in zip(self._swept, both, strict=True):
            kept = replace(self._suppressed(boxes, *_VALIDATION_NMS), extras=None)
            swept.append(_on_image(kept, pair.geometry, size, clip=self.labels is not None))
        found = self._deployed(both)
        (before, after), lost, invented = found.kept, found.lost, found.invented
        outright = self._unexplained(lost, both[1]) + self._unexplained(invented, both[0])
        self._sums.update(
            fp32=len(found.fp32), quantized=len(found.quantized), kept=len(before), outright=outright
        )
        self._sums.update(labelled=entry is not None, unlabelled_detections=0 if entry else len(found.fp32))
        self._sums["shift"] += (after.scores - before.scores).sum().item()
        self._drift += _drift(*self._anchors(pair))
        errors = self.carried.errors(pair, before, after) if self.carried else np.zeros(0)
        self._extra_errors += errors.tolist()
        # Another tool may have renamed the inner tensors, and an engine gives none.
        has_inner = self.inner and all(name in pair.quantized for name in self.inner)
        for name in self.inner if has_inner else self.outputs:
            if pair.fp32[name].dtype.kind == "f":
                self._noise.setdefault(name, Noise()).add(*pair.both(name))
        return float(lost.scores.sum() + invented.scores.sum() + errors.sum())

    def change(self, pair: Pair) -> Change:
        found = self._deployed([self._read(pair, side, self.confidence) for side in range(2)])
        lost, invented = found.lost, found.invented
        # The same box under another class is one change, and not a loss and an invention.
        before, after = (replace(each, classes=0 * each.classes) for each in (lost, invented))
        old, new = matched(before, after, _SAME_IOU)
        rest = _Deployed(lost, invented, (old, new))
        names = self._numbered()[1] if self._sums["labelled"] else self.names

        def named(boxes: Boxes) -> list[str]:
            return [names.get(number, f"class {number}") for number in boxes.classes.tolist()]

        changed = [f"{a} to {b}" for a, b in zip(named(lost[old]), named(invented[new]), strict=True)]
        groups = {
            "kept": (found.kept[1], named(found.kept[1])),
            "lost": (rest.lost, named(rest.lost)),
            "invented": (rest.invented, named(rest.invented)),
            "changed": (invented[new], changed),
        }
        marks = [
            Mark(tuple(corners), f"{title} {score:.2f}", fate)  # type: ignore[arg-type]
            for fate, (boxes, titles) in groups.items()
            for corners, title, score in zip(
                _on_image(boxes, pair.geometry, (1, 1)).corners.tolist(), titles, boxes.scores, strict=True
            )
        ]
        words = [
            f"{fate}: {_tallied(titles)}" for fate, (_, titles) in groups.items() if titles and fate != "kept"
        ]
        kept = f"Keeps {len(found.kept[0])} of {counted(len(found.fp32), 'detection')}"
        return Change(pair.sample, "; ".join([kept, *words]), marks)

    def judgement(self, detailed: bool) -> Judgement:
        sums = self._sums
        ratios = [each.ratio for each in self._noise.values() if each.signal]
        ratio, is_inner = float(np.mean(ratios or [0])), any(name in self._noise for name in self.inner)
        title = "SQNR before the head" if is_inner else "SQNR"
        if not self.has_anchors and sums["fp32"]:
            # Even in FP16 the model picks other queries among the many that see nothing, which would pass for noise.
            ratio, title, is_inner = ratio_of(*self._drift), "SQNR of scores and boxes", False
        figures = [
            Figure("sqnr_db", title, decibels(ratio), "decibels"),
            Figure.paired("detections", "Detections", sums["fp32"], sums["quantized"], "number"),
            Figure.share("agreement", "FP32 detections kept", sums["kept"], sums["fp32"]),
            Figure("detections_invented", "Detections invented", sums["quantized"] - sums["kept"], "number"),
            Figure(
                "score_shift", "Mean shift in score", sums["shift"] / sums["kept"] if sums["kept"] else None
            ),
        ]
        figures.append(
            Figure("drift", "Drift of scores and boxes", ratio_of(*self._drift) if sums["fp32"] else None)
        )
        checks, blank = list(self._checks()), None
        if self.carried and self._extra_errors:
            error = float(np.mean(self._extra_errors))
            figures.append(Figure(self.carried.key, self.carried.title, 1 - error))
            checks.append(Check(error, self.carried.limits, f"{self.carried.title} is {1 - error:.1%}."))
            ruined = float(np.mean(np.greater(self._extra_errors, 0.5)))
            checks.append(
                Check(
                    ruined,
                    _SPOILED,
                    f"{self.carried.title} is under 50% for {ruined:.1%} of the detections.",
                )
            )
        if not sums["fp32"]:
            checks = [Check(ratio, NOISE, f"The SQNR is {decibels(ratio):.1f} dB.")]
            blank = f"The float model finds nothing in these samples, with its outputs read as {self.layout.name}."
        facts = {"layout": self.layout.name, "sqnr_before_head": is_inner, "detections_kept": sums["kept"]}
        by_map = self._by_map(detailed)
        figures += by_map.figures
        blank = None if by_map.accuracy else blank
        return replace(by_map, checks=checks, figures=figures, facts=tuple(facts.items()), blank=blank)

    def _checks(self) -> Iterator[Check]:
        before, after, kept = (self._sums[key] for key in ("fp32", "quantized", "kept"))
        if not before:
            return
        keeps = f"It keeps {kept / before:.1%} of the float model's {counted(before, 'detection')}"
        evidence = f"{keeps}, and invents {after - kept:,}."
        for count, limits, text in (
            (before - kept, _LOST, evidence),
            (after - kept, _INVENTED, evidence),
            (
                abs(after - before),
                _COUNT,
                f"It finds {after:,} objects where the float model finds {before:,}.",
            ),
            (
                self._sums["outright"],
                _OUTRIGHT,
                f"{keeps}, and {self._sums['outright']:,} come or go outright.",
            ),
        ):
            yield Check(
                count / before, limits, text, share_interval(min(count, before), before)[0] > limits.good
            )
        drift = ratio_of(*self._drift)
        yield Check(drift, _DRIFT, f"{keeps}, and its scores and boxes drift by {drift:.1%}.")

    def _by_map(self, detailed: bool) -> Judgement:
        """Against the labels if they fit, and otherwise against the float model's confident detections."""
        unfit = None
        if self.labels:
            truths, names = self._numbered()
            precisions = [AveragePrecision(each, truths) for each in self._swept]
            if not (unfit := self._why_unfit(self.labels, precisions[0].table())):
                (before, after), interval = (each.table() for each in precisions), self._interval(*precisions)
                figures = [
                    Figure.paired("map", "mAP 50-95", before.mean().item(), after.mean().item()),
                    Figure.paired("map50", "mAP 50", before[:, 0].mean().item(), after[:, 0].mean().item()),
                    Figure("drop", "mAP drop", (before.mean() - after.mean()).item(), interval=interval),
                ]
                accuracy = Accuracy.of(
                    "mAP", before.mean().item(), after.mean().item(), interval, len(truths)
                )
                return Judgement([], figures, accuracy, self._breakdowns(truths, names) if detailed else ())
        truths = [GroundTruth.of(boxes[boxes.areas > 0].above(self.confidence)) for boxes in self._swept[0]]
        table = (quantized := AveragePrecision(self._swept[1], truths)).table()
        figure = Figure("map_agreement", "mAP against FP32", table.mean().item() if table.size else None)
        if not (detailed and table.size):
            return Judgement([], [figure], unfit_labels=unfit)
        low, high = self._interval(AveragePrecision(self._swept[0], truths), quantized)
        figure = replace(figure, interval=(1 - high, 1 - low))
        return Judgement([], [figure], None, self._breakdowns(truths, self.names), unfit_labels=unfit)

    def _numbered(self) -> tuple[Sequence[GroundTruth], Mapping[int, str]]:
        assert self.labels
        return self.labels.numbered(self._truths, self._swept[0], self.names)

    def _why_unfit(self, labels: BoxLabels, fp32: np.ndarray) -> str | None:
        covered, images = self._sums["labelled"], counted(len(self._truths), "image")
        # An image with no entry holds no object, so the float model should find little in it.
        if not covered or self._sums["unlabelled_detections"] > self._sums["fp32"] / 2:
            return f"{labels.path} has labels for {covered:,} of {images}. {labels.remedy}"
        if not fp32.size or fp32[:, 0].mean() < _CHANCE_MAP50:
            return (
                f"The float model finds next to nothing that is labelled in {labels.path}. Its outputs were read as "
                f"{self.layout.name}, and gave {counted(self._sums['fp32'], 'detection')}. Check the preprocessing "
                f"and the labels' classes, or read the outputs with {option('decode')}."
            )
        return None

    def _interval(self, fp32: AveragePrecision, quantized: AveragePrecision) -> Interval:
        def drop(draws: np.ndarray) -> float:
            gaps = fp32.table(draws) - quantized.table(draws)
            return gaps.mean() if gaps.size else np.nan

        return bootstrap_interval(drop, len(self._truths))

    def _breakdowns(self, truths: Sequence[GroundTruth], names: Mapping[int, str]) -> list[Breakdown]:
        fp32, quantized = (AveragePrecision(each, truths) for each in self._swept)
        rows = zip(fp32.classes.tolist(), fp32.counts.tolist(), fp32.table(), quantized.table(), strict=True)
        classes = [Part(n, names.get(n), count, a.mean().item(), b.mean().item()) for n, count, a, b in rows]
        sizes = []
        for name, size in SIZES.items():
            fp32, quantized = (AveragePrecision(each, truths, size) for each in self._swept)
            if count := int(fp32.counts.sum()):
                scores = fp32.table().mean().item(), quantized.table().mean().item()
                sizes.append(Part(name, f"{name} objects", count, *scores))
        return [Breakdown("size", "mAP 50-95", sizes), Breakdown("class", "mAP 50-95", classes)]

    def _read(self, pair: Pair, side: int, confidence: float) -> Boxes:
        boxes = self.layout.read((pair.fp32, pair.quantized)[side], pair.geometry.canvas, confidence)
        return self.carried.placed(boxes) if self.carried else boxes

    def _suppressed(self, boxes: Boxes, overlap: float, most: int) -> Boxes:
        return suppress(boxes, overlap, most) if self.layout.needs_nms else boxes[:most]

    def _deployed(self, both: Sequence[Boxes]) -> _Deployed:
        fp32, quantized = (self._suppressed(each.above(self.confidence), *_DEPLOYED_NMS) for each in both)
        return _Deployed(fp32, quantized, matched(fp32, quantized, _SAME_IOU))

    def _unexplained(self, unmatched: Boxes, others: Boxes) -> int:
        """How many have no box of their class near them in the other model, even at a third of their score."""
        others = others.above(self.confidence / 3)
        are_alike = likeness(unmatched, others) >= _SAME_IOU
        return int((~(are_alike & (3 * others.scores >= unmatched.scores[:, None])).any(1)).sum())

    def _anchors(self, pair: Pair) -> tuple[Anchors, Anchors]:
        """The same rows of both models. Detections are matched, and one with no match is set against a score of 0."""
        size = pair.geometry.canvas
        if self.has_anchors and (fp32 := self.layout.anchors(pair.fp32, size)):
            quantized = self.layout.anchors(pair.quantized, size)
            if quantized and quantized[1].shape == fp32[1].shape:
                return fp32, quantized
        before, after = (
            self._suppressed(self._read(pair, side, _LEAST_SCORE), *_VALIDATION_NMS) for side in range(2)
        )
        found = _Deployed(before, after, matched(before, after, _SAME_IOU))
        (before, after), lost, new = found.kept, found.lost, found.invented
        # One that scores little may only have slipped off the end of the list.
        floor = min(
            self.confidence / 2, max(_LEAST_SCORE, *(each.scores.min(initial=1) for each in found.kept))
        )
        sides = (
            (before.corners, [before.scores, lost.scores, new.scores.clip(max=floor)]),
            (after.corners, [after.scores, lost.scores.clip(max=floor), new.scores]),
        )
        first, second = (
            (np.vstack([corners, lost.corners, new.corners]), np.concatenate(scores)[:, None])
            for corners, scores in sides
        )
        return first, second


def _layout(hearing: Hearing, task: str, examples: Sequence[Example]) -> Layout | None:
    rules, (recognisers, needs) = hearing.rules, _LAYOUTS[task]
    if rules.decode:
        return UserLayout.of(rules.decode, examples[0])
    if rules.stated and task != "ssd" and (layout := stated_layout(rules.stated, examples[0])):
        return layout
    is_asked_for = rules.task != "auto"
    first = hearing.examples[0]
    if not (is_asked_for or rules.box_labels):
        maps = [name for name in hearing.outputs if first.is_map(name) and not _has_anchors(first, name)]
        examples = [
            ({name: each[name] for name in each if name not in maps}, size) for each, size in examples
        ]
    gives_values = any(array.any() for outputs, _ in examples for array in outputs.values())
    if is_asked_for or rules.box_labels or (first.takes_image and gives_values):
        for recognise in recognisers:
            if layout := recognise(examples):
                return layout
    if is_asked_for:
        raise CalibError(
            f"The task {task} needs {needs}, but the model gives {shapes_of(examples[0][0])}. "
            f"Choose another task, or read the outputs with {option('decode')}."
        )
    return None


def _has_anchors(example: Pair, name: str) -> bool:
    return any(
        anchors_per_cell(example.geometry.canvas, each) for each in example.fp32[name].shape if each > 1
    )


def _drift(fp32: Anchors, quantized: Anchors) -> tuple[float, float]:
    """The noise and the signal in the scores and boxes of the rows that see something, as nearly all see nothing."""
    (corners, scores), (other_corners, other_scores) = fp32, quantized
    seen = np.flatnonzero(np.fmax(scores.max(1, initial=0), other_scores.max(1, initial=0)) >= _LEAST_SCORE)
    before, after = (
        np.nan_to_num(each[seen]).clip(0, 1).astype(np.float64) for each in (scores, other_scores)
    )
    sizes = np.tile(np.abs(corners[seen, 2:] - corners[seen, :2]), 2) + 1
    moves = np.fmin(np.abs(other_corners[seen] - corners[seen]) / sizes, 1)
    weights = np.square(before).sum(1)
    return energy(after - before) + float(weights @ np.square(moves).sum(1)), float(weights.sum())


def _on_image(boxes: Boxes, geometry: Geometry, size: Size, *, clip: bool = True) -> Boxes:
    """From the input's pixels to those of the image at `size`, clipped to its edges as upright labels are."""
    factors = np.flip(np.divide(size, geometry.scaled))
    moved = boxes.moved(factors, -factors * np.flip(geometry.offset))
    return (
        replace(moved, corners=moved.corners.clip(0, size[::-1] * 2))
        if clip and boxes.spreads is None
        else moved
    )


def _tallied(titles: Sequence[str]) -> str:
    return ", ".join(
        title if count == 1 else f"{title} ({count})" for title, count in Counter(titles).most_common()
    )
