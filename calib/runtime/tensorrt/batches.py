"""A dataset's samples in the batches that TensorRT reads: all of one shape, and all full."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from calib.data.batching import decoded, grouped, stacked
from calib.data.dataset import Dataset
from calib.data.feeder import Decoded
from calib.errors import CalibError, did_you_mean, warn
from calib.graph.inputs import Feeds, InputSpec, fixed_batch, shape_text
from calib.text import some


def full_batches(dataset: Dataset, names: Sequence[str]) -> Generator[Feeds, None, None]:
    """Batches of the inputs `names`, of the model's own batch size if it has one.

    TensorRT reads a whole batch whatever it is given, so a short one repeats its samples: zeros or
    the previous batch's leftovers would be counted as data.
    """
    inputs = dataset.feeder.inputs
    rows = decoded(dataset.samples(one_shape=True), dataset.feeder, dataset.on_bad_sample)
    head, first = list(islice(rows, 1)), None
    size = dataset.pass_size if fixed_batch(inputs) else dataset.batch_size
    if head and not head[0].is_one_row:  # A whole input, such as [3, H, W], has no batch axis to fill.
        size = 1
    for group in grouped((_as_asked(row, names, has_model=bool(inputs)) for row in chain(head, rows)), size):
        first = first or group[0]
        for row in group:
            _check_same_shape(row.feeds, first.feeds, dataset.source.name)
        batch = stacked(group, size).feeds
        if not inputs and first is group[0]:
            shapes = ", ".join(f"'{name}' as {shape_text(a.shape)} {a.dtype}" for name, a in batch.items())
            warn(
                f"TensorRT gets {shapes}, unchecked. Pass the model or network to tensorrt() to have that checked."
            )
        yield batch


def inputs_of(network: Any) -> tuple[InputSpec, ...]:
    """The inputs of an `INetworkDefinition`."""
    spellings = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
    return tuple(
        InputSpec(
            tensor.name,
            np.dtype(spellings.get(tensor.dtype.name, tensor.dtype.name.lower())),
            tuple(None if size < 0 else size for size in tensor.shape),
        )
        for tensor in map(network.get_input, range(network.num_inputs))
    )


def _as_asked(row: Decoded, names: Sequence[str], *, has_model: bool) -> Decoded:
    arrays = _by_name(row.feeds, names)
    if not has_model:
        # No TensorRT input is float64, and its bytes would be read as twice as many float32s.
        arrays = {name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in arrays.items()}
    return replace(row, feeds=arrays)


def _by_name(batch: Feeds, names: Sequence[str]) -> Feeds:
    if len(batch) == 1:
        if len(names) > 1:
            raise CalibError(
                f"TensorRT asks for the inputs {some(names)}, and the data has one array. Give one for each name."
            )
        return {names[0]: next(iter(batch.values()))}
    for name in names:
        if name not in batch:
            raise CalibError(
                f"TensorRT asks for the input '{name}', and the data has {some(list(batch))}."
                f"{did_you_mean(name, batch)} Give every input under the model's own name."
            )
    return {name: batch[name] for name in names}


def _check_same_shape(sample: Feeds, first: Feeds, source: str) -> None:
    for name, array in sample.items():
        if (array.shape, array.dtype) != (first[name].shape, first[name].dtype):
            raise CalibError(
                f"{source}: '{name}' changes from {shape_text(first[name].shape)} {first[name].dtype} to "
                f"{shape_text(array.shape)} {array.dtype}, and TensorRT calibrates at one shape. "
                "Give every sample the same size."
            )
