"""GPTQ: rounds a layer's weights so that each makes up for the errors of those before it.

Before that, least squares moves the weights to undo what it can of the error in the layer's input. Every array has a
leading axis of groups, which makes a depthwise convolution one batched problem.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import NumberFormat, scales_for
from calib.quantize.steps.im2col import Columns
from calib.quantize.steps.layerwise import fit_layers, nearest
from calib.quantize.steps.scores import restore_scores
from calib.quantize.steps.step import Candidate, Context, Step, Trial, does_no_harm, helps
from calib.quantize.steps.walk import ENOUGH_TO_FIT
from calib.runtime.device import Device

# About this share is left of the noise that rounding weights to the nearest level makes.
WEIGHT_NOISE_LEFT = 0.2
# Past this many inputs an output, the covariance takes too long, and only the bias is corrected.
_MOST_FEATURES = 6144
_BLOCK = 96
_VALUES_TO_REORDER = 2**21
_RIDGE = 0.01
_RIDGE_FOR_FEW = 0.2


def _fit_weights(candidate: Candidate, context: Context) -> Candidate:
    """A fit lowers a detector's scores, and must not be judged before they are back."""
    return restore_scores(fit_layers(candidate, context, partial(compensated, context.device)), context)


def _is_kept(new: Trial, old: Trial, context: Context) -> bool:
    """With enough samples, each layer's fit was checked on thousands of values. A few logits can miss 3 dB."""
    return (does_no_harm if context.data.samples >= ENOUGH_TO_FIT else helps)(new, old, context)


def _correct_biases(candidate: Candidate, context: Context) -> Candidate:
    """GPTQ does this as it goes. It is for samples that are too few to fit weights to."""
    if candidate.is_fitted or context.data.samples >= ENOUGH_TO_FIT:
        return candidate
    return restore_scores(fit_layers(candidate, context, nearest), context)


WEIGHTS = Step("weights", _fit_weights, _is_kept, fewest_samples=4)
BIASES = Step("biases", _correct_biases, fewest_samples=4)


def as_if_fitted(plan: Plan) -> Plan:
    """A plan to simulate, whose weights have only the noise that fitting would leave, for choices before the fit."""

    specs = {each.weights: plan.specs[each.weights] for each in plan.quantized_layers if each.weights}
    return plan.with_specs(
        {edge: replace(spec, format=_softened(spec.format)) for edge, spec in specs.items()}
    )


@cache
def _softened(format: NumberFormat) -> NumberFormat:
    def round_(values: np.ndarray) -> np.ndarray:
        return values + (format.round(values) - values) * np.float32(WEIGHT_NOISE_LEFT**0.5)

    return replace(format, round=round_)


def compensated(
    device: Device, weights: np.ndarray, fitting: Columns, checking: Columns, format: NumberFormat | None
) -> tuple[np.ndarray, np.ndarray]:
    """`fitting` decides the weights, and `checking`, from other samples, how far to trust it."""
    plain = nearest(weights, fitting, checking, format)
    if (
        weights.shape[-1] > _MOST_FEATURES
        or not checking.patches.size
        or not np.isfinite(_energy(fitting.outputs))
    ):
        return plain
    order, hessian = _hessian(fitting.patches)
    factor, back = device.cholesky(hessian), np.argsort(order)[:, None]

    pull = np.take_along_axis(fitting.outputs @ fitting.patches.swapaxes(1, 2), order[:, None], 2)
    step = np.take_along_axis(device.cholesky_solve(factor, pull), back, 2)
    effect = step @ checking.patches
    trust = min(max(_coefficient(effect, checking.outputs), 0), 1)
    # Least squares shrinks each layer's output a little. A last layer has too few columns to learn that by itself.
    gain = _coefficient(weights @ checking.patches, checking.outputs - trust * effect)
    moved = (1 + gain) * weights + trust * step
    if format is None:
        return moved, plain[1]

    scales = scales_for(format, np.abs(moved).max(-1, keepdims=True))
    rounded = _round_with_feedback(
        device, np.take_along_axis(moved, order[:, None], 2), scales, factor, format
    )
    fitted = np.take_along_axis(rounded, back, 2), scales
    return min(plain, fitted, key=lambda each: _energy(checking.errors(each[0] - weights)))


def _hessian(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features by rising energy, and their damped covariance in that order."""
    _, features, count = patches.shape
    covariance = patches @ patches.swapaxes(1, 2)
    diagonal = np.arange(features)
    energies = covariance[:, diagonal, diagonal]
    mean = energies.mean(1, keepdims=True)
    # The fewer the patches a feature, the less their covariance says about other samples.
    damping = _RIDGE_FOR_FEW * features / count * (energies + mean) / 2 + _RIDGE * mean
    covariance[:, diagonal, diagonal] += np.where(mean > 1e-30, damping, 1)
    order = np.argsort(energies)
    # In place, since it is among the largest arrays. It is symmetric, so its rows are ordered as its columns are.
    step = max(1, _VALUES_TO_REORDER // features)
    for side in (covariance, covariance.swapaxes(1, 2)):
        for start in range(0, features, step):
            rows = side[:, start : start + step]
            rows[...] = np.take_along_axis(rows, order[:, None], 2)
    return order, covariance


def _round_with_feedback(
    device: Device, weights: np.ndarray, scales: np.ndarray, factor: np.ndarray, format: NumberFormat
) -> np.ndarray:
    """Round from the last feature to the first, letting each make up for the errors of those before it.

    This is Babai's nearest-plane method. It gives GPTQ's result without inverting the covariance.
    """
    exact = np.ascontiguousarray((weights / scales).swapaxes(1, 2))
    levels, errors = np.empty_like(exact), device.empty(exact.shape)
    for start in reversed(range(0, exact.shape[1], _BLOCK)):
        stop = min(start + _BLOCK, exact.shape[1])
        owed = np.asarray(factor[:, stop:, start:stop].swapaxes(1, 2) @ errors[:, stop:])
        # Within a block the steps are many and tiny, so they run on the host.
        block, own = np.asarray(factor[:, start:stop, start:stop]), np.asarray(errors[:, start:stop])
        for i, k in reversed(list(enumerate(range(start, stop)))):
            debt = owed[:, i] + (block[:, None, i + 1 :, i] @ own[:, i + 1 :])[:, 0]
            levels[:, k] = format.round(
                np.maximum(exact[:, k] - debt / block[:, i, i, None], -format.largest)
            )
            own[:, i] = levels[:, k] - exact[:, k]
        errors[:, start:stop] = own
    return levels.swapaxes(1, 2) * scales


def _coefficient(effect: np.ndarray, errors: np.ndarray) -> float:
    """The multiple of `effect` that cancels the most of `errors`."""
    return float(np.vdot(effect, errors)) / (_energy(effect) or 1)


def _energy(array: np.ndarray) -> float:
    return float(np.vdot(array, array))
