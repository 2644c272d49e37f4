"""NumPy references, which stand in for the TensorRT plugins that ONNX Runtime cannot run."""

from collections.abc import Callable, Iterable
from functools import cache
from os import PathLike as OsPathLike
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from calib.bundled import bundled
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.graph.queries import label
from calib.usercode import FAILURES, describe_failure, load_module

Reference = Callable[..., Any]
Plugins = PathLike | Reference | Iterable[PathLike | Reference]
_Function = TypeVar("_Function", bound=Reference)

_MARK = "_calib_operators"
# The ONNX parser takes these to find the plugin, and does not pass them on as fields.
_PARSER_ATTRIBUTES = ("plugin_version", "plugin_namespace")


def plugin(operator: str) -> Callable[[_Function], _Function]:
    """Mark a function as the reference for nodes of type `operator`, in any domain.

    It is called with the node's inputs as arrays and its attributes as keywords, and returns an array for
    each output.

    Args:
        operator: The nodes' `op_type` in the ONNX file.

    Returns:
        A decorator that marks the function and returns it. Pass the function, or its file, as `plugins`.

    Example:
        @calib.plugin("Scale_TRT")
        def scale(x, factor=1.0):
            return x * factor

        calib.collect("model.onnx", "samples.npy", plugins=[scale])
    """
    if not isinstance(operator, str):
        raise CalibError('@calib.plugin needs the node\'s type, as in @calib.plugin("MyOp_TRT").')

    def mark(function: _Function) -> _Function:
        setattr(function, _MARK, (*getattr(function, _MARK, ()), operator))
        return function

    return mark


def plugin_option() -> str:
    """The flag repeats, and so lacks the plural of Python's argument."""
    return option("plugins", flag="plugin")


def references_in(plugins: Plugins) -> dict[str, Reference]:
    """The references among decorated functions and files of them, by operator. The last one wins."""
    references: dict[str, Reference] = {}
    for each in [plugins] if isinstance(plugins, str | OsPathLike) or callable(plugins) else plugins:
        functions = [each] if callable(each) else filter(callable, vars(load_module(each)).values())
        found = {name: function for function in functions for name in getattr(function, _MARK, ())}
        if not found:
            raise CalibError(
                f'{each} defines no plugin reference. Decorate the function with @calib.plugin("NodeType").'
            )
        references |= found
    return references


@cache
def stock_references() -> dict[str, Reference]:
    files = sorted(bundled("plugins").glob("[!_]*.py"))
    return references_in(path for path in files if path.name != "template.py")


def is_native(node: ir.Node) -> bool:
    """Whether ONNX Runtime can run the node. It knows some plugins' schemas, so its kernels are asked."""
    return onnx.defs.has(node.op_type, node.domain) or (node.domain, node.op_type) in _runtime_kernels()


def call_reference(reference: Reference, node: ir.Node, inputs: list[Any]) -> list[NDArray[Any]]:
    fields = {
        name: each.value.numpy() if each.type == ir.AttributeType.TENSOR else each.value
        for name, each in node.attributes.items()
        if name not in _PARSER_ATTRIBUTES
    }
    try:
        result = reference(*inputs, **fields)
    except FAILURES as error:
        raise CalibError(
            f"The reference for {label(node)} failed: {describe_failure(error)}. "
            f"Check the node's attributes, or give a reference of your own with {plugin_option()}."
        ) from error
    arrays = list(result) if isinstance(result, tuple | list) else [result]
    if len(arrays) < len(node.outputs) or result is None:
        raise CalibError(
            f"The reference for {label(node)} must return {len(node.outputs)} array(s), one for each output."
        )
    return [
        _as_declared(np.asarray(array), value) for array, value in zip(arrays, node.outputs, strict=False)
    ]


def _as_declared(array: NDArray[Any], value: ir.Value) -> NDArray[Any]:
    """NumPy drifts into float64, which no TensorRT plugin returns."""
    if value.dtype is not None:
        return array.astype(value.dtype.numpy(), copy=False)
    return array.astype(np.float32) if array.dtype == np.float64 else array


@cache
def _runtime_kernels() -> frozenset[tuple[str, str]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    kernels = get_all_opkernel_def()
    return frozenset(
        (each.domain, each.op_name) for each in kernels if each.provider == "CPUExecutionProvider"
    )
