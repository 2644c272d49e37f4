"""Reading trtexec's JSON. The entries are cut-down rewritings of the kinds that published files hold."""

import json
import re

import pytest

from calib.trt.kernels import KernelIndex, kernels_in_json
from tests.support import gaussian, save_model

INT8 = "Thirty-two wide channel vectorized row major Int8 format"
FP16 = "Channel major FP16 format where channel % 8 == 0"
FP32 = "Row major linear FP32"
DYNAMIC = "N/A due to dynamic shapes"


def entry(
    name, kind, reads, writes=FP32, *, nodes=(), shapes=([1, 16, 8, 8],) * 2, key="Format/Datatype", **more
):
    return {
        "Name": name,
        "LayerType": kind,
        "Inputs": [{"Name": f"to {name}", "Dimensions": shapes[0], key: each} for each in reads],
        "Outputs": [{"Name": f"from {name}", "Dimensions": shapes[1], key: writes}],
        "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes),
        **more,
    }


def kernels(*entries):
    return kernels_in_json(json.dumps({"Layers": entries}))


ENGINE = [
    entry("Reformatting CopyNode for Input Tensor 0 to conv1 + relu1", "Reformat", [FP32]),
    entry("conv1 + relu1", "CaskConvolution", [INT8]),
    entry("conv1 + relu1 [profile 1]", "CaskConvolution", [FP32], nodes=["other profile"]),
    entry("conv11 + add", "CaskConvolution", [FP16, INT8]),
    entry("left + relu2 || right", "CaskConvolution", ["Int8"]),
    entry("__myl_MulMinMaxRouCas_myl0_1", "kgen", ["Int8"], key="Datatype", nodes=["fc[0]"]),
    entry("__myl_Fc", "gemm", ["BFloat16"], key="Datatype", nodes=["fc[0]", "b"]),
    entry("value+key_myl0_8", "gemm", ["FP8"]),
    entry("__myl_FcAddErfMul_myl0_9", "runtime_fusion", ["Int8"], nodes=["mlp"]),
    entry("__myl_CastMulFc_myl0_8", "runtime_fusion", ["Int8", "Half"], "Half", nodes=["widened"]),
    entry("_gemm_mha_v2_myl0_12", "kgen", ["Bool", "Half"], nodes=["scores"]),
    entry("{ForeignNode[conv7...conv9]}", "DLA", [INT8], nodes=["conv8"]),
    entry("{ForeignNode[first...last + (Unnamed Layer* 9) [Shuffle]]}", "Myelin", ["Int32"], FP16),
    entry("by weights", "CaskConvolution", [DYNAMIC], DYNAMIC, Weights={"Type": "Int8", "Count": 9}),
    entry(
        "by tactic",
        "CaskGemmConvolution",
        [DYNAMIC],
        DYNAMIC,
        TacticName="sm80_xmma_gemm_f16f16_f16f32_f32_tn",
    ),
    entry("by nothing", "CaskConvolution", [DYNAMIC], DYNAMIC),
    "a bare name",
]


@pytest.mark.parametrize(
    ("precision", "layers"),
    [
        ("int8", ["conv1", "left", "right", "mlp", "conv8", "by weights"]),
        ("fp8", ["value", "key"]),
        ("bf16", ["fc[0]"]),
        ("fp16", ["conv11", "widened", "scores", "middle", "by tactic"]),
        ("unknown", ["conv", "before", "after", "by nothing", "other profile"]),
    ],
)
def test_a_layer_has_the_precision_of_the_kernel_that_computes_it(precision, layers):
    index = KernelIndex(kernels(*ENGINE), ["before", "first", "middle", "last", "after"])
    assert {layer: index.precision_of(layer) for layer in layers} == dict.fromkeys(layers, precision)


@pytest.mark.parametrize(
    ("name", "kind", "roles"),
    [
        ("QuantizeLinear_2", "Reformat", ["reformat"]),
        ("__myl_MulMinMaxRounCast_myl0_2", "kgen", ["reformat"]),
        ("__myl_TraRes_myl0_2", "kgen", ["reformat"]),
        ("__myl_Mul_myl0_2", "kgen", ["other"]),
        ("__myl_AddReluMulMinMaxRounCast_myl0_2", "kgen", ["other"]),
        ("Reformatting CopyNode for Input Tensor 0 to fc", "NoOp", []),
    ],
)
def test_roles(name, kind, roles):
    assert [kernel.role for kernel in kernels(entry(name, kind, [FP32]))] == roles


WEIGHTS = {"Type": "Int8", "Count": 32 * 16 * 9}


@pytest.mark.parametrize(
    ("kind", "shapes", "more", "count"),
    [
        ("CaskConvolution", ([2, 16, 8, 8], [2, 32, 4, 4]), {"Weights": WEIGHTS}, 2 * 16 * 4608),
        ("CaskConvolution", ([-1, 16, 8, 8], [-1, 32, 4, 4]), {"Weights": WEIGHTS}, 16 * 4608),
        ("CaskConvolution", ([1, 16, -1, -1], [1, 32, -1, -1]), {"Weights": WEIGHTS}, None),
        ("CaskDeconvolutionV2", ([1, 16, 4, 4], [1, 32, 8, 8]), {"Weights": WEIGHTS}, 16 * 4608),
        (
            "ConvActPool",
            ([1, 16, 8, 8], [1, 32, 2, 2]),
            {"ConvWeights": WEIGHTS, "ConvStride": [2, 2]},
            16 * 4608,
        ),
        ("gemm", ([1, 7, 16], [1, 7, 32]), {}, 7 * 16 * 32),
    ],
)
def test_multiply_adds_without_a_model(kind, shapes, more, count):
    assert kernels(entry("layer", kind, [INT8], shapes=shapes, **more))[0].multiply_adds == count


TIMES = {"copy": 2, "first + relu": 1, "second": 4, "pool": 1}


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """layers.json and profile.json, of an engine of m.onnx whose second convolution has thrice the work."""
    monkeypatch.chdir(tmp_path)
    layers = [
        entry("copy", "Reformat", [FP32], INT8),
        entry("first + relu", "CaskConvolution", [INT8], Weights={"Type": "Int8", "Count": 256}),
        entry("second", "CaskConvolution", [FP32], Weights={"Type": "Float", "Count": 768}),
        entry("pool", "CaskPooling", [FP32]),
    ]
    (tmp_path / "layers.json").write_text(json.dumps({"Layers": layers, "Bindings": ["x", "y"]}))
    times = [{"name": name, "timeMs": 9 * ms, "averageMs": ms} for name, ms in TIMES.items()]
    (tmp_path / "profile.json").write_text(json.dumps([{"count": 9}, *times]), encoding="utf-16")
    save_model(
        "m.onnx",
        "g (float[N, 16, 8, 8] x) => (float[N, 48, 8, 8] y) { [first] a = Conv(x, v) [second] y = Conv(a, w) }",
        v=gaussian(16, 16, 1, 1),
        w=gaussian(48, 16, 1, 1),
    )
    return tmp_path


@pytest.mark.parametrize("model", [[], ["m.onnx"]])
def test_an_engine_from_elsewhere_is_explained_with_its_times(install, cli, exported, model):
    install()
    words = ["build", *model, "--layer-info", "layers.json", "--profile", "profile.json"]
    result = json.loads(cli(*words, "--format", "json").out)
    assert result["multiply_add_shares"] == {"int8": 0.25, "fp32": 0.75}
    assert (result["int8_layers"], result["fallbacks"]) == (1, ["second"])
    assert {kernel["name"]: kernel["ms"] for kernel in result["kernels"]} == TIMES
    assert [(each["rule"], each["severity"]) for each in result["findings"]] == [
        ("float-layers", "warning"),
        ("fp32-rest", "warning"),
        ("reformats", "warning"),
    ]
    text = cli(*words).out
    assert "Multiply-adds: 25% in INT8, 75% in FP32.\nOther kernels: 1 in FP32.\nTime: 8 ms" in text
    assert "1 of 4 kernels, with 25% of the time, runs only to reformat or requantize: 'copy'." in text


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("layers.json", '{"Layers": [{"Name": "a"', "is cut off, or is not JSON"),
        ("layers.json", "", "is cut off, or is not JSON"),
        ("layers.json", '{"conv": [0, 1]}', "is not what trtexec writes for --exportLayerInfo"),
        ("layers.json", '[{"count": 1}]', "is not what trtexec writes for --exportLayerInfo"),
        ("layers.json", '{"Layers": [{"Name": 1, "LayerType": 2}]}', "is not what trtexec writes"),
        ("layers.json", '{"Layers": ["conv + relu"]}', "has no details.*--profilingVerbosity=detailed"),
        ("profile.json", '{"Layers": []}', "is not what trtexec writes for --exportProfile"),
        ("profile.json", '[{"startEnqMs": 1}]', "is not what trtexec writes for --exportProfile"),
        ("profile.json", '[{"name": "z", "averageMs": 1}]', "times other layers than layers.json lists"),
    ],
)
def test_a_wrong_file_gets_one_error(cli, exported, file, text, message):
    (exported / file).write_text(text)
    outcome = cli("build", "--layer-info", "layers.json", "--profile", "profile.json")
    assert (outcome.code, outcome.out) == (2, "")
    assert re.fullmatch(f"error: {file} {message}.*\n", outcome.err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx", "the engine to write with -o"),
        ("m.onnx -o e --profile profile.json", "needs --layer-info"),
        ("m.onnx -o e --layer-info layers.json", "explains an existing engine"),
        ("--layer-info layers.json --report layers.json", "is also an input"),
        ("other.onnx --layer-info layers.json", "No layer of other.onnx is in that engine"),
    ],
)
def test_flags_that_do_not_go_together(cli, exported, words, message):
    save_model("other.onnx", "g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=gaussian(4, 4))
    assert message in cli("build", *words.split()).err


def test_float_work_that_is_not_counted_is_not_called_nothing(cli, exported):
    layers = [
        entry("conv", "CaskConvolution", [INT8], Weights={"Type": "Int8", "Count": 256}),
        entry("lstm", "Myelin", [FP16], FP16),
    ]
    (exported / "layers.json").write_text(json.dumps({"Layers": layers}))
    text = cli("build", "--layer-info", "layers.json").out
    assert "warning: Some layers of unknown cost are not quantized: 'lstm'." in text


def test_time_that_belongs_to_no_kernel_is_not_dropped_in_silence(cli, exported):
    words = ("build", "--layer-info", "layers.json", "--profile", "profile.json")
    assert cli(*words).err == ""
    times = [{"name": name, "averageMs": ms} for name, ms in {**TIMES, "stranger": 3}.items()]
    (exported / "profile.json").write_text(json.dumps(times))
    assert "3 ms are left out, since layers.json has no kernel for 'stranger'" in cli(*words).err
