"""Says in words whether a quantized model is good."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from calib.judge.gates import Figures, is_all_float, is_blank
from calib.text import counted

GOOD, FAIR, POOR = GRADES = ("good", "fair", "poor")
_HEADLINES = {
    GOOD: "is close to the float model",
    FAIR: "loses some accuracy",
    POOR: "loses too much to ship",
}

# The most that a good model and a fair one lose: in accuracy, and then in each figure that needs no labels.
_DROP = (0.01, 0.03)
_ANSWERS_CHANGED = (0.04, 0.10)
_MAP_AGAINST_FLOAT = (0.10, 0.20)
_COSINE_DISTANCE = (0.01, 0.05)
# Some encoders give any two inputs a high cosine, so a high cosine alone does not show that rankings survive.
_NEIGHBOURS_KEPT = 0.8
_NOISE_DB = (-25.0, -15.0)
_RUINED_AGREEMENT, _RUINED_DB = 0.5, 6.0
RUINED = "ruined"


@dataclass(frozen=True)
class Verdict:
    """`loss` ranks the models of one evaluation. `is_sure` is false if the loss may be sampling noise."""

    grade: str
    headline: str
    evidence: str
    loss: float
    is_sure: bool = True


def verdict_on(figures: Figures, *, misses_a_gate: bool = False) -> Verdict:
    name = figures["name"]
    if is_all_float(figures):
        return Verdict(POOR, f"{name} quantizes no layer.", "These figures say nothing about INT8.", math.inf)
    if figures.get("detections_fp32") == 0 and "drop" not in figures:
        evidence = "The float model finds nothing in these samples."
        return Verdict(POOR, f"{name} cannot be evaluated.", evidence, math.inf)
    if is_blank(figures):
        evidence = "The float model's outputs are zero or empty on every sample."
        return Verdict(POOR, f"{name} cannot be evaluated.", evidence, math.inf)
    grade, loss, evidence = _against_float(figures)
    if figures.get("drop") is not None:
        # If the float model scores badly on the labels, a small drop proves nothing, so agreement decides.
        is_ruined = (
            grade == POOR and figures["agreement"] is not None and figures["agreement"] < _RUINED_AGREEMENT
        )
        grade, loss, accuracy = _against_labels(figures)
        grade, evidence = (POOR, f"{accuracy} {evidence}") if is_ruined else (grade, accuracy)
    elif grade == GOOD:
        evidence += _doubt(figures)
    if grade != GOOD and _may_be_chance(figures):
        evidence += f" On {counted(figures['samples'], 'sample')}, that may be chance."
        return Verdict(FAIR, f"{name} may lose some accuracy.", evidence, loss, is_sure=misses_a_gate)
    if misses_a_gate and grade == GOOD:
        return Verdict(FAIR, f"{name} {_HEADLINES[GOOD]}, but misses a gate.", evidence, loss)
    return Verdict(grade, f"{name} {_HEADLINES[grade]}.", evidence, loss)


def first_impression(figures: Figures) -> tuple[str, str]:
    """A grade, which may be RUINED, and its evidence. It needs no labels, and allows for there being few samples."""
    grade, _, evidence = _against_float(figures)
    agreement = figures["agreement"]
    if grade != POOR:
        return grade, evidence
    if agreement is None:
        return RUINED if figures["sqnr_db"] < _RUINED_DB else POOR, evidence
    if figures["task"] != "embed" and 1 - figures["agreement_interval"][1] <= _ANSWERS_CHANGED[1]:
        return FAIR, evidence
    return RUINED if agreement < _RUINED_AGREEMENT else POOR, evidence


def best_of(results: Sequence[Figures], verdicts: Sequence[Verdict]) -> int:
    """The index of the most accurate model. SQNR breaks a tie."""
    ranks = [
        (GRADES.index(verdict.grade), verdict.loss, -figures["sqnr_db"])
        for figures, verdict in zip(results, verdicts, strict=True)
    ]
    return ranks.index(min(ranks))


def _against_labels(figures: Figures) -> tuple[str, float, str]:
    drop = figures["drop"]
    if "metric_fp32" in figures:
        reference, quantized = figures["metric_fp32"], figures["metric_int8"]
        share = drop / abs(reference) if reference else math.inf if drop > 0 else 0.0
        return _grade(share, _DROP), drop, f"Your metric goes from {reference:.4g} to {quantized:.4g}."
    title, key = ("mAP", "map") if "map_fp32" in figures else ("Top-1", "top1")
    reference, (_, high) = figures[f"{key}_fp32"], figures["drop_interval"]
    before, after = f"{reference:.1%}", f"{figures[f'{key}_int8']:.1%}"
    text = f"{title} stays at {before}." if before == after else f"{title} goes from {before} to {after}."
    grade = POOR if drop > reference / 4 else _grade(drop, _DROP)
    samples = counted(figures["samples"], "sample")
    if grade == GOOD and high > _DROP[0]:
        text += f" On {samples}, a loss of {100 * high:.1f} points cannot be ruled out."
    return grade, drop, text


def _against_float(figures: Figures) -> tuple[str, float, str]:
    agreement = figures["agreement"]
    if figures["task"] == "classify":
        text = f"It changes {1 - agreement:.1%} of the float model's answers."
        return _grade(1 - agreement, _ANSWERS_CHANGED), 1 - agreement, text
    if figures["task"] == "embed":
        text = f"The mean cosine with the float embeddings is {figures['cosine']:.4f}"
        neighbours = (
            "" if agreement is None else f", and {agreement:.1%} of the samples keep their nearest neighbour"
        )
        text += f"{neighbours}."
        grade = _grade(1 - figures["cosine"], _COSINE_DISTANCE)
        if grade == GOOD and agreement is not None and figures["agreement_interval"][1] < _NEIGHBOURS_KEPT:
            grade = FAIR
        return grade, 1 - figures["cosine"], text
    if agreement is not None:
        kept, text = figures.get("map_agreement"), f"It keeps {agreement:.1%} of the float model's detections"
        text += "." if kept is None else f", and scores {kept:.1%} mAP against them."
        loss = 1 - (agreement if kept is None else kept)
        return _grade(loss, _MAP_AGAINST_FLOAT), loss, text
    text = f"This is based only on an SQNR of {figures['sqnr_db']:.1f} dB, which cannot show every loss of accuracy."
    return _grade(-figures["sqnr_db"], _NOISE_DB), -figures["sqnr_db"], text


def _doubt(figures: Figures) -> str:
    """A sentence for a good grade that rests on too few unlabelled samples, or else nothing."""
    samples = counted(figures["samples"], "sample")
    if figures["task"] == "classify":
        if (most := 1 - figures["agreement_interval"][0]) > _ANSWERS_CHANGED[0]:
            return f" On {samples}, a change of {most:.1%} cannot be ruled out."
    elif (interval := figures.get("map_agreement_interval")) and 1 - interval[0] > _MAP_AGAINST_FLOAT[0]:
        return f" On {samples}, an mAP as low as {interval[0]:.1%} cannot be ruled out."
    return ""


def _may_be_chance(figures: Figures) -> bool:
    """Whether the interval of the figure that was graded leaves room for a good model."""
    if "metric_fp32" in figures or (figures["agreement"] or 0) < _RUINED_AGREEMENT:
        return False
    if "drop_interval" in figures:
        return bool(figures["drop_interval"][0] <= 0)
    if "map_agreement_interval" in figures:
        return bool(1 - figures["map_agreement_interval"][1] <= _MAP_AGAINST_FLOAT[0])
    return figures["task"] == "classify" and 1 - figures["agreement_interval"][1] <= _ANSWERS_CHANGED[0]


def _grade(loss: float, limits: tuple[float, float]) -> str:
    return next((grade for grade, most in zip(GRADES, limits, strict=False) if loss <= most + 1e-12), POOR)
