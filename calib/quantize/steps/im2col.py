"""Samples what a layer multiplies and what it yields, as the columns of two matrices."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.graph.queries import constant
from calib.graph.weights import channel_axis, groups_of, read_matrix
from calib.runtime.device import Device


@dataclass(frozen=True)
class Columns:
    """Input patches (group, feature, place) and the outputs wanted of them (group, channel, place)."""

    patches: np.ndarray
    outputs: np.ndarray

    @property
    def multiply_adds(self) -> int:
        """About as many as it takes to fit one group's weights to them."""
        (_, features, places), channels = self.patches.shape, self.outputs.shape[1]
        return features * places * (features + 2 * channels)

    def errors(self, weights: np.ndarray) -> np.ndarray:
        return self.outputs - weights @ self.patches


class ColumnBuffer:
    """Joins up to `room` columns of a layer. Concatenating them would hold them twice."""

    def __init__(self, device: Device, node: ir.Node, room: int) -> None:
        groups, channels, inputs, taps = read_matrix(node).shape
        self._patches = device.empty((groups, inputs * taps, room))
        self._outputs = device.empty((groups, channels, room))
        self._filled = 0

    def add(self, part: Columns) -> None:
        start = self._filled
        self._filled = min(start + part.patches.shape[-1], self._patches.shape[-1])
        for whole, new in ((self._patches, part.patches), (self._outputs, part.outputs)):
            whole[..., start : self._filled] = new[..., : self._filled - start]

    def columns(self) -> Columns:
        return Columns(self._patches[..., : self._filled], self._outputs[..., : self._filled])


def positions_in(node: ir.Node, output: np.ndarray) -> int:
    """How many times the layer applied its weights to make `output`."""
    return output.size // max(1, output.shape[channel_axis(node)])


def sample_columns(
    node: ir.Node, given: np.ndarray, output: np.ndarray, count: int, random: np.random.Generator
) -> Columns:
    """At up to `count` places."""
    total = positions_in(node, output)
    places = np.sort(random.choice(total, count, replace=False)) if count < total else np.arange(total)
    if channel_axis(node) == -1:
        patches, results = (array.reshape(-1, array.shape[-1])[places].T for array in (given, output))
        return Columns(patches[None].astype(np.float32), results[None].astype(np.float32))
    samples, spots = np.divmod(places, math.prod(output.shape[2:]))
    sources, inside = _sources(node, spots, given.shape[2:], output.shape[2:])
    patches = _gather(given, samples, sources)
    if not inside.all():
        patches *= inside
    groups, results = groups_of(node), _gather(output, samples, spots)
    features = math.prod(patches.shape[:2]) // groups
    return Columns(
        patches.reshape(groups, features, len(places)),
        results.reshape(groups, len(results) // groups, len(places)),
    )


def _gather(array: np.ndarray, samples: np.ndarray, spots: np.ndarray) -> np.ndarray:
    """Every channel of `array` at the given flat spots of the given samples."""
    channels = array.swapaxes(0, 1).reshape(array.shape[1], array.size // array.shape[1])
    return channels.take(samples * math.prod(array.shape[2:]) + spots, axis=1).astype(np.float32, copy=False)


def _sources(
    node: ir.Node, spots: np.ndarray, before: tuple[int, ...], after: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """For each kernel tap and output spot: the flat input spot that it reads, and whether there is one."""
    kernel = constant(node.inputs[1]).shape[2:]
    strides, dilations = (
        node.attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    taps = np.unravel_index(np.arange(math.prod(kernel)), kernel)
    flat = np.zeros((math.prod(kernel), len(spots)), np.intp)
    inside = np.ones(flat.shape, bool)
    for axis, spot in enumerate(np.unravel_index(spots, after)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        offset = taps[axis][:, None] * dilations[axis]
        offset -= _leading_pad(node, axis, before[axis], after[axis], strides[axis], reach)
        if node.op_type == "Conv":
            source = spot * strides[axis] + offset
        else:
            source, between = np.divmod(spot - offset, strides[axis])
            inside &= between == 0
        inside &= (source >= 0) & (source < before[axis])
        flat = flat * before[axis] + source
    return np.where(inside, flat, 0), inside


def _leading_pad(node: ir.Node, axis: int, before: int, after: int, stride: int, reach: int) -> int:
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    if not mode.startswith("SAME") and "output_shape" not in node.attributes:
        pads = node.attributes.get_ints("pads")
        return pads[axis] if pads and mode == "NOTSET" else 0
    if node.op_type == "Conv":
        total = (after - 1) * stride + reach - before
    else:
        extra = node.attributes.get_ints("output_padding")
        total = (before - 1) * stride + reach + (extra[axis] if extra else 0) - after
    total = max(total, 0)
    return total // 2 if mode == "SAME_UPPER" else total - total // 2
