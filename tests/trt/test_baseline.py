"""An engine against its baseline. The made-up engines have the shape of those that NVIDIA's Engine Explorer ships."""

import json

import pytest

import calib
from tests.support import gaussian, save_model
from tests.trt.test_kernels import FP16, FP32, INT8, entry


def conv(name, reads, writes=None, size=100, **more):
    return entry(name, "CaskConvolution", [reads], writes or reads, Weights={"Count": size}, **more)


def reformat(name):
    return entry(name, "Reformat", [FP16], INT8)


def export(folder, name, *timed):
    """trtexec's two files, for pairs of a kernel and its milliseconds."""
    paths = folder / f"{name}.layers.json", folder / f"{name}.profile.json"
    paths[0].write_text(json.dumps({"Layers": [kernel for kernel, _ in timed]}))
    paths[1].write_text(json.dumps([{"name": kernel["Name"], "averageMs": ms} for kernel, ms in timed]))
    return paths


def compared(folder, ours, theirs, **options):
    layers, profile = export(folder, "fp16", *theirs)
    files = export(folder, "int8", *ours)
    return calib.explain_engine(*files, baseline_layer_info=layers, baseline_profile=profile, **options)


BASELINE = [
    (conv("Conv_0 + Relu_1", FP16, size=10), 0.11),
    (conv("Conv_2", FP16), 0.05),
    (conv("Conv_3", FP16), 0.05),
]
# Another export of the same network, in which Conv_2 is another layer.
ENGINE = [
    (reformat("QuantizeLinear_0"), 0.06),
    (conv("stem.weight + QuantizeLinear_1 + Conv_2", INT8, FP32, size=10), 0.2),
    (reformat("QuantizeLinear_4"), 0.03),
    (conv("a.weight + QuantizeLinear_5 + Conv_6 + Relu_7", INT8), 0.035),
    (conv("b.weight + QuantizeLinear_8 + Conv_9", INT8), 0.025),
]


def test_only_a_layer_that_would_gain_in_float_is_to_be_excluded(tmp_path):
    """Conv_6 is slower only by its reformat, which would move to its output."""
    engine = compared(tmp_path, ENGINE, BASELINE)
    result = engine.to_dict()["comparison"]
    assert (result["speedup"], result["baseline_precision"]) == (pytest.approx(0.21 / 0.35), "fp16")
    assert [(each["name"], each["ms"], each["baseline_ms"]) for each in result["slower"]] == [
        ("Conv_2", pytest.approx(0.26), 0.11),
        ("Conv_6", pytest.approx(0.065), 0.05),
    ]
    assert result["exclude"] == ["Conv_2"]
    assert [each.rule for each in engine.findings[:2]] == ["no-faster", "slower-layers"]


def test_a_faster_engine_draws_no_finding_whatever_the_noise(tmp_path):
    times = 0.05, 0.051, 0.02
    engine = compared(
        tmp_path,
        [
            (conv(k["Name"], INT8, size=k["Weights"]["Count"]), ms)
            for (k, _), ms in zip(BASELINE, times, strict=True)
        ],
        BASELINE,
    )
    assert (engine.comparison.speedup, engine.findings) == (pytest.approx(0.21 / 0.121), [])


def test_a_layer_without_a_time_does_not_pass_for_a_gain(tmp_path):
    layers, profile = export(tmp_path, "fp16", *BASELINE)
    ours = export(tmp_path, "int8", *ENGINE)
    ours[1].write_text(
        json.dumps([each for each in json.loads(ours[1].read_text()) if each["averageMs"] != 0.2])
    )
    with pytest.warns(calib.CalibWarning, match="no time for 'stem"):
        calib.explain_engine(*ours, baseline_layer_info=layers, baseline_profile=profile)


def test_advice_is_never_to_allow_fp16_where_it_is_in_use(tmp_path):
    others = [(entry(f"Softmax_{n}", "SoftMax", [FP32], FP32), 0.1) for n in range(4)]
    for kernels, is_advised in ((others, True), (BASELINE + others, False)):
        findings = calib.explain_engine(*export(tmp_path, "e", *kernels)).findings
        assert ["Build with" in each.remedy for each in findings if each.rule == "fp32-rest"] == [is_advised]


def test_merged_layers_are_compared_together_and_their_patterns_work(cli, tmp_path):
    text = """g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
        ["left[0]"] a = Conv(x, w)  ["right one"] b = Conv(x, w)  c = Add(a, b)  [last] y = Conv(c, w) }"""
    model = save_model(tmp_path / "m.onnx", text, w=gaussian(16, 16, 1, 1))
    ours = export(
        tmp_path,
        "int8",
        (conv("left[0]", INT8), 0.3),
        (conv("right one", INT8), 0.3),
        (conv("last", INT8), 0.05),
    )
    theirs = export(
        tmp_path, "fp16", (conv("left[0] || right one", FP16, size=200), 0.4), (conv("last", FP16), 0.4)
    )
    flags = "--layer-info", "--profile", "--baseline-layer-info", "--baseline-profile"
    outcome = cli("build", model, *(word for pair in zip(flags, ours + theirs, strict=True) for word in pair))
    assert outcome.out.startswith("The engine is 1.23 times as fast as its FP16 baseline")
    assert "To try: --exclude 'left[0]' --exclude 'right one'\n" in outcome.out
    exported = calib.export(model, calib.Table(dict.fromkeys("xabcy", 0.1)), exclude=["left[0]", "right one"])
    assert set(exported.float_layers) == {"left[0]", "right one"}


def test_an_unfair_baseline_is_named(tmp_path):
    in_fp32 = [(conv(kernel["Name"], FP32, size=kernel["Weights"]["Count"]), 1) for kernel, _ in BASELINE]
    assert compared(tmp_path, ENGINE, in_fp32).findings[0].rule == "fp32-baseline"
    with pytest.warns(calib.CalibWarning, match="8 times the engine's multiply-adds"):
        compared(tmp_path, ENGINE, [(conv("Conv_0", FP16, size=8 * 210), 1)])


def test_a_comparison_needs_all_four_files_and_some_time(tmp_path):
    layers, profile = export(tmp_path, "e", *ENGINE)
    with pytest.raises(calib.CalibError, match="Give all of profile, baseline_layer_info, baseline_profile"):
        calib.explain_engine(layers, profile, baseline_profile=profile)
    with pytest.raises(calib.CalibError, match="holds no time"):
        compared(tmp_path, [(kernel, 0) for kernel, _ in ENGINE], BASELINE)


@pytest.mark.parametrize(("first", "rules"), [(FP16, []), (INT8, ["quantized-anyway"])])
def test_the_table_says_which_layers_are_meant_to_be_in_float(files, first, rules):
    paths = export(files, "e", (conv("first", first), 1), (conv("second", INT8), 1))
    engine = calib.explain_engine(*paths, model="m.onnx", table=calib.Table({"a": 1, "r": 1, "y": 1}))
    assert [each.rule for each in engine.findings] == rules
