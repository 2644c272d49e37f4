import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import TARGETS, survive
from tests.support import require

pieces = st.binary(max_size=3) | st.sampled_from(
    [b"9" * 30, b"-1", b"null", b"1e999", b"[]", b"\n", b"/" * 5000]
)
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), pieces), min_size=1, max_size=3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_reader_accepts_its_seeds_and_raises_only_our_error_on_their_mutations(target, tmp_path, caplog):
    caplog.set_level("ERROR", "calib")  # Notices can quote bytes that xdist cannot pass between processes.
    if target == "text":
        require("tokenizers")
    seeds = TARGETS[target][1]
    assert all(survive(target, seed, tmp_path) for seed in seeds)

    @given(st.sampled_from(seeds), edits)
    def mutate(data, changes):
        for place, removed, added in changes:
            start = int(place**3 * len(data))
            data = data[:start] + added + data[start + removed :]
        survive(target, data, tmp_path)

    mutate()
