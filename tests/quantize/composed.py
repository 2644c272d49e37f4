"""Composes small random models from the operators that exporters write, at any opset from 9 to 23."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Composer:
    """Grows a graph on a tensor `x` of [batch, channels, height, width], a block at a time."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = int(self.random.integers(9, 24))
        self.nodes, self.constants, self.earlier = [], [], []
        self.x, self.channels, self.count = "x", 4, 0

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, value, dtype=np.float32):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), self.name()))
        return self.constants[-1].name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def weights(self, *shape, inputs):
        return self.constant(self.random.standard_normal(shape) / np.sqrt(inputs))

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, self.pick("", "same", names[0]), **attributes))
        return names[0] if outputs == 1 else names

    def reduce(self, op, x, axes, **attributes):
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.node(op, x, self.ints(*axes), **attributes)
        return self.node(op, x, axes=axes, **attributes)

    def clip(self, x, low, high):
        if self.opset < 11:
            return self.node("Clip", x, min=float(low), max=float(high))
        shape = self.pick((), (1,))
        return self.node("Clip", x, *(self.constant(np.full(shape, each)) for each in (low, high)))

    def convolve(self, x, outputs, groups=1):
        size, inputs = self.pick(1, 3), self.channels // groups
        parameters = [self.weights(outputs, inputs, size, size, inputs=inputs * size**2)]
        parameters += self.pick([], [self.weights(outputs, inputs=9)])
        return self.node("Conv", x, *parameters, group=groups, pads=[size // 2] * 4)

    # Each block takes x to a tensor of the same kind.

    def conv(self):
        outputs = self.pick(4, 6, 16)
        result, self.channels = self.convolve(self.x, outputs), outputs
        return result

    def depthwise(self):
        return self.convolve(self.x, self.channels, self.channels)

    def transposed(self):
        w = self.weights(self.channels, self.channels, 2, 2, inputs=self.channels)
        return self.node("ConvTranspose", self.x, w)

    def normalised(self):
        shape = (4, self.channels)
        parameters = [self.constant(each) for each in self.random.uniform(0.5, 1.5, shape)]
        return self.node("BatchNormalization", self.convolve(self.x, self.channels), *parameters)

    def padded(self):
        pads = [0, 0, 1, 0, 0, 0, 0, 1]
        x = (
            self.node("Pad", self.x, pads=pads)
            if self.opset < 11
            else self.node("Pad", self.x, self.ints(*pads))
        )
        return self.convolve(x, self.channels)

    def activation(self):
        kind = self.pick("Relu", "LeakyRelu", "Tanh", "HardSigmoid", "Elu", "SiLU", "Relu6", "Softmax")
        if kind == "SiLU":
            return self.node("Mul", self.x, self.node("Sigmoid", self.x))
        if kind == "Softmax":
            return self.node(kind, self.x, axis=self.pick(1, 2, 3))
        return self.clip(self.x, 0, 6) if kind == "Relu6" else self.node(kind, self.x)

    def residual(self):
        arm = self.node("Relu", self.convolve(self.x, self.channels))
        return self.node("Add", *self.pick((arm, self.x), (self.x, arm)))

    def pooled(self):
        return self.node(self.pick("MaxPool", "AveragePool"), self.x, kernel_shape=[3, 3], pads=[1] * 4)

    def pyramid(self):
        pooled = self.pooled()
        result = self.node("Concat", self.x, pooled, self.convolve(self.x, self.channels), axis=1)
        self.channels *= 3
        self.x = result
        return self.conv()

    def split(self):
        count = {"num_outputs": 2} if self.opset >= 18 else {}
        first, second = self.node("Split", self.x, outputs=2, axis=1, **count)
        return self.node("Concat", second, self.node("Relu", first), axis=1)

    def resized(self):
        factors = self.pick((2, 2), (1.5, 1.5), *([] if self.opset < 10 else [(0.6, 0.75), (0.6, 1.5)]))
        scales, mode = self.constant([1, 1, *factors]), self.pick("nearest", "linear")
        if self.opset < 11:
            return self.node("Upsample" if self.opset < 10 else "Resize", self.x, scales, mode=mode)
        how = self.pick(
            "half_pixel", "asymmetric", *["tf_half_pixel_for_nn"] * (self.opset < 13 and mode == "nearest")
        )
        rounding = self.pick("floor", "round_prefer_floor")
        return self.node(
            "Resize",
            self.x,
            self.constant([]),
            scales,
            mode=mode,
            nearest_mode=rounding,
            coordinate_transformation_mode=how,
        )

    def resized_by_arithmetic(self):
        """As PyTorch writes `interpolate(size=...)` for old opsets."""
        sizes = self.node(
            "Cast", self.node("Gather", self.node("Shape", self.x), self.ints(2, 3)), to=TensorProto.FLOAT
        )
        scales = self.node(
            "Concat", self.constant([1, 1]), self.node("Div", self.constant([7.01, 7.01]), sizes), axis=0
        )
        if self.opset < 10:
            return self.x
        return self.node("Resize", self.x, *[self.constant([])] * (self.opset > 10), scales)

    def gated(self):
        gate = self.node("Sigmoid", self.convolve(self.node("GlobalAveragePool", self.x), self.channels))
        return self.node("Mul", self.x, gate)

    def unit_length(self):
        length = self.reduce("ReduceL2", x := self.node("Relu", self.x), [1])
        return self.node("Div", x, self.node("Max", length, self.constant(1e-12)))

    def loud(self):
        return self.node(
            "Mul",
            self.convolve(self.node("Mul", self.x, self.constant(1e5)), self.channels),
            self.constant(1e-5),
        )

    def linear(self):
        x, width = self.node("Transpose", self.x, perm=[0, 2, 3, 1]), self.channels
        if self.opset >= 17:
            x = self.node("LayerNormalization", x, self.constant(self.random.uniform(0.2, 4, width)))
        for _ in range(self.pick(1, 2)):
            x = self.node("MatMul", x, self.weights(*self.pick((), (1,)), width, width, inputs=width))
            x = self.node("Add", self.weights(width, inputs=9), x)
        return self.node("Transpose", x, perm=[0, 3, 1, 2])

    def attention(self):
        shape, width = self.node("Shape", self.x), self.channels
        tokens = self.node("Transpose", self.node("Reshape", self.x, self.ints(0, 0, -1)), perm=[0, 2, 1])
        q, k, v = (
            self.node("MatMul", tokens, self.weights(width, width, inputs=width**power))
            for power in (2, 2, 1)
        )
        if self.opset >= 23 and self.pick(True, False):
            mixed = self.node("Attention", q, k, v, q_num_heads=2, kv_num_heads=2)
        else:
            weights = self.node(
                "Softmax", self.node("MatMul", q, self.node("Transpose", k, perm=[0, 2, 1])), axis=2
            )
            if self.pick(True, False):
                weights = self.node("Where", self.node("IsNaN", weights), self.constant(0), weights)
            mixed = self.node("MatMul", weights, v)
        mixed = self.node("MatMul", mixed, self.weights(width, width, inputs=width))
        return self.node("Reshape", self.node("Transpose", mixed, perm=[0, 2, 1]), shape)

    def branched(self):
        def branch(build):
            outer, self.nodes = self.nodes, []
            result = helper.make_tensor_value_info(build(), TensorProto.FLOAT, None)
            graph, self.nodes = helper.make_graph(self.nodes, self.name(), [], [result]), outer
            return graph

        size = self.node("Cast", self.node("Size", self.x), to=TensorProto.FLOAT)
        return self.node(
            "If",
            self.node("Greater", size, self.constant(self.pick(1, 1e8))),
            then_branch=branch(lambda: self.node("Abs", self.x)),
            else_branch=branch(lambda: self.convolve(self.x, self.channels)),
        )

    def sequence(self):
        if self.opset < 11:
            return self.x
        parts = self.node("SplitToSequence", self.x, self.constant(2, np.int64), axis=1)
        return self.node("ConcatFromSequence", parts, axis=1)

    def classified(self):
        flat, transposed = self.node("Flatten", self.node("GlobalAveragePool", self.x)), self.pick(0, 1)
        w = self.weights(*(5, self.channels)[:: 1 if transposed else -1], inputs=self.channels)
        return self.node("Gemm", flat, w, self.weights(5, inputs=9), transB=transposed)


BLOCKS = [
    *("conv", "depthwise", "transposed", "normalised", "padded", "activation", "activation", "residual"),
    *("pooled", "pyramid", "split", "resized", "resized_by_arithmetic", "gated", "unit_length", "loud"),
    *("linear", "attention", "branched", "sequence"),
]


def composed(seed):
    """A model that takes [N, 4, 8, 8], with any of those sizes but the channels free, and its blocks' names."""
    graph = Composer(seed)
    blocks = [
        "conv",
        *(graph.pick(*BLOCKS) for _ in range(graph.pick(2, 3, 5))),
        graph.pick("conv", "classified"),
    ]
    for block in blocks:
        graph.x = getattr(graph, block)()
    shape = [graph.pick(1, "N"), 4, *graph.pick((8, 8), ("H", "W"))]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [
        helper.make_tensor_value_info(graph.x, TensorProto.FLOAT, [None] * (4 if blocks[-1] == "conv" else 2))
    ]
    opsets = [helper.make_opsetid("", graph.opset)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "composed", inputs, outputs, graph.constants),
        opset_imports=opsets,
        ir_version=max(4, helper.find_min_ir_version_for(opsets)),
    )
    onnx.checker.check_model(model)
    return model, blocks
