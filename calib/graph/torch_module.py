"""A `torch.nn.Module` as an ONNX graph. PyTorch is imported only once the user has done so."""

import ast
import copy
import inspect
import io
import logging
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import is_dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from calib.errors import CalibError, require
from calib.graph.operators import Trait, has_trait
from calib.outputs import EXPORTED_MODEL, MODEL_MARK
from calib.text import some

# The oldest that the exporter writes without converting, for the sake of older TensorRT parsers.
_OPSET = 18
# The path of each module around a node, outermost first, and then the name of the traced operation.
_SCOPES = "pkg.torch.onnx.name_scopes"


class TorchModule(Protocol):
    def named_modules(self) -> Any: ...


def is_module(given: object) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def export_module(
    module: Any, batch: Any, label_keys: Collection[str], outputs: Sequence[str] | None = None
) -> ir.Model:
    """The graph in evaluation mode, with a free batch axis where the module allows it. `batch` is a loader's."""
    torch = sys.modules["torch"]
    require("onnxscript", extra="torch", purpose="Exporting a PyTorch module")
    name = type(module).__name__
    inputs, are_keywords = _inputs_in(batch, module, label_keys)
    if any(each.dtype == torch.bfloat16 for each in module.parameters()):
        module = copy.deepcopy(module).float()  # ONNX Runtime has few kernels for bfloat16.
    chosen = _Outputs(outputs)
    try:
        tensors = {key: _as_tensor(value, module) for key, value in inputs.items()}
        args, kwargs = ((), tensors) if are_keywords else (tuple(tensors.values()), {})
        shapes = torch.export.ShapesCollection()
        for tensor in tensors.values():
            shapes[tensor] = dict.fromkeys(_free_axes(tensor), torch.export.Dim.AUTO)
        with (
            _evaluating(module),
            module.register_forward_pre_hook(_without_cache, with_kwargs=True),
            module.register_forward_hook(chosen.select),
            torch.no_grad(),
            _quiet_exporter(),
        ):
            model = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                input_names=list(tensors),
                dynamic_shapes=shapes.dynamic_shapes(module, args, kwargs),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            ).model
    except Exception as error:  # The module's own code runs here, and may raise anything.
        chosen.check(name)
        example = ", ".join(f"{key} {tuple(np.shape(value))}" for key, value in inputs.items())
        raise CalibError(
            f"PyTorch cannot export {name} to ONNX with the inputs {example}: {_root_cause(error)}. Check that "
            "the module runs on this batch, or export it yourself with torch.onnx.export and give the file."
        ) from error
    model.graph.name = name
    chosen.name_in(model.graph)
    _name_after_modules(model.graph, module)
    # The exporter notes a stack trace on each node, with the paths and lines of the user's source.
    common.ClearMetadataAndDocStringPass()(model)
    model.metadata_props[MODEL_MARK] = EXPORTED_MODEL.name
    return model


def _inputs_in(batch: Any, module: Any, label_keys: Collection[str]) -> tuple[dict[str, Any], bool]:
    """The batch's entries that `forward` takes, by input name, and whether it takes those as keywords."""
    name, parameters = type(module).__name__, inspect.signature(module.forward).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names = [each.name for each in named]
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping | list | tuple):
        batch = batch[0]
    elif isinstance(batch, list | tuple):
        batch = _leading_inputs(batch, named, name)
    if not isinstance(batch, Mapping):
        values = batch if isinstance(batch, list | tuple) else [batch]
        return {names[i] if i < len(names) else f"input_{i}": each for i, each in enumerate(values)}, False
    required = [each.name for each in named if each.default is each.empty]
    arrays = {
        key: each
        for key, each in batch.items()
        if hasattr(each, "shape") and (key in required or key not in label_keys)
    }
    if keywords := {key: arrays[key] for key in names if key in arrays}:
        return keywords, True
    # An index or a weight, with one number for each sample, is no model's only input.
    arrays = {key: each for key, each in arrays.items() if each.ndim > 1} or arrays
    if len(arrays) != 1:
        raise CalibError(
            f"A batch holds {some(list(batch))}, but {name}.forward takes {some(names)}. "
            "Use those names as the batch's keys, and tensors as its values."
        )
    return arrays, False


def _leading_inputs(batch: Sequence[Any], parameters: list[inspect.Parameter], name: str) -> Sequence[Any]:
    """What `forward` requires comes first. Then come the targets, and perhaps a path or an index."""
    if not parameters:  # It takes *args.
        return batch[: max(1, len(batch) - 1)]
    count = max(1, sum(each.default is each.empty for each in parameters))
    if count < min(len(batch), len(parameters)) and getattr(batch[count], "ndim", 0) > 1:
        if len(batch) - 1 > count and len(batch) - 1 <= len(parameters) and getattr(batch[-1], "ndim", 2) < 2:
            return batch[:-1]  # As in (input_ids, attention_mask, labels).
        raise CalibError(
            f"A batch's tensor {count + 1} could be the targets, or the argument '{parameters[count].name}' of "
            f"{name}. Yield a dict by argument name, or a pair of such a dict and the targets."
        )
    return batch[:count]


def _without_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A Hugging Face decoder would keep its keys and values in an object that cannot be exported."""
    keeps_cache = getattr(getattr(module, "config", None), "use_cache", False)
    takes_switch = "use_cache" in inspect.signature(module.forward).parameters
    return args, (kwargs | {"use_cache": False} if keeps_cache and takes_switch else kwargs)


class _Outputs:
    """Picks the `wanted` tensors from a module's result while it is traced, and names the graph's outputs so."""

    def __init__(self, wanted: Sequence[str] | None) -> None:
        self._wanted = list(dict.fromkeys(wanted or ()))
        self._found: list[str] = []

    def select(self, _module: Any, _args: Any, result: Any) -> tuple[Any, ...]:
        tensors = dict(_tensors_in(result, ""))
        self._found = list(tensors)
        return tuple(tensors[name] for name in self._wanted or tensors)

    def check(self, module: str) -> None:
        if self._found and (absent := [name for name in self._wanted if name not in self._found]):
            choices = f"Choose from {some(self._found)}" if any(self._found) else "It returns one tensor"
            raise CalibError(f"{module} has no output {some(absent)}. {choices}.") from None

    def name_in(self, graph: ir.Graph) -> None:
        """A bare tensor, or one in a plain tuple, keeps the exporter's name."""
        values = {value.name: value for node in graph for value in node.outputs}
        fixed = {value.name for value in graph.inputs} | graph.initializers.keys()
        for value, name in zip(graph.outputs, self._wanted or self._found, strict=False):
            if name and not name[0].isdigit() and value.name != name:
                if name in values:
                    values[name].name = f"{name}_inner"
                value.name = f"{name}_output" if name in fixed else name


def _tensors_in(result: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor under its keys, fields and places, joined by dots, as in `hidden_states.3`."""
    if sys.modules["torch"].is_tensor(result):
        yield path, result
        return
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif isinstance(result, list | tuple):
        result = dict(enumerate(result))
    elif is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    for key, part in result.items() if isinstance(result, Mapping) else ():
        yield from _tensors_in(part, f"{path}.{key}" if path else str(key))


def _name_after_modules(graph: ir.Graph, module: Any) -> None:
    """A layer gets its module's path, as in `layer1.0.conv1`, and any other node that path and its operator."""
    layers = {
        path for path, each in module.named_modules() if getattr(getattr(each, "weight", 0), "ndim", 0) > 1
    }
    uses: Counter[str] = Counter()
    for node in graph:
        scope = ["", *ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[:-1]][-1]
        # A Conv that has absorbed a BatchNorm has that one's scope, but its weight is still named after it.
        owners = [
            str(each.name).removesuffix(".weight") for each in node.inputs if each and each.is_initializer()
        ]
        paths = [
            path for path in (scope, *owners) if path and path in layers and has_trait(node, Trait.LAYER)
        ]
        name = paths[0] if paths else f"{scope or graph.name}/{node.op_type}"
        node.name = f"{name}:{uses[name]}" if uses[name] else name
        uses[name] += 1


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
