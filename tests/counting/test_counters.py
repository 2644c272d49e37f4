"""The compiled kernel against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.counting.counters import Counters
from calib.histogram import Histogram
from calib.methods.method import Method
from tests.support import gaussian

EDGE_CASES = [0, 2**31, 1, 2**31 + 1, 0x7F7FFFFF, 0xFF7FFFFF, 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF]
words = st.one_of(st.integers(0, 2**32 - 1), st.sampled_from(EDGE_CASES))
BACKGROUNDS = {
    "gaussian": lambda x: x,
    "positive": np.abs,
    "negative": lambda x: -np.abs(x),
    "relu": lambda x: np.maximum(x, 0),
    "negated relu": lambda x: -np.maximum(x, 0),
    "zeros": np.zeros_like,
}


def counted(*arrays):
    counters = Counters()
    for array in arrays:
        counters.add(array)
    return counters.histogram()


@pytest.mark.parametrize("background", BACKGROUNDS)
@given(
    size=st.integers(0, 1700),
    planted=st.lists(st.tuples(st.integers(0, 1699), words), max_size=3),
    cut=st.integers(0, 1700),
)
def test_any_bits_in_any_pieces_count_as_in_numpy(background, size, planted, cut):
    values = BACKGROUNDS[background](gaussian(1700, seed=size))
    for place, word in planted:
        values.view(np.uint32)[place] = word
    values = values[:size]
    assert counted(values[:cut], values[cut:]) == Histogram.of(values)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8])
def test_other_types_are_cast_by_value(dtype):
    values = np.abs(gaussian(40, 50) * 30).astype(dtype).T
    assert counted(values) == Histogram.of(values.astype(np.float32))


def test_counts_stay_exact_past_32_bits_and_the_percentile_stays_with_the_bulk():
    bulk = np.zeros(2**20, np.float32)
    bulk[::2] = 0.5
    counters = Counters()
    counters.add(bulk)
    counters._carries *= (
        2**13 + 1
    )  # As if it had been counted that many times, which takes a quarter of a minute.
    counters._counters[-16:] = 0
    counters.add(np.array([0.5, 900, -900], np.float32))
    histogram = counters.histogram()
    assert histogram.counts[histogram.keys > 0].tolist() == [2**32 + 2**19 + 1, 1, 1]
    assert Method("percentile").threshold(histogram) == 0.5


def test_counters_carry_when_they_wrap():
    values = np.tile(np.array([1.5, 0, -2], np.float32), 2**21 + 3)
    assert counted(values).counts.tolist() == [2**21 + 3] * 3
