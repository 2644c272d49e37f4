"""Gives a detector its confidence back, by moving the biases of its last layers.

Nearly all anchors are background, so what is fitted to a layer's whole output underrates the few that see something.
That hardly changes their order, and so mAP, but it loses detections at the threshold that a detector is deployed with.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calib.graph.edits import Editor
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.fusion import epilogue
from calib.graph.patterns.head import after_layers
from calib.graph.queries import name_of
from calib.graph.weights import bias_slot, channel_axis, has_plain_weights, read_bias, write_bias
from calib.quantize.plan.plan import node_of
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.steps.step import Candidate, Context, Step, does_no_harm

_SAMPLES = 64
# The logits of scores of 0.002 and 0.1. A channel holds scores if most of its values are background, below the first.
_BACKGROUND, _SEEN = -6.0, -2.2
_FEWEST_SEEN = 16


def restore_scores(candidate: Candidate, context: Context) -> Candidate:
    """The highest logits are matched by rank. Matching each to its own anchor's would invent detections."""
    original = context.target.model
    if not (layers := _last_layers(candidate.model) if context.scorer.panel.inner else {}):
        return candidate
    fp32 = _highest(original, layers, context)
    quantized = _highest(simulated(candidate.model, candidate.plan), layers, context)
    edited = candidate.model.with_graph(candidate.model.copy_ir())
    editor, is_moved = Editor(edited.ir.graph), False
    for name, (channels, logits) in fp32.items():
        wanted, found = (
            np.sort(np.concatenate([np.zeros(0), *(each[at] for at in channels)]))[::-1]
            for each in (logits, quantized[name][1])
        )
        if _FEWEST_SEEN <= (seen := int((wanted > _SEEN).sum())) <= len(found):
            node = node_of(edited, name_of(layers[name].outputs[0]))
            bias = np.array(read_bias(node))
            bias[channels] += np.mean(wanted[:seen] - found[:seen])
            write_bias(editor, node, bias)
            is_moved = True
    return replace(candidate, model=edited.with_graph(edited.ir), is_fitted=True) if is_moved else candidate


def _last_layers(model: Model) -> dict[str, ir.Node]:
    """The layers on which no other depends, under the name of their output with its bias."""
    tail, found = set(after_layers(model.ir.graph)), {}
    for node in model.ir.graph:
        if has_trait(node, Trait.LAYER) and node not in tail and has_plain_weights(node) and bias_slot(node):
            output = epilogue(node)[node.op_type == "MatMul"]
            if tail.issuperset(output.consumers()):
                found[name_of(output)] = node
    return found


def _highest(
    model: Model, layers: dict[str, ir.Node], context: Context
) -> dict[str, tuple[list[int], list[np.ndarray]]]:
    """For each layer, the channels that hold scores, and each channel's logits above the background."""
    run, data = context.device.runner(model, list(layers)), context.data.first(_SAMPLES)
    rows: dict[str, list[list[np.ndarray]]] = {name: [] for name in layers}
    positions = dict.fromkeys(layers, 0)
    passes = context.device.map_stacks(run.together, range(len(data)), lambda index: data[index].feeds)
    for tensors in passes:
        for name, node in layers.items():
            channels = np.moveaxis(tensors[name], channel_axis(node), 0)
            rows[name].append([each[each > _BACKGROUND] for each in channels])
            positions[name] += channels[0].size
    found = {}
    for name in layers:
        logits = [np.concatenate(each) for each in zip(*rows[name], strict=True)]
        found[name] = [at for at, each in enumerate(logits) if len(each) < positions[name] / 2], logits
    return found


def _unless_fitted(candidate: Candidate, context: Context) -> Candidate:
    """The steps that fit weights restore the scores themselves."""
    return candidate if candidate.is_fitted else restore_scores(candidate, context)


SCORES = Step("scores", _unless_fitted, does_no_harm, fewest_samples=8)
