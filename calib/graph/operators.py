"""The table of what each ONNX operator is. It imports nothing heavy, since statistics consult it too."""

from enum import Flag, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir


class Trait(Flag):
    # A layer: it multiplies by a matrix, which TensorRT can do in 8 bits.
    LAYER = auto()
    CONVOLUTION = auto()
    # It multiplies by matrices inside itself, where no Q/DQ node can go.
    OPAQUE_LAYER = auto()
    # Each output value depends on the input values at its own place, so it fuses with the node before it.
    POINTWISE = auto()
    # A pointwise non-linearity that ends a layer, in a detector's head as anywhere else.
    ACTIVATION = auto()
    # It only cuts off what lies beyond a bound.
    CLAMPS = auto()
    # Its output has a bound, so a model that ends in it gives no logits.
    BOUNDED = auto()
    # It turns logits into scores between 0 and 1.
    SQUASHES = auto()
    # It shares one unit of probability among the classes along an axis.
    SOFTMAX = auto()
    # It brings each vector to one length.
    NORMALISES = auto()
    # Its first output holds exactly the values of its first input.
    REARRANGES = auto()
    # It rearranges without moving a value in memory.
    RESHAPES = auto()
    # Its output holds only values of its inputs, so they can all share one scale.
    SELECTS = auto()
    # Its outputs are parts of its first input.
    SLICES = auto()
    AVERAGES = auto()
    # f(g x) = g f(x) for every positive per-channel gain g.
    HOMOGENEOUS = auto()
    # A small change of its input can swap whole rows of its output.
    PICKS = auto()
    # It sums or raises to a power, so its result may leave the range of float16.
    ACCUMULATES = auto()
    # It reads its input's shape and never its values.
    MEASURES = auto()
    RANDOM = auto()
    # One half of a Q/DQ pair.
    QDQ = auto()


_OPERATORS = {
    Trait.LAYER: "Conv ConvTranspose Gemm MatMul",
    Trait.CONVOLUTION: "Conv ConvTranspose",
    Trait.OPAQUE_LAYER: "Attention DeformConv Einsum GRU LSTM RNN",
    Trait.POINTWISE | Trait.ACTIVATION: "Celu Elu Gelu HardSwish LeakyRelu Mish PRelu Relu Selu Swish",
    Trait.POINTWISE: (
        "Abs Add BatchNormalization Cast Clip Div Erf Exp HardSigmoid Log Max Min Mul Neg Pow Reciprocal Sigmoid "
        "Softplus Softsign Sqrt Sub Tanh Where"
    ),
    Trait.CLAMPS: "Clip Relu",
    Trait.BOUNDED: "Relu Sigmoid Tanh",
    Trait.SQUASHES: "Sigmoid Softmax",
    Trait.SOFTMAX: "LogSoftmax Softmax",
    Trait.NORMALISES: "LayerNormalization LpNormalization RMSNormalization",
    Trait.REARRANGES | Trait.RESHAPES: "Flatten Identity Reshape Squeeze Unsqueeze",
    Trait.REARRANGES: "DepthToSpace SpaceToDepth Transpose",
    Trait.SELECTS: "Dropout GlobalMaxPool MaxPool",
    Trait.SLICES: "Slice Split",
    Trait.AVERAGES: "AveragePool GlobalAveragePool",
    Trait.HOMOGENEOUS: "AveragePool GlobalAveragePool GlobalMaxPool Identity LeakyRelu MaxPool PRelu Relu",
    Trait.PICKS: "ArgMax ArgMin Compress NonMaxSuppression NonZero TopK",
    Trait.ACCUMULATES: "CumSum Pow Range ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare",
    Trait.MEASURES: "Shape Size",
    Trait.RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    Trait.QDQ: "DequantizeLinear QuantizeLinear",
}
_TRAITS: dict[str, Trait] = {}
for _trait, _names in _OPERATORS.items():
    _TRAITS |= {name: _TRAITS.get(name, Trait(0)) | _trait for name in _names.split()}


def operator(node: "ir.Node | None") -> str:
    """The node's type, with its domain unless that is ONNX's own, so that a plugin never passes for a Relu."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_a(op: str, traits: Trait) -> bool:
    """Whether the operator has any of `traits`, whatever its attributes."""
    return bool(_TRAITS.get(op, Trait(0)) & traits)


def has_trait(node: "ir.Node | None", traits: Trait) -> bool:
    """Whether `node` has any of `traits`."""
    if node and operator(node) in ("Resize", "Upsample"):
        return Trait.SELECTS in traits and node.attributes.get_string("mode", "nearest") == "nearest"
    return is_a(operator(node), traits)


def weight_axis(layer: "ir.Node", index: int, rank: int) -> int:
    """The axis that counts the output channels, for weights of that rank at input `index`."""
    if layer.op_type == "MatMul":
        return rank - (1 if index == 1 else 2)
    if layer.op_type == "Gemm":
        return index ^ bool(layer.attributes.get_int("transB" if index == 1 else "transA", 0))
    return 0 if layer.op_type == "Conv" else 1
