"""What to leave in float: the parts that save the most loss for the least speed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calib.graph.patterns.layers import Layer
from calib.quantize.plan.plan import Plan
from calib.quantize.steps.probe import Part
from calib.quantize.steps.step import Candidate, Context, Step, always

# By default, this share of the multiply-adds may be given up.
MOST_FLOAT = 1 / 3
# No part is taken for cheaper than this share of the engine's time, so that few are preferred to many.
_LEAST_PRICE = 0.005
# Even where the forecast says that float is as fast, a share of the multiply-adds uses up what may be given up.
_PRICE_OF_WORK = 0.5
_MOST_RANKED = 64
# Giving up a part changes the price of about so many on either side.
_NEIGHBOURS = 2
# All attention blocks together may add this share to the noise of the rest, which is a quarter of a dB.
_ATTENTION_SHARE = 0.06


def ranked(
    candidate: Candidate, context: Context, most_layers: int | None, most_share: float
) -> Iterator[Part]:
    """The parts to give up, in order, while they fit the limits. One layer is always left.

    Each is priced beside those before it, so one that adjoins them, and needs no new reformats, comes sooner.
    """
    target, costs = context.target, context.costs.of_rewritten(candidate.model)
    losses = {part: loss for part, loss in context.survey(candidate).items() if loss > 0 and part.names}
    total = sum(costs.macs.values()) or 1
    places = {name: place for place, part in enumerate(target.parts(candidate)) for name in part.names}
    order = sorted(list(losses)[:_MOST_RANKED], key=lambda part: places[part.names[0]])

    def given_up(plan: Plan) -> set[str]:
        return plan.float_layers.keys() - candidate.plan.float_layers.keys()

    def share(plan: Plan) -> float:
        return sum(costs.macs.get(name, 0) for name in given_up(plan)) / total

    def fits(plan: Plan) -> bool:
        is_few = most_layers is None or len(given_up(plan)) <= most_layers
        return is_few and share(plan) <= most_share and bool(plan.quantized_layers)

    def worth(part: Part) -> float:
        plan = target.without(current, [part]).plan
        time, work = max(costs.cost(plan) - cost, 0), share(plan) - share(current.plan)
        return losses[part] / (time + _PRICE_OF_WORK * work + _LEAST_PRICE)

    current, cost = candidate, costs.cost(candidate.plan)
    worths = {part: worth(part) for part in order}
    while order:
        place = order.index(best := max(order, key=worths.__getitem__))
        del order[place]
        if fits((fewer := target.without(current, [best])).plan):
            current, cost = fewer, costs.cost(fewer.plan)
            worths |= {part: worth(part) for part in order[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]}
            yield best


def _float_attention(candidate: Candidate, context: Context) -> Candidate:
    """Fused FP16 attention is nearly as fast as 8 bits, so only blocks that cost little stay quantized."""
    plan = candidate.plan
    blocks: dict[str, list[Layer]] = {}
    for layer in plan.quantized_layers:
        if layer.block:
            blocks.setdefault(layer.block, []).append(layer)
    if not blocks:
        return candidate
    prober = context.prober(candidate.model)
    edges = {name: [edge for layer in layers for edge in layer.inputs] for name, layers in blocks.items()}
    losses = dict(zip(blocks, prober.each_loss([plan.only(each) for each in edges.values()]), strict=True))
    rest = prober.loss(plan.only(set(plan.activations).difference(*edges.values())))
    order = sorted(blocks, key=losses.__getitem__)
    totals = np.cumsum([losses[name] for name in order])
    costly = [name for name, total in zip(order, totals, strict=True) if not total <= _ATTENTION_SHARE * rest]
    floats = [layer.name for name in costly for layer in blocks[name]]
    if not 0 < len(floats) < len(plan.quantized_layers):
        return candidate
    return replace(
        candidate, plan=plan.with_float_layers(floats, "its attention block loses too much in 8 bits")
    )


# Quantizing less can look worse only by chance.
FLOAT_ATTENTION = Step("float attention", _float_attention, always)
