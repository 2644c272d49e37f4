"""The measured figures are those that NVIDIA's Engine Explorer publishes, in TensorRT 10.0's repository."""

from dataclasses import replace

import numpy as np
import pytest

from calib.graph.edits import Editor
from calib.graph.load import load_model
from calib.graph.patterns.layers import find_layers
from calib.quantize.plan.cache import place_as_cache
from calib.quantize.plan.placement import place
from calib.quantize.plan.plan import Plan, node_of
from calib.quantize.plan.speed import Costs
from tests.graphs import encoder, padded
from tests.support import save_model


class Net:
    """Writes a classifier of 224-pixel images. Only its shapes matter, so the weights are zero."""

    def __init__(self):
        self.lines, self.weights, self.channels = [], {}, {"x": 3}

    def node(self, op, *inputs):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {op} ({', '.join(inputs)})")
        self.channels[name] = self.channels[inputs[0]]
        return name

    def conv(self, x, channels, size, stride=1, groups=1):
        weights = f"w{len(self.lines)}"
        self.weights[weights] = np.zeros((channels, self.channels[x] // groups, size, size), "f")
        name = self.node(f"Conv <pads={[size // 2] * 4}, strides={[stride] * 2}, group={groups}>", x, weights)
        self.channels[name] = channels
        return name

    def load(self, x, path, batch):
        self.weights["fc"] = np.zeros((self.channels[x], 1000), "f")
        flat = self.node("Flatten", self.node("GlobalAveragePool", x))
        body = "\n".join([*self.lines, f"y = Gemm ({flat}, fc)"])
        text = f"net (float[{batch},3,224,224] x) => (float[{batch},1000] y) {{ {body} }}"
        return load_model(save_model(path, text, **self.weights))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    net = Net()
    x = net.node("Relu", net.conv("x", 64, 7, 2))
    x = net.node("MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", x)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // net.channels[x]
        branch = net.conv(net.node("Relu", net.conv(x, channels, 3, stride)), channels, 3)
        x = net.node("Relu", net.node("Add", branch, x if stride == 1 else net.conv(x, channels, 1, stride)))
    return net.load(x, tmp_path_factory.mktemp("resnet") / "m.onnx", 32)


@pytest.fixture(scope="module")
def mobilenet(tmp_path_factory):
    net = Net()
    x = net.node("Relu", net.conv("x", 32, 3, 2))
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for channels, blocks, stride in stages:
        for block in range(blocks):
            wide = x if channels == 16 else net.node("Relu", net.conv(x, 6 * net.channels[x], 1))
            width = net.channels[wide]
            spatial = net.node("Relu", net.conv(wide, width, 3, 1 if block else stride, width))
            narrow = net.conv(spatial, channels, 1)
            x = net.node("Add", narrow, x) if block else narrow
    return net.load(
        net.node("Relu", net.conv(x, 1280, 1)), tmp_path_factory.mktemp("mobilenet") / "m.onnx", 1
    )


def plan_of(model, *, without=()):
    """Every layer in INT8, but no Q/DQ nodes on the inputs of the operators in `without`."""
    plan = place(model, find_layers(model.ir.graph), dict.fromkeys(model.activations, 1.0))
    specs = {e: spec for e, spec in plan.specs.items() if node_of(model, e.reader).op_type not in without}
    return replace(plan, specs=specs)


def in_float(model):
    layers = tuple(find_layers(model.ir.graph))
    return Plan({}, layers, {layer.name: "" for layer in layers})


def test_resnet_variants_rank_as_they_were_measured(resnet):
    costs = Costs(resnet)
    measured = [  # The plan, its milliseconds and its reformats, from the slowest to the fastest.
        (plan_of(resnet, without=("Add", "MaxPool", "GlobalAveragePool")), 0.883, 12),
        (in_float(resnet), 0.862, 2),
        (plan_of(resnet, without=("GlobalAveragePool",)), 0.546, 3),
        (plan_of(resnet), 0.500, 1),
    ]
    estimates = [costs.estimate(plan) for plan, _, _ in measured]
    assert estimates == sorted(estimates, key=lambda each: -each.cost)
    for estimate, (_, ms, reformats) in zip(estimates, measured, strict=True):
        assert estimate.cost == pytest.approx(ms / 0.862, abs=0.1)
        assert estimate.reformats == pytest.approx(reformats, rel=0.2)
    assert "unlikely" in costs.forecast(measured[0][0])
    assert " likely to be faster" in costs.forecast(measured[-1][0])


def test_mobilenet_variants_rank_as_they_were_measured(mobilenet):
    costs = Costs(mobilenet)
    naive = costs.estimate(plan_of(mobilenet, without=("Add", "GlobalAveragePool")))
    residual = costs.estimate(plan_of(mobilenet, without=("GlobalAveragePool",)))
    assert residual.cost / naive.cost == pytest.approx(0.258 / 0.351, abs=0.1)
    assert (naive.reformats, residual.reformats) == pytest.approx((18, 3), abs=1)


def test_multiply_adds_are_those_of_one_sample(resnet, mobilenet):
    assert sum(Costs(resnet).macs.values()) == pytest.approx(1.814e9, rel=1e-3)
    assert sum(Costs(mobilenet).macs.values()) == pytest.approx(300.8e6, rel=1e-3)


def test_a_missing_line_costs_a_cache_its_boundaries(resnet):
    costs, layers = Costs(resnet), find_layers(resnet.ir.graph)
    scales = dict.fromkeys(resnet.activations, 1.0)
    whole = costs.estimate(place_as_cache(resnet, layers, scales))
    del scales["t4"]  # Between the two convolutions of the first block.
    holed = costs.estimate(place_as_cache(resnet, layers, scales))
    assert (whole.reformats, whole.quantized_share) == (1, 1)
    assert holed.reformats > whole.reformats
    assert whole.cost < holed.cost < 1


def test_a_smoothing_mul_costs_a_kernel_that_fp16_lacks(mobilenet):
    costs, edited = Costs(mobilenet), mobilenet.with_graph(mobilenet.copy_ir())
    layer = [node for node in edited.ir.graph if node.op_type == "Conv"][-5]
    tensor = layer.inputs[0]
    editor = Editor(edited.ir.graph)
    gains = editor.add_constant("gains", np.ones((tensor.shape[1], 1, 1), "f"))
    layer.replace_input_with(0, editor.add_node_after(tensor, "Mul", [tensor, gains], "smoothed"))
    smoothed = edited.with_graph(edited.ir)
    after = costs.of_rewritten(smoothed).estimate(plan_of(smoothed))
    assert after.unfused == 1
    assert after.cost - costs.cost(plan_of(mobilenet)) == pytest.approx(
        costs.of_multiplying(tensor.name), rel=0.1
    )


def test_int8_is_advised_against_where_attention_rules(tmp_path):
    model = load_model(encoder(tmp_path / "m.onnx"))
    long, short = (Costs(model, padded(1, length=length)) for length in (2048, 16))
    assert "unlikely to be faster" in long.forecast(plan_of(model))
    assert "attention" in long.forecast(plan_of(model))
    assert "attention" not in short.forecast(plan_of(model))


def test_no_gain_is_promised_for_a_tiny_model(tmp_path):
    text = "m (float[1,4] x) => (float[1,4] y) { y = MatMul (x, w) }"
    model = load_model(save_model(tmp_path / "m.onnx", text, w=np.eye(4, dtype="f")))
    assert "unlikely" in Costs(model).forecast(plan_of(model))
