"""A sample, and the interface of a source of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.inputs import InputSpec

Label = int | str | None
# An image's pixels, or arrays by input name. A lone array goes under the name "".
Content = NDArray[Any] | dict[str, NDArray[Any]]
Load = Callable[[], Content]


@dataclass(frozen=True)
class Sample:
    """A sample that is not yet decoded. It can be pickled, so that another process can decode it.

    `position` is its place in the data, and `index` its place among those chosen, over all shards. In a pipe or
    an iterable, `digest` is a digest of all the data up to here.
    """

    name: str
    load: Load
    label: Label = None
    index: int = 0
    position: int = 0
    digest: str = ""


@dataclass(frozen=True, eq=False)
class Held:
    """The `load` of content that is already in memory."""

    content: Content

    def __call__(self) -> Content:
        return self.content


@dataclass(frozen=True, eq=False)
class Local:
    """A `load` that works only in this process. It pickles as its content, or as its error."""

    load: Load

    def __call__(self) -> Content:
        return self.load()

    def __reduce__(self) -> tuple[Callable[..., Load], tuple[Any]]:
        try:
            return Held, (self.load(),)
        except CalibError as error:
            return failing, (str(error),)


def failing(message: str) -> Load:
    """The `load` of a sample that is known to be bad, so that it is reported, or skipped, when it is read."""
    return partial(_fail, message)


def label_in(value: Any) -> Label:
    """A NumPy scalar's value, with bytes as text."""
    label = value.item() if hasattr(value, "item") else value
    return label.decode(errors="replace") if isinstance(label, bytes) else label


def _fail(message: str) -> Content:
    raise CalibError(message)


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
