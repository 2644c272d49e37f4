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

from calib.data.sample import Held, Label, Sample, Source, failing, label_in
from calib.data.splitting import LABEL_KEYS, LABELS_KEY, Reading, Splitter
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

    def __init__(
        self, items: Iterable[Any], inputs: Sequence[InputSpec] = (), passes: Iterator[int] | None = None
    ) -> None:
        super().__init__("arrays")
        self._items, self._inputs, self._passes = items, inputs, passes or count()
        self._digest = hashlib.sha256()

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "IterableArrays":
        return IterableArrays(self._items, inputs, self._passes)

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
        name = f"batch {number}"
        named, targets = _inputs_and_targets(given, splitter.inputs, name)
        try:
            arrays = {key: _as_array(value) for key, value in named.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise CalibError(
                f"{name} is not an array ({error}). Yield arrays of one shape, or a dict of them by input name."
            ) from error
        reading = splitter.reading({key: array.shape for key, array in arrays.items()}, name)
        labels = (_labels_in(each, reading.count) for each in targets)
        # Of (x, path, y), the numbers are the labels.
        best = min(filter(None, labels), key=lambda each: isinstance(each[0], str), default=[])
        return cls(name, arrays, best, reading)

    def samples(self) -> Iterator[tuple[Sample, Feeds]]:
        for row in range(self.reading.count):
            name, part = f"{self.name}, sample {row}", ... if self.reading.rows is None else (row, ...)
            arrays = {key: self.arrays[key][part] for key in self.reading.keys}
            load = failing(f"{name} {self.reading.fault}") if self.reading.fault else Held(arrays)
            yield Sample(name, load, self.labels[row] if self.labels else None), arrays


def _is_several(given: Any) -> bool:
    """Whether a list or tuple holds arrays, and is not itself an array's values."""
    return isinstance(given, list | tuple) and bool(given) and getattr(given[0], "ndim", 0) > 0


def _inputs_and_targets(
    given: Any, inputs: Sequence[InputSpec], name: str
) -> tuple[Mapping[str, Any], Sequence[Any]]:
    """A batch is its inputs, as arrays or in one dict or tuple, then anything else: targets, paths, indices."""
    names = [spec.name for spec in inputs] or [""]
    rest: Sequence[Any] = ()
    if isinstance(given, list | tuple) and given and (isinstance(given[0], Mapping) or _is_several(given[0])):
        if len(given) > 1 and isinstance(given[0], Mapping) and _are_alike(*given[:2]):
            raise CalibError(f"{name} is a list of dicts. Collate it into one dict of arrays, by input name.")
        given, *rest = given
        if len(names) == 1 and _is_several(given) and len(given) > 1:  # As detection loaders give images.
            return {names[0]: [_as_array(each) for each in given]}, rest
    if isinstance(given, Mapping):
        targets = [given[key] for key in LABEL_KEYS if key in given and key not in names and len(given) > 1]
        return _inputs_among(given, inputs), [*rest, *targets]
    if not _is_several(given):
        return {"": given}, rest
    arrays, extras = given[: len(names)], given[len(names) :]
    # Arrays of one shape may be a pair such as (noisy, clean), but without a batch axis they may be samples.
    is_batch = bool(inputs) and len(inputs[0].shape or ()) == arrays[0].ndim
    if len(arrays) < len(names) or (extras and _are_alike(arrays[0], extras[0]) and not is_batch):
        raise CalibError(
            f"{name} holds {len(given)} arrays, which is neither one for each input nor those and their "
            "targets. Stack samples into one array, or yield a dict by input name."
        )
    return dict(zip(names, arrays, strict=True)), [*extras, *rest]


def _are_alike(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping):
        return isinstance(other, Mapping) and one.keys() == other.keys()
    return all(getattr(one, each) == getattr(other, each, None) for each in ("shape", "dtype"))


def _inputs_among(batch: Mapping[str, Any], inputs: Sequence[InputSpec]) -> Mapping[str, Any]:
    """A dict's entries less its targets, paths and the like. `labels` stays, so that its length is checked."""
    names = {spec.name for spec in inputs}
    arrays = {key: value for key, value in batch.items() if key in names or _is_numeric(value)}
    others = {key: value for key, value in arrays.items() if key in names or key not in LABEL_KEYS}
    if len(inputs) == 1 and names.isdisjoint(others):
        (spec,) = inputs
        fitting = [key for key, value in others.items() if _fits(np.shape(value), spec)]
        others = {key: others[key] for key in fitting} if len(fitting) == 1 else others
    return others | {key: arrays[key] for key in arrays.keys() & {LABELS_KEY}} if others else batch


def _fits(shape: tuple[int, ...], spec: InputSpec) -> bool:
    """As a batch of any size, or as one row of it."""
    return spec.accepts(shape, from_axis=1) or spec.accepts((1, *shape), from_axis=1)


def _is_numeric(value: Any) -> bool:
    try:
        return _as_array(value).dtype.kind in "biuf"
    except (TypeError, ValueError, RuntimeError):
        return False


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
