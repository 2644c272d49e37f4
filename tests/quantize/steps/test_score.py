import numpy as np
import pytest

from calib.quantize.steps.validation import Score

ERRATIC = [0.1, 8, 0.2, 5, 1, 0.3, 4, 0.8]


def score(losses, noises):
    return Score(0, None, np.resize(np.float64(losses), 8), np.resize(np.float64(noises), 8))


@pytest.mark.parametrize(
    ("losses", "noises", "wins"),
    [(0.5, 2, True), (ERRATIC, 0.5, True), (ERRATIC, 1, False), (ERRATIC, ERRATIC, False), (2, 0.5, False)],
)
def test_the_noise_decides_only_where_the_objective_cannot(losses, noises, wins):
    assert score(losses, noises).beats(score(1, 1)) == wins


@pytest.mark.parametrize("worst", [30, 1000, np.inf])
def test_less_noise_does_not_excuse_a_ruined_sample(worst):
    assert not score([worst, *[0.6] * 7], 0.8).beats(score(1, 1))


@pytest.mark.parametrize(
    ("losses", "holds_up"), [(0.5, True), (ERRATIC, True), (1.2, False), ([30, *[0.6] * 7], False)]
)
def test_a_fit_holds_up_unless_it_is_clearly_worse_or_ruins_a_sample(losses, holds_up):
    assert score(losses, losses).holds_up_against(score(1, 1)) == holds_up


def test_a_fit_worth_3_db_on_yolov8n_holds_up_though_ten_images_lean_against_it():
    plain = np.array([0.43, 0.46, 0.39, 0.15, 3.13, 2.25, 1.11, 2.37, 0.92, 4.49])
    fitted = np.array([0.29, 1.27, 1.1, 0.36, 2.65, 1.16, 8.59, 1.78, 0.98, 4.62])
    noises = np.array([0.36, 0.48, 0.48, 0.24, 0.34, 0.57, 2.04, 0.81, 0.38, 0.51])
    assert Score(0, None, fitted, noises).holds_up_against(Score(0, None, plain, np.ones(10)))


def test_nothing_holds_up_against_an_exact_model():
    assert not score(0, 0).holds_up_against(score(0, 0))
