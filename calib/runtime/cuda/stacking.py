"""Applies an operator, written for one forward pass, to a stack of passes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from calib.runtime.cuda.context import is_gpu_failure
from calib.runtime.cuda.operators.registry import Operator, Scope


class RaggedError(Exception):
    """A tensor's shape depends on the values, and differs between the passes of one stack."""


def one_pass(operator: Operator, *inputs: Any) -> tuple[Tensor, ...]:
    if operator.literal:
        inputs = tuple(
            x.tolist() if i in operator.literal and x is not None else x for i, x in enumerate(inputs)
        )
    results = operator.function(*inputs)
    return results if isinstance(results, tuple) else (results,)


def pass_of(inputs: Sequence[Any], stacked: Sequence[bool], index: int) -> list[Any]:
    return [x[index] if is_stack else x for x, is_stack in zip(inputs, stacked, strict=True)]


def all_passes(operator: Operator, inputs: Sequence[Any], stacked: Sequence[bool]) -> Sequence[Tensor]:
    """`stacked` says which inputs have the stack's axis. The first two ways only spare vmap's overhead."""
    first = inputs[stacked.index(True)]
    if not any(stacked[i] for i in operator.literal if i < len(stacked)):
        if _broadcasts(operator, inputs, stacked) and _stack_axes_align(inputs, stacked, first.ndim):
            return one_pass(operator, *inputs)
        if operator.scope is Scope.SAMPLE and not any(stacked[1:]):
            (result,) = one_pass(operator, first.flatten(0, 1), *inputs[1:])
            return (result.view(first.shape[:2] + result.shape[1:]),)
    if len(first) > 1:
        try:
            axes = tuple(0 if is_stack else None for is_stack in stacked)
            return torch.vmap(partial(one_pass, operator), axes)(*inputs)
        except RuntimeError as error:  # It may need the values to find its shapes.
            if is_gpu_failure(error):
                raise
    return stack_up(
        [one_pass(operator, *pass_of(inputs, stacked, i)) for i in range(len(first))], first.device
    )


def stack_up(passes: Sequence[Sequence[Tensor]], device: torch.device) -> list[Tensor]:
    if len({tuple(x.shape for x in results) for results in passes}) > 1:
        raise RaggedError
    return [(torch.stack(xs) if len(xs) > 1 else xs[0][None]).to(device) for xs in zip(*passes, strict=True)]


def _broadcasts(operator: Operator, inputs: Sequence[Any], stacked: Sequence[bool]) -> bool:
    """A matrix product broadcasts over its leading axes, unless a pass gives it a vector."""
    if operator.scope is Scope.MATRIX:
        return all(x.ndim - is_stack >= 2 for x, is_stack in zip(inputs, stacked, strict=True))
    return operator.scope is Scope.VALUE


def _stack_axes_align(inputs: Sequence[Any], stacked: Sequence[bool], rank: int) -> bool:
    """Whether broadcasting, which aligns the last axes, would align the stack's axis too."""
    pairs = zip(inputs, stacked, strict=True)
    return all(x.ndim == rank if is_stack else x is None or x.ndim < rank for x, is_stack in pairs)
