"""Statistics of chosen values, with no model behind them."""

import numpy as np

from calib import Statistics
from calib.graph.outline import Tensor
from calib.stats.histogram import Histogram
from calib.stats.records import Part, Provenance


def statistics_of(values, **tensors):
    """The first tensor is the input. Each array's two halves are those of the samples."""
    records = [
        tensors.get(name) or Tensor(name, "Conv" if place else "Input") for place, name in enumerate(values)
    ]
    halves = tuple(
        {name: Histogram.of(np.array_split(np.float32(each), 2)[half]) for name, each in values.items()}
        for half in (0, 1)
    )
    provenance = Provenance("<i>m.onnx", "ab" * 32, "unit", (Part("images", "identity", 200),))
    return Statistics(tuple(records), halves, provenance)
