"""Decides what a sample is, for arrays from a file, from memory or from an iterable.

Arrays are a stack, with a sample in each row, if their rows fit the model's inputs. They are one sample if they
fit as they are. Where both hold, the inputs' first axis decides.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from calib.errors import CalibError, notify
from calib.graph.inputs import InputSpec, fixed_batch, shape_text
from calib.text import some

LABELS_KEY = "labels"
# Where a DataLoader's dict has its labels.
LABEL_KEYS = (LABELS_KEY, "label", "target", "targets", "y")
Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class Reading:
    """The arrays under `keys` are a stack of `rows`, or one sample if that is None.

    A `fault` follows from the shapes alone. It completes a sentence that begins with the sample's name.
    """

    keys: tuple[str, ...]
    rows: int | None = None
    fault: str = ""

    @property
    def count(self) -> int:
        return 1 if self.rows is None else self.rows


@dataclass
class Splitter:
    """Splits each file or item of one source into samples. `is_alone` is true if the source has only one."""

    inputs: Sequence[InputSpec]
    is_alone: bool
    _lengths: set[int] = field(default_factory=set)

    def reading(self, shapes: Shapes, name: str) -> Reading:
        used = [key for key in shapes if key != LABELS_KEY] or list(shapes)
        with suppress(CalibError):
            used = list(keys_for(self.inputs, shapes).values()) or used
        lengths = {shapes[key][:1] for key in used}
        whole = Reading(tuple(shapes), fault=self._fault(shapes))
        if len(lengths) != 1 or () in lengths:
            if not self.inputs and self.is_alone:
                found = ", ".join(f"'{key}' has {shape_text(shapes[key][:1])}" for key in used)
                fault = f"must have equally many samples along axis 0, but {found}. Save one array per input."
                return Reading(whole.keys, fault=fault)
            return whole
        rows = {key: shape[1:] for key, shape in shapes.items() if shape[:1] in lengths}
        stack = Reading(tuple(rows), lengths.pop()[0], self._fault(rows))
        fits_whole = bool(self.inputs) and not whole.fault
        if fits_whole and (stack.fault or self._is_one_sample(shapes[used[0]], name)):
            return whole
        if LABELS_KEY not in shapes or LABELS_KEY in rows or stack.fault:
            return stack
        labels = shapes[LABELS_KEY]
        if fits_whole and (stack.rows == 1 or not labels):  # A lone label marks one sample.
            return whole
        fault = (
            f"must have equally many samples along axis 0, but '{used[0]}' has {stack.rows} and "
            f"'{LABELS_KEY}' has {labels[0] if labels else 'no axis'}. Save one label per sample."
        )
        return replace(stack, fault=fault)

    def _is_one_sample(self, shape: Shape, name: str) -> bool:
        """Decides for arrays that fit both as a stack and as one sample."""
        kinds = {spec.first_axis for spec in self.inputs}
        if shape[0] == 1 or "batch" in kinds or any(spec.shape is None for spec in self.inputs):
            return False
        is_first = not self._lengths
        self._lengths.add(shape[0])
        if kinds == {"unknown"}:
            if len(shape) < 4 and len(self._lengths) > 2:  # Only the last batch may differ in length.
                raise CalibError(self._ambiguity(shape, name))
            if len(shape) < 4 and is_first and not self.is_alone and not fixed_batch(self.inputs):
                notify(f"{self._ambiguity(shape, name)} Each row is read as one sample.")
            return False
        if not self.is_alone or fixed_batch(self.inputs):
            if is_first:
                notify(
                    f"{name} is read as one sample, because the input {self.inputs[0]} has no batch axis.",
                    expected=True,
                )
            return True
        if "pooled" in kinds:
            raise CalibError(self._ambiguity(shape, name))
        notify(f"{self._ambiguity(shape, name)} It is read as {shape[0]:,} samples.")
        return False

    def _ambiguity(self, shape: Shape, name: str) -> str:
        return (
            f"{name} has the shape {shape_text(shape)}, which fits the input {self.inputs[0]} both as "
            f"{shape[0]:,} samples and as one sample. Add an axis to choose: x[:, None] is one sample per row, "
            "and x[None] is one sample."
        )

    def _fault(self, shapes: Shapes) -> str:
        try:
            for spec, key in keys_for(self.inputs, shapes).items():
                lacks_batch_axis(shapes[key], spec, self.inputs)
        except CalibError as error:
            return str(error)
        return ""


def keys_for(inputs: Sequence[InputSpec], given: Iterable[str]) -> dict[InputSpec, str]:
    """The key that feeds each input: its own name, or any where there is one array and one input."""
    keys = list(given)
    if len(keys) > 1 and all(spec.name != LABELS_KEY for spec in inputs):
        keys = [key for key in keys if key != LABELS_KEY]
    if len(keys) == len(inputs) == 1:
        return {inputs[0]: keys[0]}
    if absent := [spec.name for spec in inputs if spec.name not in keys]:
        found = "one unnamed array" if "" in keys else some(keys)
        raise CalibError(
            f"has nothing for the input {some(absent)}; it holds {found}. "
            "Give one array per input, under that input's name."
        )
    return {spec: spec.name for spec in inputs}


def lacks_batch_axis(shape: Shape, spec: InputSpec, inputs: Sequence[InputSpec]) -> bool:
    """Whether a sample of this shape is one row of the input, and not all of it. Raises if it is neither."""
    is_filled_later = (fixed_batch(inputs) or 1) > 1
    if spec.accepts((1, *shape), from_axis=int(is_filled_later)):
        return True
    if spec.accepts(shape, from_axis=int(is_filled_later and shape[:1] == (1,))):
        return False
    raise CalibError(
        f"has the shape {shape_text(shape)}, which does not fit the input {spec}. "
        "Arrays are fed as they are, with samples along axis 0; check the order of their axes."
    )
