"""The compiled kernel against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding as llvm

from calib.stats.counting.kernel import Counters, source
from calib.stats.histogram import Histogram
from calib.stats.methods.method import Method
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


@pytest.mark.parametrize("times", [255, 256, 257, 2**16, 2**21 + 3])
def test_counters_carry_when_they_wrap(times):
    values = np.tile(np.array([1.5, 0, -2], np.float32), times)
    assert counted(values).counts.tolist() == [times] * 3


def test_counts_add_up_past_32_bits_and_the_percentile_stays_with_the_bulk():
    bulk = counted(np.full(2**20, 0.5, np.float32))
    for _ in range(12):
        bulk += bulk
    histogram = bulk + counted(np.array([0.5, 900, -900], np.float32))
    assert histogram.counts.tolist() == [2**32 + 1, 1, 1]
    assert Method("percentile").threshold(histogram) == 0.5


def test_any_view_of_memory_is_counted():
    values = gaussian(90, 70)
    unaligned = np.frombuffer(b" " + values.tobytes(), np.float32, offset=1)
    for view in (
        values.T,
        values[::-1, ::3],
        np.broadcast_to(values[0], (5, 70)),
        unaligned,
        values[0, 0, ...],
    ):
        assert counted(view) == Histogram.of(view)


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "arm64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_kernel_compiles_for_other_systems_and_calls_no_library(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(jit=True)
    except RuntimeError:
        pytest.skip(f"This llvmlite cannot compile for {triple}.")
    instructions = machine.emit_assembly(llvm.parse_assembly(str(source()))).split()
    assert {"ret", "retq"} & set(instructions)
    assert not {"bl", "call", "callq"} & set(instructions)
