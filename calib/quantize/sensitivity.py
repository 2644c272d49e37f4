"""Which layers cost the most when they are quantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from calib.data.batch_stream import DataLike
from calib.data.batching import Batch
from calib.data.model_and_data import model_and_dataset
from calib.errors import CalibError
from calib.graph.inputs import Feeds
from calib.graph.load import ModelLike
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.fusion import fused_chains
from calib.graph.patterns.layers import Edge, Layer, edges_from
from calib.graph.plugins import Plugins
from calib.graph.queries import constant
from calib.judge.noise import decibels, energy
from calib.judge.panel import Panel
from calib.judge.rules import Decode, Rules, labelled
from calib.quantize.plan.plan import value_at
from calib.quantize.plan.speed import Costs
from calib.quantize.samples import draw
from calib.quantize.scorer import Scorer
from calib.quantize.simulation import Quantized, planned
from calib.quantize.steps.probe import Prober
from calib.runtime.batches import Batches
from calib.runtime.choice import Workload, choose_device
from calib.runtime.device import Device
from calib.runtime.resources import quick_collections, within_threads
from calib.text import counted, notebook_html

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["layer", "op", "weights_sqnr_db", "activations_sqnr_db", "macs"]


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The SQNR of the outputs with one layer's weights, or its inputs, quantized and all else in float."""

    samples: int
    _rows: Sequence[tuple[str, str, float, float, int]] = field(repr=False)

    def to_frame(self) -> "pd.DataFrame":
        """Returns one row per quantized layer, the most sensitive first. `macs` is its multiply-adds per sample."""
        import pandas as pd

        return pd.DataFrame(self._rows, columns=COLUMNS)

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def _repr_html_(self) -> str:
        return notebook_html(self._title(), self.to_frame())

    def _title(self) -> str:
        return f"Sensitivity of {counted(len(self._rows), 'layer')}, on {counted(self.samples, 'sample')}"


@within_threads
@quick_collections()
def sensitivity(
    model: ModelLike,
    table: Quantized,
    data: DataLike,
    *,
    samples: int = 16,
    simulate: str = "cache",
    task: str = "auto",
    decode: Decode | None = None,
    plugins: Plugins = (),
    device: str | Device = "auto",
    threads: int | None = None,
    memory: int | None = None,
) -> Sensitivity:
    """Quantize each layer alone, and measure what that does to the outputs.

    Args:
        model: The float model.
        table: Its table, or its Q/DQ model.
        data: Where the samples are drawn from.
        samples: How many to draw.
        simulate, task, decode, plugins, device, threads, memory: As for `evaluate`.

    Returns:
        A `Sensitivity`, whose `to_frame()` ranks the layers.

    Example:
        images = calib.BatchStream("images/", preprocess="imagenet")
        calib.sensitivity("model.onnx", "model.cache", images).to_frame().head()
    """
    if samples < 1:
        raise CalibError(f"samples is {samples}. Give 1 or more.")
    loaded, dataset = model_and_dataset(model, data, plugins)
    dataset, rules = labelled(loaded, dataset, None, Rules(task=task, decode=decode))
    # Each layer has two probes, and a probe runs half of the model on average.
    passes = sum(has_trait(node, Trait.LAYER) for node in loaded.ir.graph)
    chosen = choose_device(device, threads, memory, Workload(loaded, dataset, passes, samples))
    drawn = islice(dataset.samples(), samples) if dataset.count is None else draw(dataset.samples(), samples)
    batches = Batches(chosen, loaded, dataset, drawn, chosen.memory.samples)
    panel = Scorer(chosen, loaded, batches, rules).panel
    quantized, plan, mode = planned(loaded, table, simulate)
    # Another tool may have renamed the inner tensors.
    has_inner = panel.inner and all(name in quantized.values for name in panel.inner)
    prober = Prober(chosen, quantized, _Noise(panel, panel.inner if has_inner else panel.outputs), batches)

    layers, chains = plan.quantized_layers, fused_chains(quantized.ir.graph)

    def activations(layer: Layer) -> list[Edge]:
        """A cache rounds what the layer writes too, and each tensor for all of its readers."""
        edges = [*layer.inputs, *layer.companions]
        values = [*(value_at(quantized, edge) for edge in edges), quantized.values[chains[layer.output][-1]]]
        return [edge for value in values for edge in edges_from(value)] if mode == "cache" else edges

    def is_on_grid(edge: Edge) -> bool:
        """A tuned model's weights are rounded already, so what that cost can no longer be measured."""
        weights = constant(value_at(quantized, edge)).astype(np.float32)
        return mode == "qdq" and np.allclose(plan.specs[edge].fake_quantize(weights), weights, 2e-3, 0)

    losses = prober.each_loss(
        [plan.only(part) for each in layers for part in ([each.weights], activations(each))]
    )
    macs = Costs(quantized, batches[0].feeds).macs
    costs = sorted(zip(layers, losses[::2], losses[1::2], strict=True), key=lambda cost: -cost[1] - cost[2])
    rows = [
        (
            layer.name,
            layer.op,
            decibels(weights) if layer.weights and not is_on_grid(layer.weights) else math.nan,
            decibels(inputs),
            macs[layer.name],
        )
        for layer, weights, inputs in costs
    ]
    return Sensitivity(sum(len(batch.samples) for batch in prober.batches), rows)


@dataclass(frozen=True)
class _Noise:
    """Plain noise and signal, where the panel's own loss is in units of what each judge can bear."""

    panel: Panel
    tensors: Sequence[str]

    def energies(self, batch: Batch, fp32: Feeds, quantized: Feeds) -> np.ndarray:
        total = np.zeros((len(self.tensors), 2))
        for pair in self.panel.pairs(batch, fp32, quantized):
            for row, name in zip(total, self.tensors, strict=True):
                exact, rounded = (each.astype(np.float64) for each in pair.both(name))
                if self.panel.task == "classify":  # A softmax ignores what is added to all logits.
                    exact, rounded = exact - exact.mean(), rounded - rounded.mean()
                row += energy(rounded - exact), energy(exact)
        return total
