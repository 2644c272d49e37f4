"""The memory budget, which `--memory` sets."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real

from calib.errors import CalibError
from calib.graph.inputs import Feeds
from calib.runtime.resources import usable_memory

# More gains no accuracy, and a fixed default gives every large machine the same result.
_ENOUGH_TO_KEEP = 2**29


@dataclass(frozen=True)
class Budget:
    """Bytes for samples and activations. The model's weights come on top. `stated` is the user's own figure."""

    stated: int | None = None

    def __post_init__(self) -> None:
        if self.stated is not None and not (isinstance(self.stated, Real) and self.stated > 0):
            raise CalibError(f"memory is {self.stated!r}. Give a number of bytes, such as 4 * 2**30.")

    @cached_property
    def total(self) -> int:
        """For the forward passes that run at one time."""
        return int(self.stated or usable_memory() // 2)

    @property
    def samples(self) -> int:
        """For decoded samples that many passes will read."""
        return self._to_keep // 4

    @property
    def activations(self) -> int:
        """For tensors that are kept, so that the layers before them need not run again."""
        return self._to_keep // 2

    @property
    def outputs(self) -> int:
        """For the float model's outputs, with which every candidate is compared."""
        return self._to_keep // 4

    @property
    def _to_keep(self) -> int:
        return self.total if self.stated else min(self.total, _ENOUGH_TO_KEEP)


def bytes_in(tensors: Feeds) -> int:
    """A sequence, which ONNX Runtime returns as a list, counts as nothing."""
    return sum(getattr(array, "nbytes", 0) for array in tensors.values())
