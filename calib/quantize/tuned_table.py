"""The table that `tune` gives beside its Q/DQ model, for the user's own float model."""

from collections.abc import Mapping
from dataclasses import replace

from calib.audit.rules.head import check_head
from calib.errors import notify
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.fusion import fused_chains
from calib.graph.patterns.head import after_layers, head_of
from calib.graph.patterns.layers import find_layers, is_transformer
from calib.graph.queries import name_of, writes
from calib.quantize.measured_table import moved_ranges
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.exclusions import Exclusions
from calib.quantize.plan.placement import lines_for
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.write_qdq import simulated
from calib.quantize.prepare import Prepared
from calib.quantize.steps.algorithm import Context
from calib.quantize.steps.validation import Score
from calib.stats.concerns import concerns
from calib.stats.statistics import Statistics
from calib.table.table import Table

_NOTICEABLE_DB = 0.1


def tuned_table(
    prepared: Prepared,
    start: Table,
    plan: Plan,
    exclusions: Exclusions,
    statistics: Statistics,
    context: Context,
) -> tuple[Table, Score]:
    """The best that `start` leads to, and its score as a cache. It leaves in float what `plan` does, where it can."""
    model = prepared.model
    # Without the padding, an attention mask is all zero.
    masks = {each.tensor for each in concerns(statistics) if each.rule in ("mask", "all-zero")}
    masks |= {
        block.softmax.inputs[0].name for block in find_attention(model.ir.graph) if block.softmax.inputs[0]
    }
    # A table keeps a layer in float by having no line for its input, which it can if no quantized layer reads that.
    lines = {
        layer.name: {name for edge in layer.inputs for name in lines_for(model, edge)}
        for layer in prepared.layers
    }
    floats = [layer.name for layer in plan.layers if layer.name in plan.float_layers and not layer.obstacle]
    needed = set().union(*(lines[layer.name] for layer in plan.quantized_layers))
    dropped = (
        masks.union(head_of(model.ir.graph), exclusions.tensors, *(lines[name] for name in floats)) - needed
    )
    scales = {name: scale for name, scale in start.items() if name not in dropped}

    def as_cache(lines: Mapping[str, float]) -> Plan:
        return place_as_cache(model, find_layers(model.ir.graph), lines)

    def scored(lines: Mapping[str, float]) -> tuple[Table, Score]:
        return Table(lines), context.validation.score(simulated(model, as_cache(lines)))

    table, score = scored(scales)
    # No cache serves a transformer, so it is not worth a search.
    if is_transformer(plan.layers):
        return table, score
    if moved := moved_ranges(model, as_cache(scales), replace(context, histograms=statistics.histograms)):
        other, other_score = scored(scales | moved)
        table, score = (other, other_score) if other_score.beats(score) else (table, score)
    if decoding := _decoding(model) & scales.keys():
        shorter, shorter_score = scored(
            {name: scale for name, scale in table.items() if name not in decoding}
        )
        if shorter_score.sqnr_db > score.sqnr_db + _NOTICEABLE_DB or any(check_head(table, model)):
            notify(
                "The tensors after the last layers are left out of the table, because INT8 is too coarse for them."
            )
            return shorter, shorter_score
    return table, score


def _decoding(model: Model) -> set[str]:
    """What is computed after the last layers have written their results."""
    graph, chains = model.ir.graph, fused_chains(model.ir.graph)
    fused = {
        name for node in graph if has_trait(node, Trait.LAYER) for name in chains[name_of(node.outputs[0])]
    }
    return {name_of(value) for node in after_layers(graph) for value in writes(node)} - fused
