"""Samples, and the functions that load them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from calib.errors import CalibError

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
