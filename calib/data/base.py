"""The interface of a source of samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from calib.data.sample import Sample
from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.inputs import InputSpec


class Source(ABC):
    """`skipped` holds an error message for each sample that could not be listed."""

    has_images = False
    # How the source itself turns data into inputs, in words.
    preprocessing: str | None = None
    # Raised only if labels are needed: the message for a table whose label column is ambiguous.
    label_error: str | None = None

    def __init__(self, name: str, skip_bad: bool = False) -> None:
        self.name, self._skip_bad = name, skip_bad
        self.skipped: list[str] = []

    @property
    def count(self) -> int | None:
        """None for a pipe or an iterable."""
        return None

    @property
    def possible_counts(self) -> tuple[int | None, ...]:
        """Before the model is known, an array may be either a stack of samples or a single one."""
        return (self.count,)

    @property
    def files(self) -> Iterator[PathLike]:
        """Every file that is read, including list files."""
        return iter(())

    @property
    def passed_over(self) -> Mapping[str, int]:
        """How many files of each suffix were skipped in the data's folders."""
        return {}

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "Source":
        """The same data, split into the samples that these inputs take."""
        return self

    def of_one_shape(self) -> "Source":
        """The same samples, padded so that they can be stacked, where padding has a meaning."""
        return self

    @abstractmethod
    def samples(self) -> Iterator[Sample]: ...

    @abstractmethod
    def identity(self, through: Sample | None = None) -> str:
        """A digest of the data, or of its part up to a sample, that does not depend on its location."""

    def _reject(self, error: CalibError) -> None:
        if not self._skip_bad:
            raise error
        self.skipped.append(str(error))
