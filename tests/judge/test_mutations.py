"""Each output of a model of each kind is damaged in turn. No damage may be good, or pass a sensible gate."""

import numpy as np
import pytest

from calib.judge.gates import Gates
from tests.judge.zoo import KINDS

# The kind of each specimen's first judge, and the parts of its outputs: a name, and the channels that are damaged.
SCORES, EXTRAS = ("y", slice(4, 7)), ("y", slice(7, None))
WHOLE = [("y", slice(None))]
PARTS = {
    "classes": ("classes", WHOLE),
    "probabilities": ("classes", WHOLE),
    "positions": ("classes at each position", WHOLE),
    "pixels": ("classes at each position", WHOLE),
    "embeddings": ("embeddings", WHOLE),
    "numbers": ("numbers", [*WHOLE, ("y", slice(0, 1))]),
    "labels": ("exact values", [*WHOLE, ("z", slice(None))]),
    "images": ("images", WHOLE),
    "detections": ("detections", [("y", slice(0, 4)), SCORES]),
    "masks": ("detections", [EXTRAS, ("prototypes", slice(None))]),
    "keypoints": ("detections", [EXTRAS]),
    "angles": ("detections", [EXTRAS]),
}


def shifted(part, number):
    """By another amount in each place, since adding one number to all logits changes nothing."""
    return part + (1 + np.abs(part).max()) * np.random.default_rng(0).uniform(-1, 1, part.shape)


def permuted(part, number):
    is_sequence = part.ndim == 3 and part.shape[1] == 12 and part.shape[2] > 1
    axis = -1 if part.shape[1] == 1 or is_sequence else 1
    return np.roll(part, 1, axis) if part.size > 1 else -part


DAMAGES = {
    "constant": lambda part, number: np.full_like(part, 0.3),
    "nan": lambda part, number: np.full(part.shape, np.nan if part.dtype.kind == "f" else -1),
    "scaled": lambda part, number: part * -0.5,
    "lowered": lambda part, number: part * 0.4,
    "shifted": shifted,
    "permuted": permuted,
    "wrong on a tenth": lambda part, number: part if number % 10 else permuted(shifted(part, number), number),
}


@pytest.fixture(scope="module", params=KINDS)
def case(request, tmp_path_factory):
    return request.param, KINDS[request.param](tmp_path_factory.mktemp("zoo"))


def sensible_gates(evaluation):
    if evaluation.agreement is None or evaluation.task == "embed":
        return Gates(min_sqnr=22)
    return Gates(min_agreement=0.95, min_sqnr=22 if evaluation.task != "detect" else None, max_drop=0.05)


def test_the_undamaged_model_is_good(case):
    name, specimen = case
    (outcome,) = specimen.evaluate().outcomes
    assert PARTS[name][0] in [each.kind for each in outcome.evaluation.judgements]
    assert (outcome.verdict.grade, sensible_gates(outcome.evaluation).missed(outcome.evaluation)) == (
        "good",
        [],
    )
    assert outcome.evaluation.sqnr_db < 100


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_no_damage_is_good_or_passes_a_gate(case, damage):
    name, specimen = case
    if (name, damage) == ("masks", "lowered"):
        # A mask is cut at zero, so this changes no pixel of it.
        assert specimen.evaluate("prototypes", DAMAGES[damage]).to_dict()["mask_iou"] > 0.99
        return
    for output, channels in PARTS[name][1]:

        def apply(array, number, channels=channels):
            array[:, channels] = DAMAGES[damage](array[:, channels], number)
            return array

        (outcome,) = specimen.evaluate(output, apply).outcomes
        assert outcome.verdict.grade != "good", (output, channels, outcome.verdict)
        assert sensible_gates(outcome.evaluation).missed(outcome.evaluation), (
            output,
            channels,
            outcome.verdict,
        )
