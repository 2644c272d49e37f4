"""Separates a text model's real tokens from the padding, whose activations do not affect the result."""

from collections.abc import Sequence

import numpy as np

from calib.graph.inputs import Feeds


def token_mask(feeds: Feeds) -> np.ndarray | None:
    """True for the real tokens of each row, or None where nothing is padded."""
    for name, mask in feeds.items():
        has_tokens = any(each is not mask and each.shape[:2] == mask.shape for each in feeds.values())
        if "mask" in name.lower() and mask.ndim == 2 and has_tokens and np.isin(mask, (0, 1)).all():
            # PyTorch's key_padding_mask marks the padding, and Hugging Face's attention_mask the tokens.
            real = (mask == 0) if "pad" in name.lower() else (mask == 1)
            return real if real.any() and not real.all() else None
    return None


def without_padding(
    array: np.ndarray, mask: np.ndarray | None, axes: Sequence[int] | None = None
) -> np.ndarray:
    """The values of the real tokens: one row each where `array` has one per token, and otherwise flat.

    An array of attention heads has its tokens along `axes`, by default along each that is as long as the mask.
    One with no axis of tokens is returned whole.
    """
    if mask is None or array.ndim < 2:
        return array
    if axes is None and array.shape[:-1] in (mask.shape, (mask.size,)):
        return array.reshape(mask.size, -1)[mask.ravel()]
    if axes is None and array.shape[:-1] == mask.shape[::-1]:
        return array[mask.T]
    if axes is None:
        axes = [axis for axis in range(1, array.ndim) if array.ndim > 2]
    axes = [axis % array.ndim for axis in axes if array.shape[axis] == mask.shape[1]]
    if not axes or len(array) % len(mask):
        return array
    real, rows = np.ones(array.shape, bool), mask.repeat(len(array) // len(mask), axis=0)
    for axis in axes:
        real &= np.expand_dims(rows, [each for each in range(1, array.ndim) if each != axis])
    return array[real]
