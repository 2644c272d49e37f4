"""When one trial's losses count as better than another's."""

from unittest.mock import Mock

import numpy as np
import pytest

from calib.judge.gates import Gates
from calib.quantize.scorer import Score
from calib.quantize.search import Goal, Search
from calib.quantize.steps.step import Trial

ERRATIC = [0.1, 8, 0.2, 5, 1, 0.3, 4, 0.8]


def trial(losses):
    return Trial("step", None, Score(None, np.resize(np.float64(losses), 8)))


@pytest.mark.parametrize(("losses", "wins"), [(0.5, True), (ERRATIC, False), (1, False), (2, False)])
def test_only_a_steady_gain_wins(losses, wins):
    assert trial(losses).beats(trial(1)) == wins


@pytest.mark.parametrize("worst", [30, 1000, np.inf])
def test_a_gain_on_most_samples_does_not_excuse_a_ruined_one(worst):
    assert not trial([worst, *[0.2] * 7]).beats(trial(1))


@pytest.mark.parametrize(
    ("losses", "holds_up"), [(0.5, True), (ERRATIC, True), (1.2, False), ([30, *[0.6] * 7], False)]
)
def test_a_fit_holds_up_unless_it_is_clearly_worse_or_ruins_a_sample(losses, holds_up):
    assert trial(losses).holds_up_against(trial(1)) == holds_up


def test_a_fit_worth_3_db_on_yolov8n_holds_up_though_ten_images_lean_against_it():
    plain = np.array([0.43, 0.46, 0.39, 0.15, 3.13, 2.25, 1.11, 2.37, 0.92, 4.49])
    fitted = np.array([0.29, 1.27, 1.1, 0.36, 2.65, 1.16, 8.59, 1.78, 0.98, 4.62])
    assert Trial("weights", None, Score(None, fitted)).holds_up_against(
        Trial("mse", None, Score(None, plain))
    )


@pytest.mark.parametrize(
    ("judged", "grade", "smooth", "is_enough"),
    [
        (0.7, "good", 1.2, True),
        (0.9, "good", 1.1, False),
        (0.9, "good", 0.7, True),
        (1.1, "fair", 0.1, False),
    ],
)
def test_the_margin_below_good_may_show_in_either_loss(judged, grade, smooth, is_enough):
    def scored(judged, grade, smooth):
        return Trial("step", None, Score(Mock(loss=judged, grade=grade, blank=None), np.array([smooth])))

    search = Search(Mock(), Goal(Gates()), None, None)
    assert search._is_enough(scored(judged, grade, smooth), scored(1.2, "fair", 1.2)) == is_enough
