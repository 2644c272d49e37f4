"""One sample's results in both models, and how quantization changed them."""

from collections.abc import Iterator
from dataclasses import dataclass

from calib.data.batching import Batch
from calib.data.resize import Geometry
from calib.data.sample import Sample
from calib.graph.inputs import Feeds
from calib.judge.boxes import Boxes


@dataclass(frozen=True)
class Comparison:
    """One sample's inputs, and its outputs in both models."""

    sample: Sample
    geometry: Geometry
    feeds: Feeds
    fp32: Feeds
    int8: Feeds


@dataclass(frozen=True)
class Change:
    """How much quantizing changed a sample, and how. `boxes` are FP32's and INT8's, as fractions of the image."""

    amount: float
    sample: Sample
    text: str
    boxes: tuple[Boxes, Boxes] | None = None


def comparisons(batch: Batch, fp32: Feeds, int8: Feeds) -> Iterator[Comparison]:
    for sample, geometry, feeds, reference, quantized in zip(
        batch.samples, batch.geometries, *map(batch.split, (batch.feeds, fp32, int8)), strict=True
    ):
        yield Comparison(sample, geometry or _filling(feeds), feeds, reference, quantized)


def floats_of(outputs: Feeds) -> Feeds:
    """Indices and counts have no SQNR, unless they are all that there is."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    return floats or {name: array for name, array in outputs.items() if array.dtype.kind in "biu"}


def shapes_of(outputs: Feeds) -> str:
    return ", ".join(f"'{name}' {list(array.shape)}" for name, array in outputs.items())


def _filling(feeds: Feeds) -> Geometry:
    """Arrays, and images that the user's own function made, are taken to fill the input."""
    shape = (1, *max(feeds.values(), key=lambda array: array.ndim).shape)
    height, width = shape[-3:-1] if len(shape) > 3 and shape[-1] in (1, 3) else shape[-2:]
    return Geometry((height, width), (height, width), (0, 0), (height, width))
