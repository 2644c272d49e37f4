"""Which layers cost the most when they are quantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from calib.data.batch_stream import BatchStream
from calib.data.batching import Batch
from calib.data.model_and_data import model_and_stream
from calib.data.sources import Data
from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.cost import multiply_add_count, sized_by
from calib.graph.load import ModelLike
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.patterns.layers import Layer
from calib.graph.plugins import Plugins
from calib.graph.queries import name_of
from calib.judge.detection.layout import Decode
from calib.judge.noise import decibels
from calib.judge.rules import Rules, labelled
from calib.quantize.plan.placement import place
from calib.quantize.plan.plan import node_of
from calib.quantize.prepare import prepare, require_fit
from calib.quantize.reference import Reference
from calib.quantize.steps.probe import Prober
from calib.quantize.steps.validation import Validation
from calib.runtime.blas import within_threads
from calib.runtime.choice import choose_device
from calib.runtime.dataset import Dataset, shuffled
from calib.runtime.device import Device
from calib.runtime.resources import quick_collections
from calib.runtime.workload import Workload
from calib.table.table import Table, as_table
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
    table: Table | PathLike,
    data: BatchStream | Data,
    *,
    samples: int = 16,
    task: str = "auto",
    decode: Decode | None = None,
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
) -> Sensitivity:
    """Quantize each layer alone, as `export` would, and measure what that does to the outputs.

    Args:
        model: The float model.
        table: Its table, or a Q/DQ model whose activation scales are to be used.
        data: Where the samples are drawn from.
        samples: How many to draw.
        task, decode, plugins, device, threads, memory: As for `evaluate`.

    Returns:
        A `Sensitivity`, whose `to_frame()` ranks the layers.

    Example:
        images = calib.BatchStream("images/", preprocess="imagenet")
        calib.sensitivity("model.onnx", "model.cache", images).to_frame().head()
    """
    if samples < 1:
        raise CalibError(f"samples is {samples}. Give 1 or more.")
    (loaded, stream), table = model_and_stream(model, data, plugins), as_table(table)
    stream, rules = labelled(loaded, stream, None, Rules(task=task, decode=decode))
    # Each layer has two probes, and a probe runs half of the model on average.
    passes = sum(has_trait(node, Trait.LAYER) for node in loaded.ir.graph)
    chosen = choose_device(device, threads, memory, Workload(loaded, stream, passes, samples))
    drawn = islice(stream.samples() if stream.count is None else shuffled(list(stream.samples())), samples)
    batches = Dataset(chosen, loaded, stream, drawn, chosen.memory.samples)
    prepared = prepare(Reference(loaded, [batches[0].feeds]))
    require_fit(prepared.model, table)
    plan = place(prepared.model, prepared.layers, table)
    layers = plan.quantized_layers

    prober = Prober(prepared.model, Validation(chosen, loaded, batches, rules).sqnr, batches)
    parts = [part for layer in layers for part in ([layer.weights], [*layer.inputs, *layer.companions])]
    losses = prober.each_loss([plan.only(part) for part in parts])
    macs = count_macs(chosen, prepared.model, layers, batches[0])
    costs = sorted(zip(layers, losses[::2], losses[1::2], strict=True), key=lambda cost: -cost[1] - cost[2])
    rows = [
        (
            layer.name,
            layer.op,
            decibels(weights) if layer.weights else math.nan,
            decibels(inputs),
            macs[layer.name],
        )
        for layer, weights, inputs in costs
    ]
    return Sensitivity(sum(len(batch.samples) for batch in prober.batches), rows)


def count_macs(device: Device, model: Model, layers: Sequence[Layer], batch: Batch) -> dict[str, int]:
    """Each layer's multiply-adds per sample, at the sizes that `batch` gives. One behind a plugin has none."""
    nodes = {
        layer.name: node_of(model, layer.output)
        for layer in layers
        if (layer.inputs or layer.block) and layer.output not in model.blocked
    }
    values = [value for node in nodes.values() for value in sized_by(node)]
    shapes = {
        name_of(value): value.const_value.shape.numpy() for value in values if value.const_value is not None
    }
    watched = list({name_of(value) for value in values} - shapes.keys())
    shapes |= {
        name: array.shape for name, array in device.runner(model, watched, resident=True)(batch.feeds).items()
    }
    macs = dict.fromkeys((layer.name for layer in layers), 0)
    for name, node in nodes.items():
        macs[name] = (
            multiply_add_count(node, *(shapes[name_of(each)] for each in sized_by(node))) // batch.size
        )
    return macs
