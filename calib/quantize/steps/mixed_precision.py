"""Leaves in float the layers and attention blocks that cost the most when they are quantized."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calib.graph.patterns.layers import Layer
from calib.quantize.plan.plan import SENSITIVE
from calib.quantize.steps.algorithm import Candidate, Context
from calib.quantize.steps.gptq import as_if_fitted

# All attention blocks together may add this share to the noise of the rest, which is a quarter of a dB.
_ATTENTION_SHARE = 0.06
_SAMPLES_TO_SHORTLIST, _SAMPLES_TO_RANK = 3, 16


def float_attention(candidate: Candidate, context: Context) -> Candidate:
    """Fused FP16 attention is nearly as fast as 8 bits, so only blocks that cost little stay quantized."""
    plan = candidate.plan
    blocks: dict[str, list[Layer]] = {}
    for layer in plan.quantized_layers:
        if layer.block:
            blocks.setdefault(layer.block, []).append(layer)
    if not blocks:
        return candidate
    prober = context.prober(candidate)
    edges = {name: [edge for layer in layers for edge in layer.inputs] for name, layers in blocks.items()}
    losses = dict(zip(blocks, prober.each_loss([plan.only(each) for each in edges.values()]), strict=True))
    rest = prober.loss(plan.only(set(plan.activations).difference(*edges.values())))
    ranked = sorted(blocks, key=losses.__getitem__)
    totals = np.cumsum([losses[name] for name in ranked])
    costly = [
        name for name, total in zip(ranked, totals, strict=True) if not total <= _ATTENTION_SHARE * rest
    ]
    floats = [layer.name for name in costly for layer in blocks[name]]
    if not 0 < len(floats) < len(plan.quantized_layers):
        return candidate
    return replace(
        candidate, plan=plan.with_float_layers(floats, "its attention block loses too much in 8 bits")
    )


def float_layers(candidate: Candidate, _: Context, names: Sequence[str]) -> Candidate:
    return replace(candidate, plan=candidate.plan.with_float_layers(names, SENSITIVE)) if names else candidate


def most_sensitive(candidate: Candidate, context: Context, count: int) -> list[str]:
    """Up to `count` layers, the costliest first. Attention blocks are not among them, and one layer is always left."""
    plan = candidate.plan
    layers = [layer for layer in plan.quantized_layers if not layer.block]
    # Fitting will remove most of the weights' noise, so they are probed with what it would leave.
    fitted = as_if_fitted(plan)

    def losses_of(layers: Sequence[Layer], samples: int) -> dict[Layer, float]:
        prober = context.prober(candidate, samples)
        return dict(zip(layers, prober.each_loss([fitted.only(each.edges) for each in layers]), strict=True))

    rough = losses_of(layers, _SAMPLES_TO_SHORTLIST)
    front = sorted(layers, key=rough.__getitem__, reverse=True)[: 2 * count + 2]
    losses = {layer.name: loss for layer, loss in losses_of(front, _SAMPLES_TO_RANK).items()}
    ranked = sorted((name for name in losses if losses[name] > 0), key=losses.__getitem__, reverse=True)
    return ranked[: min(count, len(layers) - 1)]
