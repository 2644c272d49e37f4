import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calib import CalibError
from calib.stats.histogram import Histogram
from calib.stats.methods.entropy import divergences, folded, span_of
from calib.stats.methods.method import METHODS, Method, scale_for
from calib.stats.methods.minkowski import POWERS, minkowski_threshold
from tests.support import gaussian


def plain_divergence(counts, kept):
    """The entropy rule for one candidate, step by step."""
    counts = np.concatenate([[0], counts[1:]]).astype(np.float64)
    head, tail = counts[:kept], counts[kept:].sum()
    if tail and (head[-1] == 0 or np.count_nonzero(head) == 1):
        return math.inf
    p = head.copy()
    p[-1] += tail
    group = 128 * np.arange(kept) // kept
    q = np.where(head > 0, (np.bincount(group, head) / np.maximum(np.bincount(group, head > 0), 1))[group], 0)
    p, q = p / p.sum(), q / q.sum()
    return (p[p > 0] * np.log(p[p > 0] / q[p > 0])).sum()


def rounding_error(values, threshold, p):
    scale = threshold / 127
    return (np.abs(values - np.clip(np.rint(values / scale), -127, 127) * scale) ** p).sum()


@pytest.mark.parametrize("size", [5, 300, 100_000])
def test_the_fast_entropy_search_follows_the_plain_rule(size):
    histogram = Histogram.of(gaussian(size) ** 3)
    counts = folded(histogram, span_of(histogram))
    expected = [plain_divergence(counts, kept) for kept in range(128, 2049)]
    np.testing.assert_allclose(divergences(counts), expected, atol=1e-12)


@pytest.mark.parametrize("outliers", [[], [3000, -2950, 2900]])
@pytest.mark.parametrize(("method", "p"), [("mse", 2), ("minkowski", 3)])
def test_error_methods_find_the_threshold_of_the_raw_values(method, p, outliers):
    values = np.concatenate([gaussian(50_000), outliers]).astype(np.float64)
    peak = np.abs(values).max()
    candidates = np.geomspace(peak / 2, peak, 400)
    errors = [rounding_error(values, each, p) for each in candidates]
    found = Method(method).threshold(Histogram.of(values))
    assert rounding_error(values, found, p) <= min(errors) * 1.01
    if outliers:
        assert found == pytest.approx(candidates[np.argmin(errors)], rel=0.005)


SHAPES = {
    "gaussian": lambda x: x,
    "heavy tails": lambda x: x**7,
    "relu": lambda x: np.maximum(x, 0),
    "one outlier": lambda x: np.append(x, 1e6),
    "few levels": np.rint,
    "int8 levels": lambda x: np.rint(x * 60).clip(-127, 127),
}


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("size", "copies"), [(20, 1), (20_000, 1), (3000, 10**10)])
def test_screening_by_moments_finds_the_plain_searchs_threshold(p, shape, size, copies):
    once = Histogram.of(SHAPES[shape](gaussian(size)))
    # The bulk is repeated, and the extremes are not.
    histogram = replace(once, counts=np.where(once.edges() < once.peak / 2, copies, 1) * once.counts)
    assert minkowski_threshold(histogram, p) == minkowski_threshold(histogram, p, screen=False)


@pytest.mark.parametrize("percentile", [50, 99, 99.99, 100])
def test_outliers_cost_the_percentile_no_resolution(percentile):
    values = np.concatenate([gaussian(200_000), [3000, -3000, 3000]])
    expected = np.percentile(np.abs(values), percentile, method="inverted_cdf")
    assert Method("percentile", percentile).threshold(Histogram.of(values)) == pytest.approx(
        expected, rel=0.001
    )


def test_a_percentile_among_the_zeros_keeps_the_rare_values():
    assert Method("percentile", 99).threshold(Histogram.of([0] * 999 + [5])) == 5


def test_minmax_is_the_peak_over_127_in_float32():
    assert scale_for(Method("minmax").threshold(Histogram.of([0.1, -0.7]))) == np.float32(0.7) / np.float32(
        127
    )


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=25)
@given(st.lists(st.floats(width=32), max_size=6))
def test_any_values_give_a_normal_scale_with_a_finite_range(method, values):
    scale = np.float32(scale_for(Method(method).threshold(Histogram.of(values))))
    assert scale >= np.finfo(np.float32).tiny
    assert np.isfinite(scale * np.float32(127))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["entrpy"], "Did you mean 'entropy'"),
        (["percentile", 0.9999], "such as 99.99"),
        (["minkowski", 99, 0], "above 0"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(CalibError, match=message):
        Method(*arguments)
