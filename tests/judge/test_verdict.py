import math

import pytest

from calib import CalibError
from calib.judge.gates import Gates
from calib.judge.intervals import share
from calib.judge.verdict import best_of, verdict_on

PLAIN = {
    "name": "m",
    "task": "none",
    "samples": 100,
    "sqnr_db": 35.0,
    "agreement": None,
    "layers_int8": 3,
    "layers_fp8": 0,
    "layers_float": 0,
    "outputs": [{"cosine": 0.999}, {"cosine": 0.9}],
}


def classifier(exact, rounded, interval, agreement=0.97):
    accuracy = {"top1_fp32": exact, "top1_int8": rounded, "drop": exact - rounded, "drop_interval": interval}
    return {"task": "classify", "agreement": agreement, **accuracy}


@pytest.mark.parametrize(
    ("figures", "grade", "words"),
    [
        (classifier(0.8, 0.79, (0.009, 0.01)), "good", "Top-1 goes from 80.0% to 79.0%."),
        (classifier(0.8, 0.8, (-0.03, 0.03)), "good", "a loss of 3.0 points cannot be ruled out"),
        (classifier(0.8, 0.78, (-0.01, 0.05)), "fair", "On 100 samples, that may be chance"),
        (classifier(0.8, 0.7, (0.05, 0.15)), "poor", "to 70.0%"),
        (classifier(0.012, 0.004, (0.001, 0.01)), "poor", "from 1.2% to 0.4%"),
        (
            classifier(0.1, 0.1, (-0.01, 0.01), agreement=0.2),
            "poor",
            "changes 80.0% of the float model's answers",
        ),
        (classifier(0.8, 0.7, (-0.05, 0.25)), "fair", "may be chance"),
        ({"task": "classify", "agreement": 0.85, "agreement_interval": (0.6, 0.97)}, "fair", "may be chance"),
        ({"task": "classify", "agreement": 0.85, "agreement_interval": (0.8, 0.9)}, "poor", "changes 15.0%"),
        ({"task": "classify", **share("agreement", 99, 100)}, "good", "changes 1.0%"),
        ({"task": "detect", "agreement": 0.9, "map_agreement": 0.85}, "fair", "85.0% mAP against them"),
        ({"task": "detect", "detections_fp32": 0}, "poor", "finds nothing"),
        ({"task": "embed", "cosine": 0.9, "agreement": 0.5}, "poor", "50.0% of the samples keep"),
        ({"task": "embed", "cosine": 0.992, **share("agreement", 63, 100)}, "fair", "63.0% of the samples"),
        ({"task": "embed", "cosine": 0.992, **share("agreement", 7, 10)}, "good", "70.0% of the samples"),
        ({"metric_fp32": -200, "metric_int8": -201, "drop": 1}, "good", "from -200 to -201"),
        ({"metric_fp32": 1, "metric_int8": math.nan, "drop": math.nan}, "poor", "to nan"),
        ({}, "good", "only on an SQNR of 35.0 dB"),
        ({"sqnr_db": -math.inf}, "poor", "-inf dB"),
        ({"layers_int8": 0, "layers_float": 3}, "poor", "say nothing about INT8"),
        ({"layers_int8": 0, "layers_fp8": 2, "layers_float": 1}, "good", "35.0 dB"),
    ],
)
def test_the_verdict_follows_the_best_evidence(figures, grade, words):
    verdict = verdict_on(PLAIN | figures)
    assert verdict.grade == grade
    assert words in verdict.evidence


def agreeing(samples):
    return {"task": "classify", "samples": samples, **share("agreement", samples, samples)}


def detector(interval):
    return {"task": "detect", "agreement": 0.95, "map_agreement": 0.94, "map_agreement_interval": interval}


@pytest.mark.parametrize(
    ("figures", "ending"),
    [
        (agreeing(5), "answers. On 5 samples, a change of 43.4% cannot be ruled out."),
        (agreeing(100), "answers."),
        (detector((0.78, 0.99)), "them. On 100 samples, an mAP as low as 78.0% cannot be ruled out."),
        (detector((0.91, 0.96)), "them."),
    ],
)
def test_a_good_grade_without_labels_says_what_its_samples_cannot_rule_out(figures, ending):
    verdict = verdict_on(PLAIN | figures)
    assert verdict.grade == "good"
    assert verdict.evidence.endswith(ending)


def test_a_model_that_misses_a_gate_or_quantizes_nothing_is_not_the_best():
    results = [
        PLAIN | {"sqnr_db": math.inf, "layers_int8": 0, "layers_float": 3},
        PLAIN | {"sqnr_db": 40},
        PLAIN,
    ]
    assert best_of(results, [verdict_on(each) for each in results]) == 1
    assert best_of(results, [verdict_on(each, misses_a_gate=each is results[1]) for each in results]) == 2


def test_each_gate_names_its_flag():
    figures = PLAIN | classifier(0.8, 0.7, (0.05, 0.15))
    assert not Gates(max_drop=0.1, min_agreement=0.97, min_cosine=0.9, min_sqnr=35).missed(figures)
    assert Gates(max_drop=0, min_agreement=1, min_cosine=0.99, min_sqnr=36).missed(figures) == [
        "m: the drop is 0.1, above --max-drop 0.",
        "m: the agreement is 0.97, below --min-agreement 1.",
        "m: the cosine is 0.9, below --min-cosine 0.99.",
        "m: the SQNR is 35 dB, below --min-sqnr 36.",
    ]
    assert not Gates(min_cosine=0.99).missed(PLAIN | {"cosine": 0.995})
    assert Gates(min_cosine=0).missed(PLAIN | {"cosine": math.nan})


@pytest.mark.parametrize(
    ("limits", "figures", "message"),
    [
        ({"min_sqnr": 0}, {"layers_int8": 0, "layers_float": 3}, "puts no layer in INT8"),
        (
            {"min_sqnr": 0},
            {"detections_fp32": 0, "layout": "YOLOX"},
            "finds nothing in outputs read as YOLOX",
        ),
        ({"max_drop": 0.01}, classifier(0, 0, (0, 0)), "gets no label right"),
        ({"min_sqnr": 0}, {"sqnr_db": math.nan}, "zero or empty on every sample"),
        ({"min_cosine": 99}, {}, "Give a fraction"),
        ({"min_sqnr": math.nan}, {}, "Give a number of decibels"),
    ],
)
def test_a_gate_that_could_not_fail_is_an_error(limits, figures, message):
    with pytest.raises(CalibError, match=message):
        Gates(**limits).missed(PLAIN | figures)
