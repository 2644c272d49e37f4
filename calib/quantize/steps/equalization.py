"""Cross-layer equalization: rescales channels so that each fills its tensor's range, and has the next layers undo it.

A tensor has one scale, so a weak channel beside a strong one gets few of the 255 levels. Weights have a scale
a channel, so the layer that makes the tensor can amplify the weak ones for free.
"""

from collections.abc import Collection, Mapping

import numpy as np

from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.patterns.channels import Channels, find_channels
from calib.graph.queries import name_of
from calib.graph.weights import read_bias, scale_inputs, scale_outputs, write_bias
from calib.quantize.plan.plan import value_at
from calib.quantize.steps.measuring import measure_channels
from calib.quantize.steps.probe import PROBE_SAMPLES, Prober
from calib.quantize.steps.step import Candidate, Context, Step, always

# With fewer, a seldom active channel passes for a weak one, and is amplified until it clips.
_SAMPLES = 256
_SAMPLES_TO_COMPARE = 24
# The weights pay for what the activations gain, so no more than this share of their noise may be left.
_WORTHWHILE = 0.9
_MOST_GAIN = 32.0
# What a channel gains, its weights in the next layer lose beside their neighbours', so it takes a little less.
_SHARE_OF_ROOM = 0.9


def _equalize(candidate: Candidate, context: Context) -> Candidate:
    """The ranges stay as they are. It proposes only what other samples have shown to help."""
    model, plan = candidate.model, candidate.plan
    ranges = {
        name_of(value_at(model, edge)): spec.range
        for edge, spec in plan.activations.items()
        if spec.format.is_uniform
    }
    watched = [
        name
        for channels in find_channels(model.ir.graph)
        if not ranges.keys().isdisjoint(channels.tensors) and model.blocked.isdisjoint(channels.tensors)
        for name in channels.tensors
        if name in ranges or name in channels.ceilings
    ]
    if not watched:
        return candidate
    stats = measure_channels(context.device, model, dict.fromkeys(watched, 1), context.data.first(_SAMPLES))
    halves = {
        name: np.array([each.peaks[half::2].max(0, initial=0) for half in (0, 1)])
        for name, each in stats.items()
    }
    ranges = {name: ranges[name] for name in watched if name in ranges}
    helped = _tensors_helped(candidate, equalized(model, ranges, halves, cautious=False), ranges, context)
    if not helped:
        return candidate

    def loss(each: Model) -> float:
        """Of the activations alone: before they are fitted, the weights' noise is large and mostly luck."""
        score = context.score(Candidate(each, plan.only(plan.activations)), _SAMPLES_TO_COMPARE)
        return float(score.losses.sum())

    ranges = {name: ranges[name] for name in helped}
    best = min((equalized(model, ranges, halves, cautious=each) for each in (True, False)), key=loss)
    return Candidate(best, plan.with_weights_of(best))


def _tensors_helped(
    candidate: Candidate, equal: Model, tensors: Collection[str], context: Context
) -> list[str]:
    """Each stretch is probed by itself, since one that is harmed can outweigh all that gain."""
    model, plan = candidate.model, candidate.plan
    carried = {edge: name_of(value_at(model, edge)) for edge in plan.activations}
    stretches = [
        names
        for each in find_channels(model.ir.graph)
        if (names := [name for name in each.tensors if name in tensors])
    ]
    plans = [plan.only(edge for edge in carried if carried[edge] in names) for names in stretches]
    # The extreme samples come first. They set the channels' peaks, so they could not show any clipping.
    batches = [context.choosing[index] for index in range(len(context.choosing))[-PROBE_SAMPLES:]]

    def losses(each: Model) -> list[float]:
        context.tidy()
        return Prober(context.device, each, context.scorer.panel, batches).each_loss(plans)

    return [
        name
        for names, old, new in zip(stretches, losses(model), losses(equal), strict=True)
        if new < _WORTHWHILE * old
        for name in names
    ]


def equalized(
    model: Model, ranges: Mapping[str, float], peaks: Mapping[str, np.ndarray], *, cautious: bool
) -> Model:
    """A copy of `model` whose channels fit `ranges`. `peaks` are the channels' over each half of the samples."""
    edited = model.copy_ir()
    editor = Editor(edited.graph)
    for channels in find_channels(edited.graph):
        if quantized := {name: ranges[name] for name in channels.tensors if name in ranges}:
            gains = _gains(channels, channels.ceilings | quantized, peaks, cautious)
            for source in channels.sources:
                write_bias(editor, source, read_bias(source) * gains)
                scale_outputs(editor, source, gains)
            for sink in channels.sinks:
                scale_inputs(editor, sink, 1 / gains)
    return model.with_graph(edited)


def _gains(
    channels: Channels, ranges: Mapping[str, float], peaks: Mapping[str, np.ndarray], cautious: bool
) -> np.ndarray:
    seen = np.max([peaks[name].max(0) / limit for name, limit in ranges.items()], axis=0)
    expected = np.max([_reach(peaks[name], cautious) / limit for name, limit in ranges.items()], axis=0)
    live = np.isfinite(expected) & (seen > 0)
    gains = np.ones(len(seen))
    gains[live] = np.maximum(1 / expected[live], 1) ** _SHARE_OF_ROOM / np.maximum(seen[live], 1)
    # Under a Clip, a weakened channel would escape the bound. An amplified one meets it only beyond its reach.
    return np.clip(gains, 1 if channels.ceilings else 1 / _MOST_GAIN, _MOST_GAIN).astype(np.float32)


def _reach(halves: np.ndarray, cautious: bool) -> np.ndarray:
    """How high each channel may go on new samples, judging by how far the two halves of these disagree."""
    high, low = halves.max(0), halves.min(0)
    both = (low > 0) & np.isfinite(high)
    ratios = np.divide(high, low, out=np.full(len(high), _MOST_GAIN), where=both)
    usual = np.quantile(ratios[both], 0.95) if both.any() else _MOST_GAIN
    # Caution also distrusts each channel that is seldom active, whose peak the samples have hardly met.
    return high * (1.5 * np.maximum(usual, np.minimum(ratios, _MOST_GAIN) ** 2) if cautious else usual)


EQUALIZATION = Step("equalization", _equalize, always, fewest_samples=16)
