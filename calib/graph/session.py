"""Some of a model's nodes as one ONNX Runtime session."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from calib.errors import CalibError, option
from calib.graph.operators import operator
from calib.graph.queries import inlined, name_of, optional, outside_inputs

# Weights above this size are handed over as arrays: that saves copies, and lifts protobuf's 2 GB limit.
# Smaller ones stay in the graph, where shape inference reads them.
_INLINE_BYTES = 4096
_ARRAY_TYPES = frozenset({"FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8", "INT32", "INT64"})
# Older runtimes refuse a newer number, even where the graph uses nothing new.
_IR_VERSION = 10


class RuntimeRefusal(CalibError):
    """ONNX Runtime could not load or run a graph."""


class LoadRefusal(RuntimeRefusal):
    """It could not load the graph, so no sample is to blame."""


def session_options(threads: int = 1, *, optimise: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Q/DQ pairs are simulated in float: the runtime's own integer kernels are not TensorRT's.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # It would merge two pairs in a row into one, and so skip a rounding.
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    # From 1.32 on, it then reads the weights where they lie.
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def open_session(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    outputs: Sequence[str],
    options: ort.SessionOptions,
    examples: Mapping[str, Any],
) -> ort.InferenceSession:
    """`examples` supply the types of inputs that the graph does not know, such as a plugin's outputs."""
    proto = onnx.ModelProto(ir_version=min(max(model.ir_version, 4), _IR_VERSION))
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items())
    graph = proto.graph
    graph.name = "calib"
    graph.node.extend(each for node in nodes for each in _serialized(node))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)

    handed_over = {}
    for value in outside_inputs(nodes):
        name, weight = name_of(value), value.const_value
        if weight is None or not value.is_initializer():
            graph.input.append(_declaration(value, examples.get(name)))
        elif weight.nbytes > _INLINE_BYTES and weight.dtype.name in _ARRAY_TYPES:
            handed_over[name] = ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(weight.numpy()))
            stub = graph.initializer.add(name=name, data_type=weight.dtype, dims=weight.shape.numpy())
            stub.data_location = onnx.TensorProto.EXTERNAL
            stub.external_data.add(key="location", value="memory")
        else:
            graph.initializer.append(inlined(weight, name))
    if handed_over:
        options.add_external_initializers(list(handed_over), list(handed_over.values()))
    session = ort.InferenceSession(
        proto.SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
        enable_fallback=0,
        disabled_optimizers=_unsound_optimizers(nodes),
    )
    # They must outlive a session that reads them in place.
    session.borrowed_weights = handed_over
    return session


@contextmanager
def explained(model_name: str, verb: Literal["load", "run"], remedy: str) -> Iterator[None]:
    """Turn the runtime's exceptions, which share no base class, into one short message."""
    try:
        yield
    except (CalibError, MemoryError):
        raise
    except Exception as error:
        if "Failed to allocate" in str(error) or "bad_alloc" in str(error):
            raise MemoryError(str(error)) from error
        refusal = LoadRefusal if verb == "load" else RuntimeRefusal
        raise refusal(f"ONNX Runtime cannot {verb} {model_name}: {_cause(error)}. {remedy}") from error


def size_remedy() -> str:
    return f"Check that the samples have a size that the model takes. For images, {option('size')} sets it."


def save_optimised_to(options: ort.SessionOptions, path: Path) -> None:
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.disable_prepacking", "1")


def _unsound_optimizers(nodes: Sequence[ir.Node]) -> list[str]:
    # The first two mistake an FP8 QuantizeLinear for an unsigned one. In 1.21 the third repeats node names.
    unsound = ["ReluQuantRewrite", "ClipQuantRewrite", "GatherSliceToSplitFusion"]
    if any(operator(node) == "DequantizeLinear" and optional(node, 2) is None for node in nodes):
        # In 1.21 these take a missing zero point to mean UINT8.
        unsound += ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
    if any(value.dtype == ir.DataType.FLOAT16 for node in nodes for value in node.outputs):
        unsound.append("EliminateIdentity")
    return unsound


def _serialized(node: ir.Node) -> Iterator[onnx.NodeProto]:
    """The node, with what it takes for the runtime to treat float16 as a GPU would."""
    proto = ir.serde.serialize_node(node)
    # Runtimes up to 1.29 truncate in a float16 QuantizeLinear, which costs 6 dB or more.
    if (
        operator(node) == "QuantizeLinear"
        and (scale := node.inputs[1])
        and scale.dtype == ir.DataType.FLOAT16
    ):
        for index in (0, 1):
            wide = f"{proto.output[0]}/input {index} in 32 bits"
            yield onnx.helper.make_node("Cast", [proto.input[index]], [wide], to=onnx.TensorProto.FLOAT)
            proto.input[index] = wide
    # The runtime computes in float32, and neither rounds nor overflows between two nodes unless something parts
    # them. That takes two Identity nodes, since it would widen a lone one too.
    rounded = {index: name_of(value) for index, value in enumerate(node.outputs) if _is_rounded(value)}
    for index, name in rounded.items():
        proto.output[index] = f"{name}/unrounded"
    yield proto
    for name in rounded.values():
        yield onnx.helper.make_node("Identity", [f"{name}/unrounded"], [f"{name}/rounded"])
        yield onnx.helper.make_node("Identity", [f"{name}/rounded"], [name])


def _is_rounded(value: ir.Value) -> bool:
    """An 8-bit kernel never forms the output of a DequantizeLinear. An optimised graph comes here a second time."""
    is_float16 = isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT16
    is_new = bool(value.name) and not name_of(value).endswith("/unrounded")
    return is_float16 and is_new and operator(value.producer()) not in ("DequantizeLinear", "Identity")


def _declaration(value: ir.Value, example: Any) -> onnx.ValueInfoProto:
    if value.producer() is None or not isinstance(example, np.ndarray):
        return ir.serde.serialize_value(value)
    element = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    return onnx.helper.make_tensor_value_info(name_of(value), element, None)


def _cause(error: Exception) -> str:
    """The runtime's message, less its error codes and the C++ signatures in it."""
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    message = re.sub(
        r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^\]]*\])? )?", "", message
    )
    return " ".join(message.split()).rstrip(".")[:600]
