"""GridAnchor_TRT and GridAnchorRect_TRT, which lay SSD's prior boxes over each feature map."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import calib

Array = NDArray[np.floating]

# The finest map has three priors per cell, of which the first has this size whatever the fields say.
FIRST_PRIOR_SIZE = 0.1


@calib.plugin("GridAnchor_TRT")
def grid_anchor(*inputs: Array, featureMapShapes: Sequence[int], **fields: Any) -> tuple[Array, ...]:
    """Square maps: `featureMapShapes` has one side for each."""
    return grid_anchor_rect(*inputs, featureMapShapes=np.repeat(featureMapShapes, 2).tolist(), **fields)


@calib.plugin("GridAnchorRect_TRT")
def grid_anchor_rect(
    *inputs: Array,
    aspectRatios: Sequence[float],
    featureMapShapes: Sequence[int],
    variance: Sequence[float],
    numLayers: int = 6,
    minSize: float = 0.2,
    maxSize: float = 0.95,
    **_: object,
) -> tuple[Array, ...]:
    """One [batch, 2, priors * 4, 1] output per map: the corners, then the variances.

    `featureMapShapes` has a height and a width for each map. Inputs give only the batch size.
    """
    if np.size(featureMapShapes) != 2 * numLayers:
        raise ValueError(
            f"featureMapShapes must describe {numLayers} maps: by one side each for GridAnchor_TRT, "
            "and by a height and a width for GridAnchorRect_TRT"
        )
    if np.size(aspectRatios) < 3:
        raise ValueError("aspectRatios needs at least three numbers")
    sizes = [*np.linspace(minSize, maxSize, numLayers), 1.0]
    outputs = []
    for layer, (height, width) in enumerate(np.reshape(featureMapShapes, (numLayers, 2))):
        size, next_size = sizes[layer : layer + 2]
        if layer == 0:
            priors = list(zip([FIRST_PRIOR_SIZE, size, size], aspectRatios[:3], strict=True))
        else:
            priors = [*((size, ratio) for ratio in aspectRatios), (np.sqrt(size * next_size), 1.0)]
        corners = _corners(height, width, priors)
        one = np.stack([corners, np.broadcast_to(variance, corners.shape)]).astype(np.float32)
        outputs.append(one.reshape(1, 2, -1, 1).repeat(len(inputs[0]) if inputs else 1, axis=0))
    return tuple(outputs)


def _corners(height: int, width: int, priors: Sequence[tuple[float, float]]) -> Array:
    """[cell, prior, (x1, y1, x2, y2)] for priors given as size and aspect ratio, cells row by row."""
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    centres = np.stack([x, y], axis=-1).reshape(-1, 1, 2)
    extents = np.array([(size * ratio**0.5, size / ratio**0.5) for size, ratio in priors])
    return np.concatenate([centres - extents / 2, centres + extents / 2], axis=-1)
