from collections import namedtuple
from functools import partial

import numpy as np
import pytest

from calib.quantize.plan.spec import FP8, INT8
from calib.quantize.steps.gptq import compensated
from calib.quantize.steps.im2col import Columns
from calib.quantize.steps.layerwise import fit_matrix
from calib.runtime.device import Device
from tests.graphs import sqnr
from tests.support import gaussian

Fitted = namedtuple("Fitted", "weights scales shift")


def fit_layer(w, fitting, checking, *, has_bias, format=INT8):
    return Fitted(
        *fit_matrix(w, fitting, checking, format, partial(compensated, Device(1)), has_bias=has_bias)
    )


def correlated(groups, features, count, seed):
    return (
        gaussian(groups, features, 4) @ gaussian(groups, 4, count, seed=seed)
        + gaussian(groups, features, count, seed=seed + 1) / 10
    )


@pytest.mark.parametrize(("groups", "features"), [(1, 250), (5, 27)])
def test_compensated_rounding_beats_the_nearest_level_on_new_inputs(groups, features):
    w = gaussian(groups, 8, features, seed=9)
    fitting, checking, new = (correlated(groups, features, 4000, seed) for seed in (1, 3, 5))
    result = fit_layer(w, Columns(fitting, w @ fitting), Columns(checking, w @ checking), has_bias=False)
    scales = result.scales.reshape(groups, 8, 1)
    levels = result.weights / scales
    assert levels == pytest.approx(np.clip(levels.round(), -127, 127), abs=1e-4)
    assert sqnr(w @ new, result.weights @ new) > sqnr(w @ new, (w / scales).round() * scales @ new) + 4


def test_a_gain_and_an_offset_from_earlier_layers_are_undone():
    w = gaussian(1, 8, 20, seed=9)
    fitting, checking, new = (gaussian(1, 20, 2000, seed=seed) for seed in (1, 2, 3))
    result = fit_layer(w, *(Columns(0.9 * x + 0.5, w @ x) for x in (fitting, checking)), has_bias=True)
    assert sqnr(w @ new, result.weights @ (0.9 * new + 0.5) + result.shift[:, None]) > 38


def test_noise_that_a_few_patches_seem_to_explain_is_left_alone():
    w = gaussian(1, 8, 200, seed=9)
    fitting, checking, new = (gaussian(1, 200, 250, seed=seed) for seed in (1, 2, 3))
    parts = (
        Columns(x, w @ x + 5 * gaussian(1, 8, 250, seed=seed))
        for seed, x in enumerate((fitting, checking), 4)
    )
    assert sqnr(w @ new, fit_layer(w, *parts, has_bias=False).weights @ new) > 28


def test_a_few_huge_tokens_do_not_spoil_the_fit_for_the_rest():
    w = gaussian(1, 8, 20, seed=9)
    fitting, checking, new = (gaussian(1, 20, 2000, seed=seed) for seed in (1, 2, 3))
    for x in (fitting, checking):
        x[0, 0, ::50] = 500
    result = fit_layer(
        w, *(Columns(x.clip(-5, 5).round(1), w @ x) for x in (fitting, checking)), has_bias=True
    )
    assert sqnr(w @ new, result.weights @ new + result.shift[:, None]) > 30


def test_fp8_weights_land_on_their_grid_and_beat_the_nearest_value():
    w = gaussian(1, 8, 250, seed=9)
    fitting, checking, new = (correlated(1, 250, 4000, seed) for seed in (1, 3, 5))
    result = fit_layer(
        w, Columns(fitting, w @ fitting), Columns(checking, w @ checking), has_bias=False, format=FP8
    )
    scales = result.scales.reshape(1, 8, 1)
    levels = result.weights / scales
    assert levels == pytest.approx(levels.astype(FP8.dtype.numpy()).astype(np.float32), rel=1e-6)
    assert sqnr(w @ new, result.weights @ new) > sqnr(w @ new, FP8.round(w / scales) * scales @ new) + 4


@pytest.mark.parametrize("format", [INT8, None])
def test_a_last_layer_undoes_shrinkage_from_fewer_columns_than_features(format):
    w = gaussian(1, 8, 1000, seed=9)
    fitting, checking, new = (gaussian(1, 1000, count, seed=count) for count in (100, 20, 500))
    parts = (Columns(0.9 * x, w @ x) for x in (fitting, checking))
    assert sqnr(w @ new, fit_layer(w, *parts, has_bias=False, format=format).weights @ (0.9 * new)) > 28
