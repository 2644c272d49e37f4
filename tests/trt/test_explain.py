"""What `build` says of real TensorRT-RTX engines, and that `lint` foretells it without a builder."""

import json

import numpy as np
import pytest

import calib
from calib.graph.load import load_model
from calib.graph.patterns.attention import find_attention
from calib.graph.patterns.layers import Edge
from calib.graph.saving import save
from calib.quantize.plan.read_qdq import read_qdq
from calib.quantize.plan.write_qdq import simulated
from tests.graphs import minmax
from tests.support import gaussian, save_model
from tests.trt.qdq_models import FP8, attention, convolution, private_convolution, qdq_model

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")

IN_FLOAT = ("float-layer", "weight-axis", "activation-axis")


@pytest.fixture
def built(rtx, cli, tmp_path):
    """Builds a model, checks lint's forecast against the engine, and gives the engine's JSON."""

    def build(path, *flags):
        outcome = cli("build", path, "-o", tmp_path / "e", "--arch", "sm_89", "--format", "json", *flags)
        assert outcome.code == 0, outcome.err
        engine, findings = json.loads(outcome.out), calib.lint(path)
        assert {each.tensor for each in findings if each.rule in IN_FLOAT} == set(engine["fallbacks"])
        foretold = [each.rule == "fused-attention" for each in findings if each.rule.endswith("-attention")]
        assert foretold == [block["fused"] for block in engine["attention"]]
        assert "unknown" not in {layer["precision"] for layer in engine["layers"]}
        return engine

    return build


@pytest.mark.parametrize(
    ("options", "fused_in", "cause"),
    [
        ({}, "int8", None),
        ({"stored": FP8, "tokens": 577, "size": 80}, "fp8", None),
        ({"stored": FP8, "quantized": "q kt p v"}, "fp8", None),
        ({"quantized": "joined", "guard": True}, "fp16", None),
        ({"quantized": "joined", "dtype": np.float32}, None, None),
        ({"quantized": "q kt p v"}, None, "it has no Q/DQ nodes on its output"),
        ({"quantized": "q kt joined"}, None, "it has no Q/DQ nodes on the Softmax's output or V"),
        ({"guard": True}, None, "IsNaN and Where follow its Softmax"),
        ({"size": 80}, None, "its head size is 80"),
        ({"tokens": 577}, None, "it has 577 tokens, over 512"),
    ],
)
def test_attention(built, tmp_path, options, fused_in, cause):
    engine = built(attention(tmp_path / "m.onnx", **options))
    (block,) = engine["attention"]
    assert (block["precision"] if block["fused"] else None, block["cause"]) == (fused_in, cause)
    assert ("unfused-attention" in {each["rule"] for each in engine["findings"]}) == (fused_in is None)


def test_shares_count_multiply_adds_and_not_layers(built, tmp_path):
    # At 128 tokens the two products of attention match the four projections of width 64.
    engine = built(attention(tmp_path / "m.onnx", quantized="joined", tokens=128))
    assert engine["multiply_add_shares"] == {"int8": 0.5, "fp16": 0.5}


@pytest.mark.parametrize(("dtype", "rest"), [(np.float32, "fp32"), (np.float16, "fp16")])
def test_the_rest_has_the_model_s_type_and_fp32_draws_a_warning(built, tmp_path, dtype, rest):
    text = """g (float[1, 64, 64] x) => (float[1, 64, 64] y) {
        a = MatMul(~x, ~w)
        b = Softmax(a)
        y = LayerNormalization(b, gain)
    }"""
    engine = built(qdq_model(tmp_path / "m.onnx", text, dtype=dtype, w=gaussian(64, 64), gain=gaussian(64)))
    assert {each["precision"] for each in engine["kernels"] if each["role"] == "other"} == {rest}
    warnings = [each["rule"] for each in engine["findings"] if each["severity"] == "warning"]
    assert warnings == ["fp32-rest"] * (rest == "fp32")


CHANNELS = np.full(32, 0.05), np.zeros(32, np.int8)


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"grids": {"w": (*CHANNELS, 0)}}, "int8"),
        ({"grids": {"w": (*CHANNELS, 1)}}, "fp32"),
        ({"grids": {"x": (*CHANNELS, 1)}}, "fp32"),
        ({"stored": FP8}, "fp8"),
    ],
)
def test_convolutions(built, tmp_path, options, precision):
    assert built(convolution(tmp_path / "m.onnx", **options))["multiply_add_shares"] == {precision: 1}


def test_a_model_with_a_shape_as_input(built, tmp_path):
    text = """g (float[1, 32, 8, 8] x, int64[4] size) => (float[1, 32, H, W] y) {
        [small] a = Conv(x, w)
        big = Resize(a, "", "", size)
        [large] y = Conv(~big, ~w)
    }"""
    engine = built(
        qdq_model(tmp_path / "m.onnx", text, w=gaussian(32, 32, 1, 1)), "--shapes", "size:1x32x16x16"
    )
    assert engine["multiply_add_shares"] == {"int8": 0.8, "fp32": 0.2}


@pytest.mark.parametrize(
    ("text", "layer", "fused"),
    [
        ("[n] y = Attention(q, k, v)", {"precision": "fp16", "multiply_adds": 2 * 2 * 64 * 64 * 32}, [True]),
        (
            '[n] y = Einsum<equation = "abcd,de->abce">(q, w)',
            {"precision": "fp16", "multiply_adds": None},
            [],
        ),
        (
            "y = If(c) <then_branch = t () => (float16[1, 2, 64, 32] a) { [n] a = MatMul(q, w) }, "
            "else_branch = e () => (float16[1, 2, 64, 32] b) { b = Relu(q) }>",
            {"precision": "fp16", "multiply_adds": None},
            [],
        ),
    ],
)
def test_layers_that_are_one_node_or_inside_a_branch(rtx, cli, tmp_path, text, layer, fused):
    inputs = ", ".join(f"float16[1, 2, 64, 32] {name}" for name in "qkv")
    text = f"g ({inputs}, bool c) => (float16[1, 2, 64, 32] y) {{ {text} }}"
    model = save_model(tmp_path / "m.onnx", text, opset=23, w=gaussian(32, 32).astype(np.float16))
    engine = json.loads(cli("build", model, "-o", tmp_path / "e", "--arch", "sm_89", "--format", "json").out)
    assert (engine["layers"], [each["fused"] for each in engine["attention"]]) == (
        [{"name": "n", **layer}],
        fused,
    )


def test_minilm_with_and_without_fused_attention(built, minilm, tmp_path):
    ids = np.random.default_rng(0).integers(1000, 9000, (4, 32))
    table = minmax(minilm, [{"input_ids": ids, "attention_mask": np.ones_like(ids)}])
    calib.export(minilm, table, path := tmp_path / "q.onnx", fp16=True)
    sizes = {"--min-shapes": "1x8", "--shapes": "1x64", "--max-shapes": "4x128"}
    flags = [f"{flag}=input_ids:{size},attention_mask:{size}" for flag, size in sizes.items()]

    engine = built(path, *flags)
    assert [(each["fused"], each["precision"]) for each in engine["attention"]] == [(True, "int8")] * 6
    assert sum(layer["multiply_adds"] for layer in engine["layers"]) == 6 * 64 * 384 * (12 * 384 + 2 * 64)
    assert (engine["multiply_add_shares"], engine["int8_layers"]) == ({"int8": 1}, 48)
    assert not [each for each in engine["findings"] if each["severity"] == "warning"]

    stripped, plan = read_qdq(load_model(path))
    probabilities = {Edge.into(block.mix, 0) for block in find_attention(stripped.ir.graph)}
    save(simulated(stripped, plan.only(plan.specs.keys() - probabilities)).ir, path)
    engine = built(path, *flags)
    assert [each["fused"] for each in engine["attention"]] == [False] * 6
    assert "Attention is not fused in 6 blocks" in engine["findings"][0]["message"]


def test_tensorrt_s_own_fp8_nodes_count_as_fp8(rtx, cli, tmp_path):
    words = ["build", private_convolution(tmp_path / "m.onnx"), "-o", tmp_path / "e", "--arch"]
    assert "Of 1 weighted layer: 1 in FP8." in cli(*words, "sm_89").out
    assert "is in FP8, which needs a GPU" in cli(*words, "sm_86").err
    for flag in ("--fp16", "--int8"):
        assert f"which calib cannot read. Drop {flag}" in cli(*words, "sm_89", flag).err
