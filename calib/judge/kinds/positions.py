"""Classes at each position: of a text's tokens, an image's pixels, or the steps of OCR and speech."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import scipy
from PIL import Image

from calib.data.resize import Geometry
from calib.errors import CalibError
from calib.judge.intervals import share_interval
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
    Part,
)
from calib.judge.kinds.classes import Reading, Scores
from calib.judge.kinds.embeddings import USUAL_WIDTHS
from calib.judge.pair import Pair
from calib.text import counted

# The relative rise in perplexity.
_PERPLEXITY = Limits(0.05, 0.15)
_SHIFT_PER_STEP, _TRANSCRIPTS = Limits(0.004, 0.015), Limits(0.08, 0.2)
# Most pixels lie far inside a region, where nothing moves.
_SHIFT_PER_PIXEL = Limits(0.003, 0.015)
_POSITIONS_SHOWN = 200
_FEW_CHARACTERS = 10
# Masks mark the pixels that have no label with this, as in Pascal VOC and Cityscapes.
_IGNORED = 255


def positions(hearing: Hearing) -> Iterator[Judge]:
    rules = hearing.rules
    for name in hearing.outputs if rules.task in ("auto", "classify") else ():
        arrays = hearing.arrays(name)
        largest = max(arrays, key=np.size)
        if largest.ndim < 2 or (axis := _class_axis(largest, hearing.examples[0])) is None:
            continue
        is_decoder = _predicts_the_text(hearing, name)
        is_stated = (
            is_decoder or rules.task == "classify" or (arrays[0].ndim == 4 and rules.mask_folder is not None)
        )
        reading = Reading.of(hearing, name, axis, is_stated=is_stated)
        if reading and not reading.is_known and _are_places(hearing.examples[0], name):
            continue
        # Hidden states and feature maps are far commoner than scores for so many classes.
        if reading and (reading.is_sure or arrays[0].shape[axis] not in USUAL_WIDTHS):
            kind = Pixels if arrays[0].ndim == 4 else NextTokens if is_decoder else Steps
            yield (Transcripts if kind is Steps and _is_ctc(hearing, arrays, reading) else kind).seated(
                hearing, name, reading
            )


@dataclass
class Steps(Scores):
    kind = "classes at each position"
    task = "positions"
    noun = "position"

    def add(self, pair: Pair) -> float:
        fp32, quantized = self._tally(pair)
        self._note(pair, fp32, quantized)
        return float(np.not_equal(*self._answers_in(pair, fp32, quantized)).sum() / max(1, len(fp32)))

    def _note(self, pair: Pair, fp32: np.ndarray, quantized: np.ndarray) -> None:
        """Tally the field's own figure."""

    def change(self, pair: Pair) -> Change:
        before, after = self._answers_in(pair, *self._rows(pair))
        names = self.rules.class_names
        first, second = (
            [names.get(n, str(n)) for n in each[:_POSITIONS_SHOWN].tolist()] for each in (before, after)
        )
        text = f"The answer changes at {(before != after).sum():,} of {counted(len(before), self.noun)}"
        return Change(pair.sample, text, texts=(first, second))

    def judgement(self, detailed: bool) -> Judgement:
        return Judgement(*self._against_float(f"{self.noun.capitalize()}s kept", f"{self.noun}s"))


@dataclass
class Transcripts(Steps):
    """OCR or speech with a CTC head, whose class 0 is the blank. One wrong character spoils a whole line."""

    noun = "step"
    limits = _SHIFT_PER_STEP

    def add(self, pair: Pair) -> float:
        super().add(pair)
        before, after = self._texts(pair)
        self._sums.update(alike=before == after)
        return self._shifts[-1] * (before != after)

    def change(self, pair: Pair) -> Change:
        before, after = (
            [self.rules.class_names.get(n, f"[{n}]") for n in each] for each in self._texts(pair)
        )
        return Change(pair.sample, f"'{''.join(before)}' becomes '{''.join(after)}'")

    def judgement(self, detailed: bool) -> Judgement:
        checks, figures = self._against_float("Steps kept", "steps")
        alike, total = self._sums["alike"], len(self._shifts)
        kept = Figure.share("agreement", "Transcripts kept", alike, total)
        evidence = f"It changes {total - alike:,} of the float model's {counted(total, 'transcript')}."
        is_sure = 1 - share_interval(alike, total)[1] > _TRANSCRIPTS.good
        figures = [kept if each.key == kept.key else each for each in figures]
        return Judgement([Check(1 - alike / total, _TRANSCRIPTS, evidence, is_sure), *checks], figures)

    def _texts(self, pair: Pair) -> list[list[int]]:
        answers = self._answers_in(pair, *self._rows(pair))
        return [[number for number, _ in groupby(each.tolist()) if number] for each in answers]


@dataclass
class NextTokens(Steps):
    """A language model, whose text is its own label."""

    noun = "next token"
    _surprise: np.ndarray = field(init=False, default_factory=lambda: np.zeros(3))

    def _note(self, pair: Pair, fp32: np.ndarray, quantized: np.ndarray) -> None:
        if (ids := _token_ids(pair, fp32)) is not None and not self.reading.are_probabilities:
            self._surprise += [_surprises(fp32, ids).sum(), _surprises(quantized, ids).sum(), len(ids) - 1]

    def judgement(self, detailed: bool) -> Judgement:
        judgement = super().judgement(detailed)
        if not self._surprise[2]:
            return judgement
        fp32, quantized = np.exp((self._surprise[:2] / self._surprise[2]).clip(max=100)).tolist()
        check = Check(
            quantized / fp32 - 1, _PERPLEXITY, f"Perplexity goes from {fp32:.4g} to {quantized:.4g}."
        )
        figures = [*judgement.figures, Figure.paired("perplexity", "Perplexity", fp32, quantized, "number")]
        return replace(judgement, figures=figures, accuracy=Accuracy(check.harm, check))


@dataclass
class Pixels(Steps):
    """Semantic segmentation. A folder of masks gives mIoU."""

    noun = "pixel"
    limits = _SHIFT_PER_PIXEL
    # By class and model: the pixels that are labelled so, those that it answers so, and those that are both.
    _pixels: Counter[tuple[str, int, int]] = field(init=False, default_factory=Counter)

    def _note(self, pair: Pair, fp32: np.ndarray, quantized: np.ndarray) -> None:
        if self.rules.mask_folder and (truth := _mask(self.rules.mask_folder, pair.sample.name)) is not None:
            self._sums.update(masks=1)
            for side, answers in enumerate(self._maps(pair)):
                found = _on_image(answers, pair.geometry, truth.shape)
                counts = (truth != _IGNORED) & (found >= 0)
                for key, classes in (
                    ("true", truth),
                    ("found", found),
                    ("both", np.where(truth == found, truth, -1)),
                ):
                    for number, count in zip(*np.unique(classes[counts], return_counts=True), strict=True):
                        self._pixels[key, side, int(number)] += int(count)

    def change(self, pair: Pair) -> Change:
        before, after = self._maps(pair)
        if not (changed := before != after).any():
            return Change(pair.sample, "The scores are NaN")
        swaps, counts = np.unique(np.stack([before[changed], after[changed]]), axis=1, return_counts=True)
        old, new = map(self._name, swaps[:, counts.argmax()].tolist())
        text = f"{changed.mean():.1%} of the pixels change, most often from {old} to {new}"
        return Change(pair.sample, text, maps=(before, after))

    def judgement(self, detailed: bool) -> Judgement:
        judgement, folder = super().judgement(detailed), self.rules.mask_folder
        if folder is None:
            return judgement
        if 2 * self._sums["masks"] < len(self._shifts):
            covered = f"{self._sums['masks']:,} of {counted(len(self._shifts), 'image')}"
            return replace(
                judgement, unfit_labels=f"{folder} has masks for {covered}. Name each after its image."
            )
        labelled = sorted({number for key, _, number in self._pixels if key == "true"})
        parts = [
            Part(
                n, self.rules.class_names.get(n), self._pixels["true", 0, n], self._iou(0, n), self._iou(1, n)
            )
            for n in labelled
        ]
        # The commonest class is the background, on which any mask agrees with any answer.
        if not any(
            each.fp32 > 0.25 for each in sorted(parts, key=lambda each: each.count)[: max(1, len(parts) - 1)]
        ):
            return replace(
                judgement,
                unfit_labels=f"The float model matches next to nothing in {folder}. Each pixel must be a class index.",
            )
        fp32, quantized = np.mean([(each.fp32, each.quantized) for each in parts], axis=0).tolist()
        figures = [*judgement.figures, Figure.paired("miou", "mIoU", fp32, quantized)]
        accuracy = Accuracy.of("mIoU", fp32, quantized, None, self._sums["masks"])
        return replace(
            judgement, figures=figures, accuracy=accuracy, breakdowns=[Breakdown("class", "IoU", parts)]
        )

    def _maps(self, pair: Pair) -> list[np.ndarray]:
        return [each.argmax(self.reading.axis)[0] for each in pair.both(self.outputs[0])]

    def _iou(self, side: int, number: int) -> float:
        true, found, both = (self._pixels[key, side, number] for key in ("true", "found", "both"))
        return both / (true + found - both)


def _class_axis(array: np.ndarray, example: Pair) -> int | None:
    """The last axis of a sequence. For a map, the one beside two that have the input's proportions."""
    if array.ndim < 4:
        return None if array.size == max(array.shape[1:]) or 1 in array.shape[1:] else array.ndim - 1
    if array.ndim > 4 or not any(each.ndim == 4 and each.size for each in example.feeds.values()):
        return None
    height, width = example.geometry.canvas
    planes = {1: array.shape[2:], 3: array.shape[1:3]}
    fitting = [axis for axis, (h, w) in planes.items() if abs(h * width - w * height) <= max(height, width)]
    return min(fitting, key=lambda axis: array.shape[axis], default=None)


def _are_places(example: Pair, name: str) -> bool:
    """Whether the rows are an image's own, or points or boxes in it. OCR has more characters."""
    shape = example.fp32[name].shape
    return example.is_map(name) or (example.takes_image and len(shape) == 3 and shape[-1] <= _FEW_CHARACTERS)


def _is_ctc(hearing: Hearing, arrays: Sequence[np.ndarray], reading: Reading) -> bool:
    """Whether most steps are blank, in a model that reads a picture or a sound. A tagger's class 0 is as common."""
    answers = np.concatenate([each.argmax(-1).ravel() for each in arrays])
    reads_tokens = any(
        each.dtype.kind in "iu" for each in hearing.examples[0].feeds.values() if each.size > 2
    )
    return (
        reading.is_sure
        and not reads_tokens
        and arrays[0].shape[-1] > _FEW_CHARACTERS
        and 0.4 < np.mean(answers == 0) < 1
    )


def _predicts_the_text(hearing: Hearing, name: str) -> bool:
    """Whether the scores at each token foresee the next, as a decoder's do, and a masked language model's do not."""
    gains = []
    for pair, array in zip(hearing.examples, hearing.arrays(name), strict=True):
        if array.ndim != 3 or array.dtype.kind != "f" or (ids := _token_ids(pair, array[0])) is None:
            return False
        gains += (math.log(array.shape[2]) - _surprises(array[0], ids)).tolist()
    return bool(gains) and float(np.mean(gains)) > 0.5


def _token_ids(pair: Pair, logits: np.ndarray) -> np.ndarray | None:
    """Masks, segments and positions are integers too, but token ids reach the highest."""
    rows = [pair.unpadded(each).ravel() for each in pair.feeds.values() if each.dtype.kind in "iu"]
    fitting = [
        each
        for each in rows
        if each.size == len(logits) > 0 and 0 <= each.min() <= each.max() < logits.shape[1]
    ]
    ids = max(fitting, key=np.max, default=None)
    return ids if ids is not None and ids.max() > 1 else None


def _surprises(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The negative log-likelihood of each token but the first."""
    return np.asarray(
        scipy.special.logsumexp(logits[:-1], axis=1) - logits[np.arange(len(ids) - 1), ids[1:]], np.float64
    )


def _mask(folder: Path, image: str) -> np.ndarray | None:
    """A PNG with the image's name, which may lie in the same subfolders as the image."""
    parts = Path(image).absolute().with_suffix(".png").parts
    paths = (folder.joinpath(*parts[start:]) for start in range(1, len(parts)))
    if (path := next((each for each in paths if each.is_file()), None)) is None:
        return None
    try:
        with Image.open(path) as file:
            mask = np.asarray(file).astype(np.int64)
    except (OSError, ValueError, SyntaxError) as error:
        raise CalibError(f"{path} cannot be read as a mask ({error}). Save it again as a PNG.") from None
    if mask.ndim == 3 and (mask[..., :3] != mask[..., :1]).any():
        raise CalibError(
            f"{path} holds colours. Save each mask with a palette or in grey, with class indices."
        )
    return mask if mask.ndim == 2 else mask[..., 0]


def _on_image(answers: np.ndarray, geometry: Geometry, size: tuple[int, ...]) -> np.ndarray:
    """The answer at each pixel of the image at `size`, and -1 where it was cropped away."""
    rows, columns = (
        np.floor(((np.arange(pixels) + 0.5) * scaled / pixels + offset) * cells / canvas)
        .astype(int)
        .clip(-1, cells)
        for pixels, scaled, offset, canvas, cells in zip(
            size, geometry.scaled, geometry.offset, geometry.canvas, answers.shape, strict=True
        )
    )
    return np.asarray(np.pad(answers, (0, 1), constant_values=-1)[np.ix_(rows, columns)])
