"""Arrays from Python: in memory, where they behave like files, or from an iterable such as a DataLoader."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.base import Source
from calib.data.sample import Held, Label, Sample, failing, label_in
from calib.data.splitting import LABELS_KEY, Reading, Splitter
from calib.errors import CalibError
from calib.graph.inputs import Feeds, InputSpec


class InMemoryArrays(Source):
    """An array, a dict of arrays, or a list of those. Nothing is copied."""

    def __init__(self, items: Sequence[Any], inputs: Sequence[InputSpec] | None = None) -> None:
        super().__init__("arrays")
        self._items, self._inputs = items, inputs

    @property
    def count(self) -> int:
        return sum(item.reading.count for item in self._read)

    @property
    def possible_counts(self) -> tuple[int | None, ...]:
        # Without the model, it is not known which of a tuple's arrays are inputs.
        is_unknown = not self._inputs and any(isinstance(item, list | tuple) for item in self._items)
        return (None,) if is_unknown else (self.count, len(self._items))

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "InMemoryArrays":
        return InMemoryArrays(self._items, inputs)

    def samples(self) -> Iterator[Sample]:
        return (sample for item in self._read for sample, _ in item.samples())

    def identity(self, through: Sample | None = None) -> str:
        digest = hashlib.sha256()
        contents = (arrays for item in self._read for _, arrays in item.samples())
        for arrays in islice(contents, through.position + 1 if through else None):
            for array in arrays.values():
                digest.update(array.tobytes())
        return digest.hexdigest()

    @cached_property
    def _read(self) -> list["_Item"]:
        splitter = Splitter(self._inputs or (), is_alone=len(self._items) == 1)
        return [_Item.of(item, number, splitter) for number, item in enumerate(self._items)]


class IterableArrays(Source):
    """An iterable, with no length known ahead. Its identity covers what has been read so far."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__("arrays")
        self._items, self._passes = items, count()
        self._inputs: Sequence[InputSpec] = ()
        self._digest = hashlib.sha256()

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "IterableArrays":
        source = copy.copy(self)
        source._inputs = inputs
        return source

    def samples(self) -> Iterator[Sample]:
        if next(self._passes) and isinstance(self._items, Iterator):
            raise CalibError("A generator can be read only once, but the data is needed twice. Give a list.")
        self._digest = hashlib.sha256()
        splitter = Splitter(self._inputs, is_alone=False)
        for number, given in enumerate(self._items):
            # Copies, since loaders reuse their buffers.
            for sample, arrays in copy.deepcopy(_Item.of(given, number, splitter)).samples():
                for array in arrays.values():
                    self._digest.update(array.tobytes())
                yield replace(sample, digest=self._digest.hexdigest())

    def identity(self, through: Sample | None = None) -> str:
        return through.digest if through else self._digest.hexdigest()


@dataclass(frozen=True)
class _Item:
    """One batch, or one sample."""

    name: str
    arrays: Feeds
    labels: Sequence[Label]
    reading: Reading

    @classmethod
    def of(cls, given: Any, number: int, splitter: Splitter) -> "_Item":
        name, names = f"batch {number}", [spec.name for spec in splitter.inputs] or [""]
        inputs, targets = _inputs_and_targets(given, len(names))
        if _is_several(inputs):
            if len(inputs) != len(names):
                raise CalibError(
                    f"{name} holds {len(inputs)} arrays, which is neither one for each input nor those and their "
                    "labels. Stack samples into one array, or yield a dict by input name."
                )
            inputs = dict(zip(names, inputs, strict=True))
        try:
            named = inputs if isinstance(inputs, Mapping) else {"": inputs}
            arrays = {key: _as_array(value) for key, value in named.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise CalibError(
                f"{name} is not an array ({error}). Yield one array, or a dict by input name."
            ) from error
        reading = splitter.reading({key: array.shape for key, array in arrays.items()}, name)
        if targets is None and len(arrays) > 1:
            targets = arrays.get(LABELS_KEY)
        return cls(name, arrays, _labels_in(targets, reading.count), reading)

    def samples(self) -> Iterator[tuple[Sample, Feeds]]:
        for row in range(self.reading.count):
            name, part = f"{self.name}, sample {row}", ... if self.reading.rows is None else (row, ...)
            arrays = {key: self.arrays[key][part] for key in self.reading.keys}
            load = failing(f"{name} {self.reading.fault}") if self.reading.fault else Held(arrays)
            yield Sample(name, load, self.labels[row] if self.labels else None), arrays


def _is_several(given: Any) -> bool:
    """Whether a list or tuple holds arrays, and is not itself an array's values."""
    return isinstance(given, list | tuple) and bool(given) and getattr(given[0], "ndim", 0) > 0


def _inputs_and_targets(given: Any, inputs: int) -> tuple[Any, Any]:
    """Splits `(x, y)`, where x may be a dict or a tuple, and `(x1, x2, y)`."""
    if isinstance(given, list | tuple) and len(given) > 1:
        *first, last = given
        if len(first) == 1 and (isinstance(first[0], Mapping) or _is_several(first[0])):
            return first[0], last
        if len(first) == inputs and _is_several(first):
            # Two arrays of one shape and type may be two samples, so neither is taken for labels.
            kinds = [
                (getattr(each, "shape", None), getattr(each, "dtype", None)) for each in (first[0], last)
            ]
            if kinds[0] != kinds[1]:
                return first, last
    return given, None


def _as_array(value: Any) -> NDArray[Any]:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _labels_in(targets: Any, samples: int) -> list[Label]:
    """Targets are labels where there is one number or name a sample. Masks and boxes are not."""
    try:
        values = _as_array(targets)
    except (TypeError, ValueError, RuntimeError):
        return []
    are_labels = values.size == samples and values.dtype.kind in "biufUS"
    return list(map(label_in, values.ravel())) if are_labels else []
