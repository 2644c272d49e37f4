"""SmoothQuant: moves the differences between a tensor's channels into the weights that read it.

A channel is divided by peak**strength / weight**(1 - strength). The strength is searched for each tensor, by the noise
that it would leave in the outputs of its layers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.passes.scale_channels import folds_for, scale_channels
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.layers import Edge, find_layers, reshaped_from
from calib.graph.queries import name_of, operand
from calib.graph.weights import channel_axis, has_plain_weights, read_matrix
from calib.quantize.plan.plan import Plan, node_of
from calib.quantize.plan.spec import Spec
from calib.quantize.plan.speed import Costs
from calib.quantize.steps.gptq import WEIGHT_NOISE_LEFT, as_if_fitted
from calib.quantize.steps.measuring import ChannelStats, measure_channels
from calib.quantize.steps.step import Candidate, Context, Step, Trial

_SAMPLES = 128
_SAMPLES_TO_COMPARE = 24
_STRENGTHS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
# No channel's peak is taken for less than this quantile of them all, since a quiet channel may yet be loud.
_FLOORS = (0, 0.25, 0.5, 0.75)
_MOST_GAIN = 256
# A smoothing that leaves more of a layer's noise than this is not worth its risk.
_WORTHWHILE = 0.85
# A Mul before a convolution may cost a fusion. Those that gain least for their time are left out while together they
# would remove this share of the noise, and so is any that removes less of the noise than it adds of the time.
_FORGONE = 0.15


@dataclass(frozen=True)
class _Smoothing:
    """Gains for the input of `layers`, the range that then fits it, and their noise over their signal."""

    layers: Sequence[str]
    gains: np.ndarray
    range: float
    before: float
    after: float


def _smooth(candidate: Candidate, context: Context) -> Candidate:
    model, plan = candidate.model, candidate.plan
    readers = _readers(model, plan)
    if not readers:
        return candidate
    values = {
        name_of(block.output): name_of(reshaped_from(block.operands[3])[-1])
        for block in find_attention(model.ir.graph)
    }
    axes = {name: channel_axis(nodes[0]) for name, nodes in readers.items()}
    stats = measure_channels(
        context.device,
        model,
        {values[name]: -1 for name in axes if name in values} | axes,
        context.data.first(_SAMPLES),
    )
    searched = context.device.map(
        lambda name: _search(readers[name], stats[name], plan.specs[Edge.into(readers[name][0], 0)]), readers
    )
    found = _worthwhile(readers, dict(zip(readers, searched, strict=True)), context.costs)
    if not found:
        return candidate

    edited = model.with_graph(model.copy_ir())
    editor, specs = Editor(edited.ir.graph), {}
    blocks = {block.output: block for block in find_attention(edited.ir.graph)}
    attended = {output: block.operands[3] for output, block in blocks.items()}
    for name, each in found.items():
        nodes = [node_of(edited, layer) for layer in each.layers]
        format = plan.specs[Edge(each.layers[0], 0)].format
        if (
            (block := blocks.get(operand(nodes[0], 0)))
            and Edge.into(block.mix, 1) in plan.specs
            and folds_for(nodes, attended)
        ):
            peak = (stats[values[name]].peaks.max(0) * each.gains).max()
            specs[Edge.into(block.mix, 1)] = Spec.for_range(format, float(peak))
        scale_channels(editor, nodes, each.gains, attended)
        specs |= dict.fromkeys((Edge(layer, 0) for layer in each.layers), Spec.for_range(format, each.range))
    smoothed = model.with_graph(edited.ir)
    return Candidate(smoothed, _placed_again(smoothed, plan.with_specs(specs)).with_weights_of(smoothed))


def _readers(model: Model, plan: Plan) -> dict[str, list[ir.Node]]:
    """For each tensor, the quantized layers that could undo its gains."""
    readers: dict[str, list[ir.Node]] = {}
    for layer in plan.quantized_layers:
        node = node_of(model, layer.output)
        if (
            has_plain_weights(node)
            and plan.specs[layer.inputs[0]].format.is_uniform
            and layer.output not in model.blocked
        ):
            nodes = readers.setdefault(name_of(operand(node, 0)), [])
            nodes += [node] if not nodes or channel_axis(nodes[0]) == channel_axis(node) else []
    return readers


def _search(nodes: Sequence[ir.Node], stats: ChannelStats, spec: Spec) -> _Smoothing:
    matrices = [read_matrix(node) for node in nodes]
    weight_peaks = [np.abs(matrix).max(3) for matrix in matrices]
    # How much a unit of noise in each channel harms each layer, as a share of that layer's signal.
    harms = [np.einsum("goik,goik->gi", matrix, matrix).ravel().astype(np.float64) for matrix in matrices]
    signals = [harm @ stats.energies or 1 for harm in harms]
    harm = np.sum([each / signal for each, signal in zip(harms, signals, strict=True)], axis=0)
    loudest = np.sort(stats.peaks, 0)[-2:]
    second, highest = loudest[0], loudest[-1]  # With one batch, they are the same.
    levels = spec.format.largest

    def noise(gains: np.ndarray, range_: float, clipped: np.ndarray) -> float:
        rounding = np.minimum((range_ / levels / gains) ** 2 / 12 * stats.positions, stats.energies)
        total = harm @ (rounding + clipped)
        for matrix, peaks, signal in zip(matrices, weight_peaks, signals, strict=True):
            grouped = gains.reshape(len(matrix), 1, -1)
            steps = (peaks / grouped).max(2) / levels
            inputs = (stats.energies * gains**2).reshape(len(matrix), -1).sum(1) * matrix.shape[3]
            total += WEIGHT_NOISE_LEFT * (steps**2 / 12).sum(1) @ inputs / signal
        return float(total)

    def noise_on_new_samples(gains: np.ndarray) -> float:
        """Had each channel's loudest sample been left out, it would have been clipped by this much."""
        range_ = float((second * gains).max())
        return noise(gains, range_, np.maximum(highest - range_ / gains, 0) ** 2)

    names = [name_of(node.outputs[0]) for node in nodes]
    before = noise(
        np.ones(len(harm), np.float32), spec.range, (np.maximum(stats.peaks - spec.range, 0) ** 2).sum(0)
    )
    if not (np.isfinite(highest).all() and second.any() and before > 0):
        return _Smoothing(names, np.ones(len(harm)), spec.range, 0, 0)
    weights = np.max([each.max(1).ravel() for each in weight_peaks], 0)
    noises = {
        (strength, floor): noise_on_new_samples(_gains(second, weights, strength, floor))
        for strength in _STRENGTHS
        for floor in _FLOORS
    }
    best = min(noises, key=noises.__getitem__)
    gains = _gains(highest, weights, *best)
    return _Smoothing(names, gains, float((highest * gains).max()), before, noises[best])


def _gains(peaks: np.ndarray, weights: np.ndarray, strength: float, floor: float) -> np.ndarray:
    """They centre on 1, so that neither the tensor nor the weights leave the range of float16."""
    peaks = np.maximum(peaks, max(np.quantile(peaks, floor), peaks.max() / _MOST_GAIN**2))
    weights = np.maximum(weights, weights.max() / _MOST_GAIN**2 or 1)
    gains = weights ** (1 - strength) / peaks**strength
    return np.clip(gains / np.median(gains), 1 / _MOST_GAIN, _MOST_GAIN).astype(np.float32)


def _worthwhile(
    readers: Mapping[str, Sequence[ir.Node]], found: Mapping[str, _Smoothing], costs: Costs
) -> dict[str, _Smoothing]:
    """Before a MatMul a Mul joins the pointwise kernel that is there anyway, so only convolutions must earn theirs."""
    chosen = {name: each for name, each in found.items() if each.after < _WORTHWHILE * each.before}
    left = sum(each.after if name in chosen else each.before for name, each in found.items())
    costly = [
        name for name in chosen if channel_axis(readers[name][0]) == 1 and not folds_for(readers[name], {})
    ]
    forgone = 0.0
    gains = {name: (found[name].before - found[name].after) / (left or 1) for name in costly}
    for name in sorted(costly, key=lambda name: gains[name] / costs.of_multiplying(name)):
        if (forgone := forgone + gains[name]) <= _FORGONE or gains[name] < costs.of_multiplying(name):
            del chosen[name]
    return chosen


def _placed_again(model: Model, plan: Plan) -> Plan:
    """A new Mul parts a layer from the pools before it, and an attention block from the Q/DQ pair that it needs."""
    companions = {layer.name: layer.companions for layer in find_layers(model.ir.graph)}
    layers = tuple(replace(layer, companions=companions.get(layer.name, ())) for layer in plan.layers)
    parted = {
        layer.block for layer in layers if layer.block and not plan.specs.keys() >= set(layer.companions)
    }
    floats = [layer.name for layer in layers if layer.block in parted]
    return replace(plan, layers=layers).with_float_layers(
        floats, "its attention block's output needs smoothing"
    )


def _helps_once_fitted(new: Trial, old: Trial, context: Context) -> bool:
    """Smoothing moves noise into the weights, where fitting will remove most of it."""

    def once_fitted(trial: Trial) -> Trial:
        candidate = replace(trial.candidate, plan=as_if_fitted(trial.candidate.plan))
        return replace(trial, score=context.score(candidate, _SAMPLES_TO_COMPARE))

    return new.beats(old) or once_fitted(new).beats(once_fitted(old))


SMOOTHING = Step("smoothing", _smooth, _helps_once_fitted, fewest_samples=4)
