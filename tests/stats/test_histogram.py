import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.stats.histogram import NEGATIVE, Histogram, keys_of, repeated, upper_edges
from calib.stats.methods.entropy import BINS, folded, span_of
from tests.support import gaussian

finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
arrays = st.lists(st.floats(width=32) | st.floats(-8, 8, width=32), max_size=40).map(np.float32)


@given(finite)
def test_a_bin_is_open_below_and_closed_above(value):
    key = keys_of([value])
    magnitude = key & (NEGATIVE - 1)
    assert (key[0] >= NEGATIVE) == (value < 0)
    if value == 0:
        assert key[0] == 0
    else:
        assert upper_edges(magnitude - 1)[0] < abs(value) <= upper_edges(magnitude)[0]


@given(arrays, arrays, arrays)
def test_merging_is_counting_the_values_together(a, b, c):
    whole = Histogram.of(np.concatenate([a, b, c]))
    assert Histogram.of(a) + Histogram.of(b) + Histogram.of(c) == whole
    assert Histogram.of(c) + (Histogram.of(b) + Histogram.of(a)) == whole


@given(arrays, finite | st.floats(-8, 8, width=32), finite | st.floats(-8, 8, width=32) | st.just(math.inf))
def test_clamping_the_histogram_is_counting_the_clipped_values(values, low, high):
    assert Histogram.of(values).clamped(low, high) == Histogram.of(np.minimum(np.maximum(values, low), high))


@given(st.lists(st.floats(-300, 300, width=32, allow_subnormal=False), min_size=1).filter(any))
def test_it_folds_exactly_into_linear_bins(values):
    histogram = Histogram.of(values)
    span = span_of(histogram)
    assert span / 2 < histogram.peak <= span
    places = [max(math.ceil(Fraction(abs(value)) / Fraction(span) * BINS) - 1, 0) for value in values]
    assert folded(histogram, span).tolist() == np.bincount(places, minlength=BINS).tolist()


@pytest.mark.parametrize("limit", [0.5, 2, 4])
def test_clipped_share_and_sqnr_are_those_of_the_values(limit):
    values = gaussian(200_000).astype(np.float64)
    rounded = np.clip(np.rint(values / limit * 127), -127, 127) * limit / 127
    histogram = Histogram.of(values)
    assert histogram.clipped_share(limit) == np.mean(np.abs(values) > limit)
    sqnr = 10 * np.log10((values**2).sum() / ((values - rounded) ** 2).sum())
    assert histogram.sqnr_db(limit) == pytest.approx(sqnr, abs=0.05)


@pytest.mark.parametrize("count", [255, 256, 2**16, 2**32, 2**62])
def test_counts_read_as_int64_however_they_are_kept(count):
    histogram = repeated(1.5, count)
    assert histogram.counts.dtype == np.int64
    assert (histogram + repeated(1.5, 1)).counts.tolist() == [count + 1]
