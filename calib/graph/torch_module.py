"""A `torch.nn.Module` as an ONNX graph. PyTorch is imported only once the user has done so."""

import inspect
import io
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError
from calib.extras import require
from calib.text import some

# The oldest that the exporter writes without converting, for the sake of older TensorRT parsers.
_OPSET = 18
_TARGET_KEYS = ("label", "labels")


class TorchModule(Protocol):
    def named_modules(self) -> Any: ...


def is_module(given: object) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def export_module(module: Any, batch: Any) -> ir.Model:
    """The graph in evaluation mode, with a free batch axis where the module allows it. `batch` is a loader's."""
    torch = sys.modules["torch"]
    require("onnxscript", extra="torch", purpose="Exporting a PyTorch module")
    name = type(module).__name__
    inputs, are_keywords = _inputs_in(batch, module, name)
    try:
        tensors = {key: _as_tensor(value, module) for key, value in inputs.items()}
        args, kwargs = ((), tensors) if are_keywords else (tuple(tensors.values()), {})
        shapes = torch.export.ShapesCollection()
        for tensor in tensors.values():
            shapes[tensor] = dict.fromkeys(_free_axes(tensor), torch.export.Dim.AUTO)
        with _evaluating(module), torch.no_grad(), _quiet_exporter():
            program = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                input_names=list(tensors),
                dynamic_shapes=shapes.dynamic_shapes(module, args, kwargs),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # The module's own code runs here, and may raise anything.
        example = ", ".join(f"{key} {tuple(np.shape(value))}" for key, value in inputs.items())
        raise CalibError(
            f"PyTorch cannot export {name} to ONNX with the inputs {example}: {_root_cause(error)}. Check that "
            "the module runs on this batch, or export it yourself with torch.onnx.export and give the file."
        ) from error
    program.model.graph.name = name
    return program.model


def _inputs_in(batch: Any, module: Any, name: str) -> tuple[dict[str, Any], bool]:
    """The batch less its targets, by input name, and whether `forward` takes those as keywords."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names = [each.name for each in named]
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping | list | tuple):
        batch = batch[0]
    elif isinstance(batch, list | tuple) and len(batch) > max(1, sum(p.default is p.empty for p in named)):
        *batch, last = batch
        if getattr(last, "ndim", 0) > 1 and len(batch) < len(names):
            raise CalibError(
                f"A batch's last tensor could be the targets, or the argument '{names[len(batch)]}' of {name}. "
                "Yield a dict by argument name, or a pair of such a dict and the targets."
            )
    if not isinstance(batch, Mapping):
        values = batch if isinstance(batch, list | tuple) else [batch]
        return {names[i] if i < len(names) else f"input_{i}": each for i, each in enumerate(values)}, False
    arrays = {key: each for key, each in batch.items() if hasattr(each, "shape") and key not in _TARGET_KEYS}
    if keywords := {key: arrays[key] for key in names if key in arrays}:
        return keywords, True
    if len(arrays) != 1:
        raise CalibError(
            f"A batch holds {some(list(batch))}, but {name}.forward takes {some(names)}. "
            "Use those names as the batch's keys."
        )
    return arrays, False


def _as_tensor(value: Any, module: Any) -> Any:
    """A tensor of its own on the module's device. Two inputs that shared one would be exported as one."""
    torch = sys.modules["torch"]
    tensor = value.detach().clone() if torch.is_tensor(value) else torch.tensor(np.asarray(value))
    weight = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(0))
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else tensor.dtype)


def _free_axes(tensor: Any) -> range:
    """Tokens and their masks are padded to each batch's longest, so their length is free too."""
    return range(2 if tensor.ndim == 2 and not tensor.is_floating_point() else min(1, tensor.ndim))


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, was_training in modes.items():
            each.training = was_training


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter logs each torchvision operator that is missing, and on failure prints the graph so far."""
    registry = logging.getLogger("torch.onnx._internal.exporter._registration")

    def matters(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    registry.addFilter(matters)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        registry.removeFilter(matters)


def _root_cause(error: BaseException) -> str:
    """The exporter wraps the cause in pages of coloured advice."""
    while error.__cause__:
        error = error.__cause__
    first_line = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:400].rstrip('.')}"
