"""Drift: whether the data behind one statistics file still fits another's, and if not, what happened to it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.audit.formatting import factor
from calib.errors import CalibError
from calib.files import PathLike
from calib.stats.histogram import Floats, Histogram
from calib.stats.shifts import Shifts, between_halves, between_samples
from calib.stats.statistics import Statistics, as_statistics
from calib.stats.summaries import BRIGHTNESS, CONTRAST, DETAIL, MEAN, Summaries
from calib.text import counted, notebook_html, printable, some
from calib.usercode import are_alike

if TYPE_CHECKING:
    import pandas as pd

WAYS = {"up": "larger in B", "down": "smaller in B", "same": "within chance"}

_FEWEST_SAMPLES = 16
# A figure that hardly varies can differ in every sample by its last bits, as between a CPU and a GPU.
_LEAST_CHANGE = 0.02
# Brightness and colour must change by this share of the contrast to be named as the cause, and sharpness by its own.
_PLAIN_CHANGE = 0.25
# No lighting changes the contrast by such a factor.
_BEYOND_LIGHTING = 30
# Of a constant image's contrast, only rounding is left.
_BLANK = 1e-6
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)

_CAUSES = {
    "scale": "is on another scale",
    "darker": "is darker",
    "brighter": "is brighter",
    "blank": "is blank, with one value all over",
    "contrast": "has another contrast",
    "grey": "has lost its colour",
    "channels": "has red and blue shifted against each other, as if they were swapped (BGR for RGB)",
    "colour": "has other colours",
    "blurred": "is blurred",
    "sharper": "is sharper or noisier",
    "content": "has on average much the same brightness, colour and sharpness, so either it shows other things or "
    "only some of its samples changed",
}
_MAY_BE_PREPROCESSING = ("scale", "contrast", "channels")


@dataclass(frozen=True)
class Move:
    """One tensor. The ratios are B over A, of a sample's mean magnitude and of its peak.

    `score` is the shift over the most that chance explains. `beyond` is the share of B's values past A's peak.
    """

    name: str
    moved: bool
    score: float
    mean_ratio: float
    peak_ratio: float
    beyond: float

    @property
    def ratio(self) -> float:
        """Whichever of the two is further from 1."""
        return max(self.mean_ratio, self.peak_ratio, key=lambda ratio: abs(math.log(ratio)))

    @property
    def way(self) -> str:
        return "same" if not self.moved else "up" if self.ratio > 1 else "down"


@dataclass(frozen=True, repr=False)
class Drift:
    """How the data of `b` differs from that of `a`. `tensors` are in graph order.

    `cause` is what happened to the input: scale, darker, brighter, blank, contrast, grey, channels, colour,
    blurred, sharper or content. It is None if nothing moved, or if the statistics cannot tell.
    """

    a: Statistics
    b: Statistics
    tensors: tuple[Move, ...]
    differs: bool
    cause: str | None
    evidence: str

    @property
    def kind(self) -> str:
        return "drift" if self.differs else "same"

    @property
    def moved(self) -> list[Move]:
        return [each for each in self.tensors if each.moved]

    @property
    def headline(self) -> str:
        return "The data has drifted." if self.differs else "The data has not drifted."

    @property
    def remedy(self) -> str:
        if not self.differs:
            return ""
        if self.cause == "blank":
            return "Check where B's samples come from, and do not calibrate on them."
        if not _is_same_model(self.a, self.b):
            return "Calibrate this model afresh, on data of every kind that it will meet."
        both = "calibrate on both sets together, as a table from one may not fit the other."
        if self.cause in _MAY_BE_PREPROCESSING or not _is_same_preprocessing(self.a, self.b):
            return f"Check the preprocessing of both. If the model really gets both kinds of data, {both}"
        return f"If the model gets both kinds of data, {both}"

    @property
    def verdict(self) -> str:
        return f"{self.headline} {self.evidence} {self.remedy}".rstrip()

    def to_dict(self) -> dict[str, Any]:
        """What `calib diff --format json` prints."""
        sides = {
            side: {
                key: getattr(each.provenance, key) for key in ("model", "data", "samples", "preprocessing")
            }
            for side, each in (("a", self.a), ("b", self.b))
        }
        return {
            "differs": self.differs,
            "kind": self.kind,
            "cause": self.cause,
            "verdict": self.verdict,
            **sides,
            "moved": [each.name for each in self.moved],
            "tensors": [asdict(each) for each in self.tensors],
        }

    def to_frame(self) -> "pd.DataFrame":
        """A DataFrame with a row for each tensor that was compared."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.tensors), columns=[field.name for field in fields(Move)])

    def __repr__(self) -> str:
        return f"<Drift: {printable(self.verdict)}>"

    def _repr_html_(self) -> str:
        return notebook_html(self.verdict, self.to_frame())


def drift(a: Statistics | PathLike, b: Statistics | PathLike) -> Drift:
    """Whether the data of `b` has moved from that of `a` by more than the choice of samples explains."""
    a, b = as_statistics(a), as_statistics(b)
    names = _comparable(a, b)
    if a.summaries and b.summaries:
        names = [name for name in names if name in a.summaries.tensors and name in b.summaries.tensors]
        tensors, image = _compare_samples(a, b, names)
    else:
        tensors, image = _compare_halves(a, b, names), None
    differs = any(each.moved for each in tensors) or (image is not None and any(image.moved))
    cause, change = _cause(a, b, tensors, image) if differs else (None, "")
    evidence = " ".join(filter(None, [change, _extent(tensors, differs), *_caveats(a, b)]))
    return Drift(a, b, tuple(tensors), differs, cause, evidence)


class _Image:
    """How an image input changed. Its figures are a sample's brightness, contrast, sharpness and two of colour."""

    def __init__(self, a: Floats, b: Floats, shifts: Shifts) -> None:
        self.contrast_ratio = float(shifts.b[1] / shifts.a[1])
        self.sharpness_ratio = float(shifts.b[2] / shifts.a[2])
        contrast = max(shifts.a[1], shifts.b[1])
        self._changes = (shifts.b - shifts.a) / [
            contrast,
            contrast,
            max(shifts.a[2], shifts.b[2]),
            contrast,
            contrast,
        ]
        self.moved = (shifts.scores > 1) & (np.abs(self._changes) > _LEAST_CHANGE)
        self._lost_colour = b[:, 3].std() < a[:, 3].std() / 4

    @staticmethod
    def figures(summaries: Summaries) -> Floats:
        """A grey image counts as one of three equal channels."""
        tones = summaries.tones.astype(np.float64)
        tones = np.nan_to_num(np.where(np.isnan(tones), tones[:, :1], tones), posinf=_HUGE, neginf=-_HUGE)
        red, green, blue = tones[..., BRIGHTNESS].T
        contrast, detail = (tones[..., tone].mean(axis=1) + _TINY for tone in (CONTRAST, DETAIL))
        brightness = (red + green + blue) / 3
        return np.column_stack([brightness, contrast, detail / contrast, red - blue, green - brightness])

    def cause(self, is_same_preprocessing: bool) -> str:
        """Only the first that fits, since darkening or scaling changes the other figures too."""
        plain = np.where(self.moved & (np.abs(self._changes) > _PLAIN_CHANGE), self._changes, 0)
        brightness, contrast, sharpness, red_for_blue, green = plain
        if contrast and self.contrast_ratio < _BLANK:
            return "blank"
        if contrast and not 1 / _BEYOND_LIGHTING < self.contrast_ratio < _BEYOND_LIGHTING:
            return "scale"
        if brightness:
            return "scale" if not is_same_preprocessing else "darker" if brightness < 0 else "brighter"
        if contrast and not sharpness:
            return "contrast" if is_same_preprocessing else "scale"
        if self._lost_colour:
            return "grey"
        if red_for_blue or green:
            return "channels" if abs(red_for_blue) > 3 * abs(green) else "colour"
        if sharpness:
            return "blurred" if sharpness < 0 else "sharper"
        return "content"


def _comparable(a: Statistics, b: Statistics) -> list[str]:
    for side, each in (("A", a), ("B", b)):
        if each.samples < _FEWEST_SAMPLES or not all(
            any(h.total for h in half.values()) for half in each.halves
        ):
            raise CalibError(
                f"{side} holds {counted(each.samples, 'sample')} of {each.provenance.data}, too few to tell drift "
                "from chance. Collect statistics on 64 samples or more."
            )
    names = [name for name in a.histograms if name in b.histograms]
    if 2 * len(names) < max(len(a.tensors), len(b.tensors)):
        raise CalibError(
            f"The statistics of {a.provenance.model} and {b.provenance.model} have few tensors in common, so they "
            "say nothing about drift. Collect both with the same model."
        )
    return names


def _compare_samples(a: Statistics, b: Statistics, names: Sequence[str]) -> tuple[list[Move], _Image | None]:
    assert a.summaries is not None
    assert b.summaries is not None
    images = [_Image.figures(each) for each in (a.summaries, b.summaries)]
    shifts = between_samples(
        np.hstack([_levels(a.summaries, names), images[0]]),
        np.hstack([_levels(b.summaries, names), images[1]]),
    )
    columns = 2 * len(names)
    ratios = (shifts.b[:columns] / shifts.a[:columns]).reshape(2, -1).T
    scores = shifts.scores[:columns].reshape(2, -1).T
    tensors = [_move(a, b, *each) for each in zip(names, ratios, scores, strict=True)]
    if any(np.isnan(each.tones).all() for each in (a.summaries, b.summaries)):
        return tensors, None
    of_images = Shifts(shifts.a[columns:], shifts.b[columns:], shifts.scores[columns:])
    return tensors, _Image(images[0], images[1], of_images)


def _levels(summaries: Summaries, names: Sequence[str]) -> Floats:
    """For each sample, every tensor's mean magnitude and then every tensor's peak."""
    columns = {name: column for column, name in enumerate(summaries.tensors)}
    levels = summaries.levels[:, [columns[name] for name in names]].astype(np.float64).clip(_TINY, _HUGE)
    return np.hstack([levels[..., MEAN], levels[..., :MEAN].max(axis=2)])


def _compare_halves(a: Statistics, b: Statistics, names: Sequence[str]) -> list[Move]:
    """For a version 1 file, which knows nothing of single samples. Its peaks are too noisy to be judged."""
    means = (
        np.array([[_mean_magnitude(half[name]) for name in names] for half in each.halves]) for each in (a, b)
    )
    shifts = between_halves(*means)
    peaks = [(b.histograms[name].peak + _TINY) / (a.histograms[name].peak + _TINY) for name in names]
    ratios = np.column_stack([shifts.b / shifts.a, peaks])
    return [_move(a, b, *each) for each in zip(names, ratios, np.outer(shifts.scores, [1, 0]), strict=True)]


def _mean_magnitude(histogram: Histogram) -> float:
    return float(histogram.edges() @ histogram.counts) / max(histogram.total, 1) + _TINY


def _move(a: Statistics, b: Statistics, name: str, ratios: Floats, scores: Floats) -> Move:
    score = float(np.where(np.abs(ratios - 1) > _LEAST_CHANGE, scores, np.minimum(scores, 1)).max())
    peak, values = a.histograms[name].peak, b.histograms[name]
    beyond = values.clipped_share(peak) if values.peak > peak else 0.0
    return Move(name, score > 1, score, float(ratios[0]), float(ratios[1]), beyond)


def _cause(
    a: Statistics, b: Statistics, tensors: Sequence[Move], image: _Image | None
) -> tuple[str | None, str]:
    """What happened to the input, as a word and as a sentence."""
    if image is None:
        inputs = {tensor.name for tensor in a.tensors if tensor.op == "Input"}
        first = next((each for each in tensors if each.moved and each.name in inputs), None)
        if first is None or abs(math.log(first.mean_ratio)) < _PLAIN_CHANGE:
            return None, ""
        return "scale", f"B's input '{first.name}' {_CAUSES['scale']} ({_scaled(first.mean_ratio)})."
    cause = image.cause(_is_same_preprocessing(a, b))
    if cause == "content" and not _is_same_model(a, b):
        return None, ""
    is_scaled = abs(math.log(image.contrast_ratio)) > _PLAIN_CHANGE
    detail = {
        "scale": f" (contrast {_scaled(image.contrast_ratio)})",
        "contrast": f" ({factor(image.contrast_ratio)})",
        # An offset leaves the contrast alone, which is then no evidence.
        **dict.fromkeys(("darker", "brighter"), f" (contrast {factor(image.contrast_ratio)})" * is_scaled),
        **dict.fromkeys(("blurred", "sharper"), f" (fine detail {factor(image.sharpness_ratio)})"),
    }
    return cause, f"B's input {_CAUSES[cause]}{detail.get(cause, '')}."


def _scaled(ratio: float) -> str:
    if abs(abs(math.log(ratio)) - math.log(255)) > _PLAIN_CHANGE:
        return factor(ratio)
    return f"{factor(ratio)}, as if divided by 255 once {'more' if ratio < 1 else 'less'} than A's"


def _extent(tensors: Sequence[Move], differs: bool) -> str:
    moved, compared = [each.name for each in tensors if each.moved], counted(len(tensors), "tensor")
    if moved:
        return f"Of {compared}, {len(moved):,} moved by more than chance explains, first {some(moved[:3])}."
    return f"{'Still, none' if differs else 'None'} of {compared} moved by more than chance explains."


def _caveats(a: Statistics, b: Statistics) -> list[str]:
    found = []
    if not _is_same_model(a, b):
        found.append("The two come from different model files, so changed weights count as drift too.")
    if not _is_same_preprocessing(a, b):
        found.append(
            f"The preprocessing differs: {a.provenance.preprocessing} in A; {b.provenance.preprocessing} in B."
        )
    if not (a.summaries and b.summaries):
        found.append(
            "Statistics of format version 1 show only large shifts; collect them again to find small ones."
        )
    return found


def _is_same_model(a: Statistics, b: Statistics) -> bool:
    return a.provenance.model_sha256 == b.provenance.model_sha256


def _is_same_preprocessing(a: Statistics, b: Statistics) -> bool:
    return are_alike(a.provenance.preprocessing, b.provenance.preprocessing)
