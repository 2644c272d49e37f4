"""Is this enough data? A range that differs between two halves of the samples has not settled."""

from dataclasses import dataclass
from statistics import median

from calib.stats.methods.method import Method
from calib.stats.statistics import Statistics

# A quarter is a third of a bit of the eight.
UNSETTLED_GAP = 0.25


@dataclass(frozen=True)
class Settling:
    """For each tensor with a range of its own, how much larger it is in one half than in the other."""

    gaps: dict[str, float]

    @property
    def median(self) -> float:
        return median(self.gaps.values())

    @property
    def unsettled(self) -> list[str]:
        """The worst first."""
        names = (name for name, gap in self.gaps.items() if gap > UNSETTLED_GAP)
        return sorted(names, key=lambda name: -self.gaps[name])


def settling(statistics: Statistics, method: Method) -> Settling | None:
    """None when the samples are too few to halve."""
    own = (tensor.name for tensor in statistics.tensors if not tensor.scale_from)
    names = [name for name in own if all(half[name].total for half in statistics.halves)]
    first, second = (method.thresholds(half[name] for name in names) for half in statistics.halves)
    gaps = {name: max(a, b) / min(a, b) - 1 for name, a, b in zip(names, first, second, strict=True)}
    return Settling(gaps) if gaps else None
