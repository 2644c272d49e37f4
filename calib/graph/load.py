"""From a file to a `Model`."""

import hashlib
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import PassError, common

from calib.errors import CalibError, notify
from calib.files import PathLike
from calib.graph.edits import name_nodes_uniquely
from calib.graph.model import Model
from calib.graph.onnx_file import from_proto, read_onnx
from calib.graph.operators import operator
from calib.graph.ort_runner import OrtRunner
from calib.graph.passes.folds import fold_constants
from calib.graph.plugins import Plugins, is_native, references_in, stock_references
from calib.graph.queries import dimensions, label, reads
from calib.graph.shapes import infer_shapes
from calib.graph.torch_module import TorchModule, is_module

# A module needs data to be exported with, so only `model_and_dataset` takes one.
ModelLike = PathLike | onnx.ModelProto | Model | TorchModule
# Stands in for a free dimension. It suits the strides of image models, and is a short sentence.
_FREE_SIZE = 64
_LARGEST_BATCH = 256


def load_model(source: ModelLike, plugins: Plugins = ()) -> Model:
    """Read and tidy a model. No tensor that the user could name is renamed or fused away."""
    references = references_in(plugins)
    if isinstance(source, Model):
        return replace(source, references={**source.references, **references}) if references else source
    model = _read(source)
    _tidy(model)
    if not all(map(is_native, model.ir.graph)):
        references = stock_references() | references
    model = replace(model, references=references)
    _own_tensors(model.ir)
    fold_constants(model)
    infer_shapes(model.ir)
    # `replace` forgets what was worked out from the graph before an edit.
    if size := _baked_batch(replace(model)):
        _fix_batch(model, size)
    return replace(model)


def _read(source: PathLike | onnx.ModelProto | TorchModule) -> Model:
    if isinstance(source, onnx.ModelProto):
        data, name = source.SerializeToString(), source.graph.name or "the model"
        # A copy, because the graph's tensors write through to their protos.
        graph = from_proto(onnx.ModelProto.FromString(data), name, None)
        return Model(graph, name, hashlib.sha256(data).hexdigest())
    if is_module(source):
        raise CalibError(
            f"{type(source).__name__} is a PyTorch module, and there is no data here to export it with. "
            "Save it with calib.to_onnx(module, data, 'float.onnx'), and give that file."
        )
    if not isinstance(source, str | OsPathLike):
        raise CalibError(
            f"A {type(source).__name__} is not a model. Give an ONNX file's path, or a ModelProto."
        )
    graph, digest, weight_files = read_onnx(source)
    return Model(graph, str(source), digest, Path(source).absolute(), weight_files=weight_files)


def _tidy(model: Model) -> None:
    graph = model.ir.graph
    try:
        common.RemoveInitializersFromInputsPass()(model.ir)
        if model.ir.functions:
            common.InlinePass()(model.ir)
        graph.sort()
    except (PassError, ValueError, RuntimeError) as error:
        raise CalibError(f"{model.name} is not a valid ONNX model ({error}). Export it again.") from error
    name_nodes_uniquely(graph)
    # Below version 4, every initializer must also be an input.
    model.ir.ir_version = max(model.ir.ir_version, 4)
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    for node in graph.all_nodes():
        if node.domain:
            graph.opset_imports.setdefault(node.domain, 1)
    for node in graph:
        for value in reads(node):
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise CalibError(
                    f"In {model.name}, {label(node)} reads '{value.name}', which nothing computes. "
                    "Export the model again."
                )


def _own_tensors(model: ir.Model) -> None:
    """A protobuf copies a tensor's bytes for every reader, and stays in memory whole while any part of it is held."""

    def owned(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_borrowed = isinstance(tensor, ir.serde.TensorProtoTensor)
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name) if is_borrowed else tensor

    for value in (each for graph in model.graphs() for each in graph.initializers.values()):
        value.const_value = None if value.const_value is None else owned(value.const_value)
    for node in model.graph.all_nodes():
        for each in [each for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]:
            node.attributes.add(ir.AttrTensor(each.name, owned(each.value)))


def _fix_batch(model: Model, size: int) -> None:
    if size > 1:
        notify(f"{model.name} claims to take any batch size, but a Reshape fixes it at {size}; using {size}.")
    for value in model.ir.graph.inputs:
        if value.shape:
            value.shape = ir.Shape([size, *value.shape.dims[1:]])
    infer_shapes(model.ir)


def _baked_batch(model: Model) -> int | None:
    """The batch size of a model that claims to take any, but has one baked into a Reshape.

    A constant in a Reshape is only a suspect, so each is tried by running the model.
    """
    suspects = _suspects(model) if model.batch is None else {}
    if not suspects:
        return None
    outputs = [name for name in model.outputs if name not in model.blocked] or list(suspects.values())
    runner = OrtRunner(model, outputs, optimise=False)

    def leading_sizes(batch: int) -> list[tuple[int, ...]] | None:
        feeds = {
            spec.name: np.zeros([batch, *(size or _FREE_SIZE for size in (spec.shape or ())[1:])], spec.dtype)
            for spec in model.inputs
        }
        try:
            return [np.shape(array)[:1] for array in runner(feeds).values()]
        except CalibError:
            return None

    one, two = leading_sizes(1), leading_sizes(2)
    if one is not None and two is not None and one != two:
        return None
    for size in sorted(suspects):
        found = leading_sizes(size)
        if found is not None and (one is None or two is None or (size,) in found):
            return size
    return None


def _suspects(model: Model) -> dict[int, str]:
    """Leading sizes that a Reshape forces on a tensor whose own is free, each with that Reshape's output."""
    suspects = {}
    for node in model.ir.graph:
        if operator(node) != "Reshape" or len(node.inputs) < 2:
            continue
        data, target = node.inputs[:2]
        if data is None or target is None or target.const_value is None or not target.const_value.size:
            continue
        name, size = node.outputs[0].name or "", int(target.const_value.numpy().flat[0])
        is_free = (dimensions(data) or (None,))[0] is None
        if (
            is_free
            and 1 <= size <= _LARGEST_BATCH
            and name not in model.shape_tensors
            and name not in model.blocked
        ):
            suspects[size] = name
    return suspects
