"""Reads a graph's QuantizeLinear and DequantizeLinear nodes, whichever tool wrote them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.errors import CalibError
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, is_a
from calib.graph.queries import name_of, operand, optional

_PRIVATE_QDQ = re.compile(r"TRT_\w*(Q|Deq)uantizeLinear")
_INTEGER_OPERATORS = ("QLinear", "QGemm", "QAttention", "DynamicQuantize", "ConvInteger", "MatMulInteger")
_WIDE_TYPES = (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.INT32)
# Each fault's message, and the settings with which ONNX Runtime's quantizer avoids it.
_FAULTS = {
    "integer-operator": (
        "This operator computes on integers, and TensorRT only accepts Q/DQ nodes with constant scales.",
        "quantize_static and QuantFormat.QDQ",
    ),
    "zero-point": (
        "Its zero point is not zero, and TensorRT only supports symmetric quantization.",
        "ActivationSymmetric and WeightSymmetric",
    ),
    "unsigned-type": (
        "It is quantized to uint8, which TensorRT rejects, or reads as int8 and so clips.",
        "QuantType.QInt8",
    ),
    "wide-type": (
        "It is quantized to integers of more than 8 bits, which TensorRT does not accept, even for a bias.",
        "QuantType.QInt8 and QuantizeBias off",
    ),
    "unusable-scale": (
        "TensorRT needs every scale to be above zero, and this tensor has one that is not.",
        "",
    ),
}


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One QuantizeLinear or DequantizeLinear node. Its scales and zero points are None unless they are constant."""

    node: ir.Node

    @classmethod
    def of(cls, node: ir.Node | None) -> "Quantizer | None":
        if node is None or not is_a(node.op_type, Trait.QDQ):
            return None
        return cls(node) if len(node.inputs) > 1 and all(node.inputs[:2]) else None

    @property
    def dequantizes(self) -> bool:
        return self.node.op_type == "DequantizeLinear"

    @property
    def partner(self) -> "Quantizer | None":
        """The QuantizeLinear whose result this node dequantizes."""
        before = Quantizer.of(operand(self.node, 0).producer()) if self.dequantizes else None
        return before if before and not before.dequantizes else None

    @property
    def tensor(self) -> ir.Value:
        """The float tensor before the pair, or else the weights that are stored quantized."""
        return operand((self.partner or self).node, 0)

    @property
    def scales(self) -> np.ndarray | None:
        scales = _stated(operand(self.node, 1))
        return None if scales is None else scales.astype(np.float32)

    @property
    def zero_points(self) -> np.ndarray | None:
        given = optional(self.node, 2)
        points = np.zeros(()) if given is None else _stated(given)
        return None if points is None else points.astype(np.float32)

    @property
    def axis(self) -> int:
        """The axis along which several scales lie."""
        return self.node.attributes.get_int("axis", 1) % (len(self.tensor.shape or ()) or 2)

    @property
    def dtype(self) -> ir.DataType | None:
        """The quantized type. Where none is stated, ONNX means uint8, but TensorRT's parser takes int8."""
        if (zero_point := optional(self.node, 2)) is not None:
            return zero_point.dtype if (stated := _stated(zero_point)) is None else ir.tensor(stated).dtype
        if self.dequantizes:
            return self.partner.dtype if self.partner else self.tensor.dtype
        declared = self.node.attributes.get_int("output_dtype", 0)
        return ir.DataType(declared) if declared else None


def quantizers(graph: ir.Graph) -> list[Quantizer]:
    return list(filter(None, map(Quantizer.of, graph.all_nodes())))


def stored_types(model: Model) -> set[ir.DataType]:
    """The types that the model's Q/DQ nodes quantize to."""
    return {each.dtype or ir.DataType.INT8 for each in quantizers(model.ir.graph)}


def is_quantized(model: Model) -> bool:
    return model.has_qdq or bool(_integer_nodes(model))


def private_qdq(model: Model) -> list[str]:
    """The operators, such as TRT_FP8QuantizeLinear, that TensorRT defined for formats which ONNX did not yet have."""
    operators = {node.op_type for node in model.ir.graph.all_nodes()}
    return sorted(each for each in operators if _PRIVATE_QDQ.fullmatch(each))


def refuse_private_qdq(model: Model, remedy: str) -> None:
    if operators := private_qdq(model):
        raise CalibError(
            f"{model.name} is quantized with TensorRT's own {operators[0]} nodes, which calib cannot read. {remedy}"
        )


def check_quantizers(model: Model) -> Iterator[Finding]:
    """What TensorRT refuses: one finding for each quantized tensor and each rule that it breaks."""
    found = [("integer-operator", node.name or name_of(node.outputs[0])) for node in _integer_nodes(model)]
    for each in quantizers(model.ir.graph):
        broken = {
            "unsigned-type": each.dtype == ir.DataType.UINT8,
            "wide-type": each.dtype in _WIDE_TYPES,
            "zero-point": each.zero_points is not None and each.zero_points.any(),
            "unusable-scale": each.scales is not None and not (each.scales > 0).all(),
        }
        found += [(rule, name_of(each.tensor)) for rule, is_broken in broken.items() if is_broken]
    for rule, name in dict.fromkeys(found):
        message, settings = _FAULTS[rule]
        remedy = f"In ONNX Runtime, use {settings}. Or quantize" if settings else "Quantize"
        yield Finding(rule, "error", name, message, f"{remedy} the float model with `calib tune`.")


def _integer_nodes(model: Model) -> list[ir.Node]:
    return [node for node in model.ir.graph.all_nodes() if node.op_type.startswith(_INTEGER_OPERATORS)]


def _stated(value: ir.Value) -> np.ndarray | None:
    """A constant, also behind the Identity and Cast nodes that exporters leave where nothing has folded them."""
    node = value.producer()
    if node is None or node.op_type not in ("Identity", "Cast"):
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()
    source = _stated(operand(node, 0))
    if source is None or node.op_type == "Identity":
        return source
    return source.astype(ir.DataType(node.attributes.get_int("to", 0)).numpy())
