"""The shapes for which an engine with dynamic inputs is built."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calib.errors import CalibError, did_you_mean, notify, option
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.text import counted, some

Shape = tuple[int, ...]
# As trtexec writes them, `images:1x3x640x640,sizes:1x2`, or by name. A model's only input needs no name.
Shapes = str | Sequence[str] | Mapping[str, Sequence[int]]
DYNAMIC = -1
_ENTRY = re.compile(r"\s*(?:(.+?):)?([0-9]{1,9}(?:x[0-9]{1,9})*)\s*(?:,|$)", re.IGNORECASE)


@dataclass(frozen=True)
class ShapeRange:
    """An input's smallest, usual and largest shape: TensorRT's min, opt and max.

    For a shape tensor, these are its values.
    """

    smallest: Shape
    usual: Shape
    largest: Shape
    are_values: bool = False


@dataclass(frozen=True)
class ShapeOptions:
    """The shapes that the user gave."""

    smallest: Shapes = ()
    usual: Shapes = ()
    largest: Shapes = ()
    for_dla: bool = False

    def ranges(
        self, inputs: Mapping[str, Shape], shape_inputs: Collection[str] = ()
    ) -> dict[str, ShapeRange]:
        """A range for each of the `inputs` that has a dynamic axis, and for the values of the `shape_inputs`."""
        wanted = {name: (DYNAMIC,) * math.prod(inputs[name]) for name in shape_inputs}
        smallest, usual, largest = (
            {name: _fitting(name, shape, inputs[name], name in wanted) for name, shape in given.items()}
            for given in self._parsed(inputs)
        )
        ranges = {}
        for name, declared in {**inputs, **wanted}.items():
            if DYNAMIC in declared:
                middle = usual.get(name) or largest.get(name) or smallest.get(name)
                middle = middle or _default(name, declared, name in wanted)
                shapes = smallest.get(name, middle), middle, largest.get(name, middle)
                ranges[name] = _checked(name, ShapeRange(*shapes, are_values=name in wanted))
                if self.for_dla and len(set(shapes)) > 1:
                    raise CalibError(
                        f"DLA takes no range of shapes, and '{name}' goes from {format_shape(shapes[0])} to "
                        f"{format_shape(shapes[2])}. Give {option('shapes')} alone, or drop {option('dla_core')}."
                    )
        return ranges

    def ranges_for(self, model: Model) -> dict[str, ShapeRange]:
        """Like `ranges`, without the parser: a small integer input that is given values is taken for a shape tensor."""
        inputs = {
            spec.name: tuple(DYNAMIC if size is None else size for size in spec.shape or ())
            for spec in model.inputs
        }
        named = {name for given in self._parsed(inputs) for name in given}
        integers = named & {spec.name for spec in model.inputs if spec.dtype.kind == "i"}
        return self.ranges(inputs, [n for n in integers if len(inputs[n]) < 2 and DYNAMIC not in inputs[n]])

    def _parsed(self, inputs: Mapping[str, Shape]) -> list[dict[str, Shape]]:
        return [_parse(given, inputs) for given in (self.smallest, self.usual, self.largest)]


def usual_feeds(model: Model, ranges: Mapping[str, ShapeRange]) -> Feeds:
    """Inputs of ones, at the shapes for which the engine is optimised."""
    return {
        spec.name: np.array(given.usual, spec.dtype).reshape([-1] * len(spec.shape or ()))
        if given.are_values
        else np.ones(given.usual, spec.dtype)
        for spec in model.inputs
        if (given := ranges.get(spec.name))
    }


def format_shape(shape: Shape) -> str:
    return "x".join("?" if size == DYNAMIC else str(size) for size in shape)


def _parse(given: Shapes, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    if isinstance(given, Mapping):
        return {_input_named(name, inputs): tuple(shape) for name, shape in given.items()}
    shapes = {}
    for text in [given] if isinstance(given, str) else given:
        position = 0
        while position < len(text):
            if not (match := _ENTRY.match(text, position)):
                raise CalibError(f"'{text}' is not a shape. Write it like input:1x3x224x224.")
            name = _input_named(match[1], inputs)
            shapes[name] = tuple(map(int, match[2].lower().split("x")))
            position = match.end()
    return shapes


def _input_named(name: str | None, inputs: Mapping[str, Shape]) -> str:
    if name is None and len(inputs) == 1:
        return next(iter(inputs))
    if name is None:
        raise CalibError(
            f"The model has the inputs {some(list(inputs))}. Say which a shape is for: NAME:1x3."
        )
    if (name := name.strip("'\"")) not in inputs:
        raise CalibError(
            f"The model has no input '{name}'.{did_you_mean(name, inputs)} Choose from {some(list(inputs))}."
        )
    return name


def _fitting(name: str, shape: Shape, declared: Shape, is_shape: bool) -> Shape:
    if is_shape:
        if len(shape) != math.prod(declared):
            raise _needs_values(name, math.prod(declared))
        return shape
    fits = len(shape) == len(declared) and all(
        d in (DYNAMIC, s) for s, d in zip(shape, declared, strict=True)
    )
    if not fits:
        raise CalibError(
            f"The input '{name}' is {format_shape(declared)}, so it cannot be {format_shape(shape)}. "
            "Give every axis, and change only those marked ?."
        )
    return shape


def _needs_values(name: str, count: int) -> CalibError:
    return CalibError(
        f"The input '{name}' is a shape tensor, so an engine needs its {counted(count, 'value')}. "
        f"Fill in {option('shapes')} {name}:{format_shape((DYNAMIC,) * count)}."
    )


def _default(name: str, declared: Shape, is_shape: bool) -> Shape:
    if is_shape:
        raise _needs_values(name, len(declared))
    if DYNAMIC in declared[1:]:
        raise CalibError(
            f"The input '{name}' is {format_shape(declared)}, and an engine needs its size. "
            f"Fill in {option('shapes')} {name}:{format_shape(declared)}."
        )
    notify(
        f"Building for batches of 1 in '{name}'. Use {option('shapes')} and {option('max_shapes')} for other sizes."
    )
    return (1, *declared[1:])


def _checked(name: str, shapes: ShapeRange) -> ShapeRange:
    smallest, usual, largest = shapes.smallest, shapes.usual, shapes.largest
    if 0 in usual and not shapes.are_values:
        raise CalibError(
            f"The input '{name}' would be empty at {format_shape(usual)}. Give {option('shapes')} sizes of 1 or more."
        )
    if not all(low <= middle <= high for low, middle, high in zip(smallest, usual, largest, strict=True)):
        raise CalibError(
            f"The shapes of '{name}' are out of order: {format_shape(smallest)}, {format_shape(usual)}, "
            f"{format_shape(largest)}. No axis may shrink from {option('min_shapes')} "
            f"to {option('shapes')} to {option('max_shapes')}."
        )
    return shapes
