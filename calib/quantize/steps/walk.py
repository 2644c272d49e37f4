"""Carries batches through the float model and the quantized one together, a layer at a time."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from calib.data.batching import Batch
from calib.data.padding import token_mask, without_padding
from calib.graph.inputs import Feeds
from calib.graph.patterns.layers import Layer
from calib.graph.queries import name_of, operand
from calib.graph.weights import channel_axis, groups_of, has_plain_weights, read_matrix
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import Spec
from calib.quantize.plan.write_qdq import simulate
from calib.quantize.steps.im2col import ColumnBuffer, Columns, positions_in, sample_columns
from calib.quantize.steps.step import Context
from calib.runtime.resources import bytes_in
from calib.runtime.segments import Segments

ENOUGH_TO_FIT = 32
_PATCH_VALUES = 2**25
_FEWEST_BATCHES = 48
_ALWAYS_AFFORDABLE = 128
_CHECK_EVERY = 8


@dataclass
class _Trail:
    """One batch's live tensors at the current layer, in the float model and in the quantized one."""

    exact: Feeds
    rounded: Feeds
    mask: np.ndarray | None


class Walk:
    """Early layers have large tensors with many patches each, and late layers small ones with few.

    So it starts with few batches, and lets more catch up as layers need them and memory allows.
    """

    def __init__(self, exact: Segments, rounded: Segments, context: Context) -> None:
        self._exact, self._rounded = exact, rounded
        self._device = context.device
        # With fewer, only samples that the fit has not seen can show whether it helped.
        self._data = context.all_data if context.data.samples >= ENOUGH_TO_FIT else context.data
        self._reordered = context.scorer.panel.reordered
        self._trails: list[_Trail] = []
        # Two models run, so a third of the samples costs most of a pass over them all.
        self._most = max(len(self._data.first(_ALWAYS_AFFORDABLE)), len(self._data) // 3)
        self._positions = _count_positions(
            exact, [self._data[index].feeds for index in range(min(4, len(self._data)))]
        )

    def can_fit(self, layer: Layer) -> bool:
        if (position := self._exact.liveness.made_at(layer.output)) < 0:
            return False
        node = self._exact.nodes[position]
        # The groups of a ConvTranspose share their scales, so they cannot be fitted apart.
        return has_plain_weights(node) and (node.op_type == "Conv" or groups_of(node) == 1)

    def admit(self, start: int, plan: Plan) -> None:
        """Bring as many batches to the layer at `start` as it needs."""
        node, memory = self._exact.nodes[start], self._device.memory.activations
        needed = math.ceil(_columns_wanted(node) / max(1, self._positions[name_of(node.outputs[0])]))
        needed = min(self._most, max(_FEWEST_BATCHES, needed))
        # Catching up runs the whole prefix, which is not worth it for a few more.
        if needed < 1.25 * len(self._trails) or self._held() > memory / 2:
            return
        first = self._data[0].feeds
        exact = self._exact.cut(0, start, first)
        rounded = self._rounded.cut(0, start, first, partial(simulate, plan=plan))

        def catch_up(batches: list[Batch]) -> Iterator[_Trail]:
            feeds = [batch.feeds for batch in batches]
            return map(_Trail, exact.together(feeds), rounded.together(feeds), map(token_mask, feeds))

        missing = range(len(self._trails), needed)
        for trail in self._device.map_stacks(catch_up, missing, self._data.__getitem__):
            self._trails.append(trail)
            if self._held() > memory * 0.75:
                break

    def observe(self, start: int, stop: int, spec: Spec | None) -> tuple[Columns, Columns]:
        """Move the float model past the layer at `start`, and return columns to fit it on and to check it on."""
        node = self._exact.nodes[start]
        given, made = name_of(operand(node, 0)), name_of(node.outputs[0])
        step = self._exact.cut(start, stop, self._trails[0].exact, watch=[made])
        alive, wanted = self._exact.liveness.alive_at(stop), _columns_wanted(node)
        share = wanted / len(self._trails) / max(1, self._positions[made])

        def at_layer(index: int, after: Feeds) -> list[np.ndarray]:
            trail = self._trails[index]
            # Rows that may have swapped places would be fitted to each other's outputs.
            source = trail.exact if made in self._reordered else trail.rounded
            return [_real(node, each, trail.mask) for each in (source[given], after[made])]

        def sampled(index: int, inputs: np.ndarray, outputs: np.ndarray) -> Columns:
            count = math.ceil(share * positions_in(node, outputs))
            columns = sample_columns(node, inputs, outputs, count, np.random.default_rng([start, index]))
            return Columns(spec.fake_quantize(columns.patches), columns.outputs) if spec else columns

        def visit(indices: list[int]) -> Iterator[tuple[Feeds, Columns | None]]:
            results = step.together([self._trails[index].exact for index in indices])
            joined = _joined(zip(indices, map(at_layer, indices, results), strict=True))
            for index, after in zip(indices, results, strict=True):
                columns = sampled(index, *joined[index]) if index in joined else None
                yield {name: after[name] for name in alive}, columns

        each, checks = math.ceil(wanted / len(self._trails)), len(self._trails[1::_CHECK_EVERY])
        fitting, checking = (
            ColumnBuffer(self._device, node, each * count) for count in (len(self._trails) - checks, checks)
        )
        held = 0
        for index, (after, part) in enumerate(self._device.map_stacks(visit, range(len(self._trails)))):
            self._trails[index].exact = after
            if part:
                (checking if _is_for_checking(index) else fitting).add(part)
            if (held := held + 2 * bytes_in(after)) > self._device.memory.activations:
                break
        self._trails = self._trails[: index + 1]
        return fitting.columns(), checking.columns()

    def advance(self, start: int, stop: int, plan: Plan) -> None:
        """Move the quantized model past the layer at `start`, now that it is fitted."""
        step = self._rounded.cut(start, stop, self._trails[0].rounded, partial(simulate, plan=plan))
        results = self._device.map_stacks(step.together, (trail.rounded for trail in self._trails))
        for trail, after in zip(self._trails, results, strict=True):
            trail.rounded = after

    def _held(self) -> int:
        return sum(bytes_in(trail.exact) + bytes_in(trail.rounded) for trail in self._trails)


def _is_for_checking(index: int) -> bool:
    return index % _CHECK_EVERY == 1


def _joined(batches: Iterable[tuple[int, list[np.ndarray]]]) -> dict[int, list[np.ndarray]]:
    """A layer's inputs and outputs by batch. Those that can be sampled as one are joined, under the first's index."""
    groups: dict[Hashable, dict[int, list[np.ndarray]]] = defaultdict(dict)
    for index, (inputs, outputs) in batches:
        # Behind a plugin's NMS, the two models may not have the same rows.
        if len(inputs) == len(outputs):
            groups[_is_for_checking(index), inputs.shape[1:] or index][index] = [inputs, outputs]
    return {
        min(group): [
            np.concatenate(side) if side[1:] else side[0] for side in zip(*group.values(), strict=True)
        ]
        for group in groups.values()
    }


def _real(layer: ir.Node, array: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    rows = without_padding(array, mask) if channel_axis(layer) == -1 else array
    return rows if rows.ndim > 1 else array


def _count_positions(graph: Segments, batches: Sequence[Feeds]) -> dict[str, float]:
    """How many times each layer applies its weights to a batch, on average."""
    nodes = {name_of(node.outputs[0]): node for node in graph.nodes if has_plain_weights(node)}
    run, totals = graph.cut(0, len(graph.nodes), batches[0], watch=list(nodes)), dict.fromkeys(nodes, 0.0)
    for feeds in batches:
        made, mask = run(feeds), token_mask(feeds)
        for name, node in nodes.items():
            totals[name] += positions_in(node, _real(node, made[name], mask)) / len(batches)
    return totals


def _columns_wanted(node: ir.Node) -> int:
    groups, _, inputs, taps = read_matrix(node).shape
    features = inputs * taps
    wanted = min(max(32 * features, 2048), 8192)
    return max(
        256, min(wanted, (_PATCH_VALUES if groups == 1 else _PATCH_VALUES // 2) // (groups * features))
    )
