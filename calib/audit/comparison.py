"""Says which of two tables adds less noise to the values in the statistics."""

import math
from collections.abc import Container, Sequence

from calib.audit.changes import Change
from calib.text import counted

# A smaller gain is a tie, both for one tensor and for the whole table.
_TIE_DB = 0.2
# Values that lie on the grid have no noise at all. They count as this SQNR, which is beyond 8 bits.
_EXACT_DB = 60


def comparison(changed: Sequence[Change], unused: Container[str]) -> tuple[str | None, str]:
    """The better table ("a", "b" or None), and two sentences that say so.

    Noise adds up along a network, so one ruined tensor outweighs many small wins. `unused` scales add no noise.
    """
    wins = {side: [change for change in changed if winner(change) == side] for side in "ab"}
    sqnrs = [pair for each in (*wins["a"], *wins["b"]) if each.name not in unused and (pair := _sqnrs(each))]
    noise_a, noise_b = (sum(10 ** (-pair[side] / 10) for pair in sqnrs) for side in (0, 1))
    gain = 10 * math.log10(noise_a / noise_b) if sqnrs else 0.0
    if abs(gain) < _TIE_DB:
        counts = f"A is better on {counted(len(wins['a']), 'tensor')} and B on {len(wins['b']):,}"
        return None, f"Neither table is better. {counts}, and their total noise is within {_TIE_DB} dB."
    better, worse = "ba" if gain > 0 else "ab"
    most = max(wins[better], key=lambda change: abs(gain_db(change) or 0))
    return better, (
        f"{better.upper()} is better, by {abs(gain):.1f} dB of SQNR over the tensors that differ. "
        f"It is better on {counted(len(wins[better]), 'tensor')}, most of all on '{most.name}' "
        f"({abs(gain_db(most) or 0):.1f} dB), and {worse.upper()} is better on {len(wins[worse]):,}."
    )


def gain_db(change: Change) -> float | None:
    """B's SQNR minus A's, or None if the statistics do not hold the tensor."""
    pair = _sqnrs(change)
    return pair and pair[1] - pair[0]


def winner(change: Change) -> str | None:
    gain = gain_db(change) or 0
    return None if abs(gain) < _TIE_DB else "b" if gain > 0 else "a"


def _sqnrs(change: Change) -> tuple[float, float] | None:
    """A broken scale keeps none of the signal, so it counts as 0 dB."""
    if change.sqnr_db_a is None and change.sqnr_db_b is None:
        return None
    return min(change.sqnr_db_a or 0, _EXACT_DB), min(change.sqnr_db_b or 0, _EXACT_DB)
