"""Bias correction: each layer's bias takes up the mean error that quantizing leaves in its output."""

from calib.quantize.steps.algorithm import Candidate, Context
from calib.quantize.steps.layerwise import fit_layers, nearest

ENOUGH_FOR_GPTQ = 32


def bias_correction(candidate: Candidate, context: Context) -> Candidate:
    """GPTQ does this as it goes. It is for samples that are too few to fit weights to."""
    if candidate.is_fitted or context.data.samples >= ENOUGH_FOR_GPTQ:
        return candidate
    return fit_layers(candidate, context, nearest)
