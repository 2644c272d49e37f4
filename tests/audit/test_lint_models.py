"""Lint of Q/DQ models, and of models for DLA. tests/trt/test_explain.py holds its forecasts to real engines."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import calib
from tests.graphs import encoder, joined_detector, minmax, padded, residual_net
from tests.support import gaussian, save_model
from tests.trt.qdq_models import FP8, convolution, private_convolution, qdq_model


def found(given, severities=("error", "warning"), **options):
    return [(each.rule, each.tensor) for each in calib.lint(given, **options) if each.severity in severities]


def test_our_own_export_is_clean_in_every_form(net, table, tmp_path):
    exported = calib.export(net, table, tmp_path / "q.onnx")
    assert found(exported) == found(exported.to_proto()) == found(tmp_path / "q.onnx", model=net) == []


@pytest.mark.parametrize(
    ("grids", "expected"),
    [
        ({"x": (0.1, np.int8(3))}, [("zero-point", "x")]),
        ({"x": (0.1, np.uint8(0))}, [("unsigned-type", "x")]),
        ({"w": (np.arange(32), np.zeros(32, np.int8), 0)}, [("unusable-scale", "w")]),
    ],
)
def test_what_tensorrt_refuses(tmp_path, grids, expected):
    assert found(convolution(tmp_path / "m.onnx", grids=grids), ["error"]) == expected


def test_onnx_runtime_s_defaults_are_refused_and_its_settings_for_tensorrt_are_not(net, images, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter([{"x": images[:8]}])

        def get_next(self):
            return next(self.feeds, None)

    def errors():
        return {rule for rule, _ in found(path, ["error"])}

    quantization.quantize_static(net, path := tmp_path / "q.onnx", Reader())
    assert errors() == {"zero-point", "wide-type"}
    settings = {"ActivationSymmetric": True, "QuantizeBias": False}
    quantization.quantize_static(net, path, Reader(), extra_options=settings)
    assert errors() == set()
    quantization.quantize_dynamic(net, path)
    assert errors() == {"integer-operator"}


@pytest.mark.parametrize(
    ("options", "version", "expected"),
    [
        ({"stored": FP8}, "8.6", ["unsupported", "opset"]),
        ({"dtype": np.float16}, "8.5.2", ["unsupported", "opset"]),
        ({"stored": FP8, "dtype": np.float16}, "10.3", []),
    ],
)
def test_each_version_takes_its_own_formats(tmp_path, options, version, expected):
    findings = found(convolution(tmp_path / "m.onnx", **options), trt_version=version)
    assert [rule for rule, _ in findings] == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("b = Relu(a)", []),
        ("b = Relu(~a)", [("broken-fusion", "first")]),
        ("g = Sigmoid(a)\n b = Mul(a, ~g)", [("broken-fusion", "first")]),
        ("b = Add(a, ~x)", []),
        ("b = Add(a, x)", [("float-residual", "first")]),
        ("b = Add(~a, ~x)", [("broken-fusion", "first")]),
        ("b = Concat<axis = 0>(~a, ~x)", []),
        ("wide = Relu(a)\n [join] b = Concat<axis = 0>(~wide, ~x)", [("concat-scales", "join")]),
        ("[half] b = Conv(~a, w)", [("float-layer", "half")]),
    ],
)
def test_what_costs_kernels(tmp_path, lines, expected):
    text = f"""g (float[1, 32, 8, 8] x) => (float[N, 32, 8, 8] y) {{
        [first] a = Conv(~x, ~w)
        {lines}
        [last] y = Conv(~b, ~w)
    }}"""
    model = qdq_model(tmp_path / "m.onnx", text, w=gaussian(32, 32, 1, 1), grids={"wide": (0.2, np.int8(0))})
    assert found(model) == expected


def test_small_layers_are_advice_and_the_first_convolution_is_spared(net, table):
    small = [name for rule, name in found(calib.export(net, table), ["info"]) if rule == "small-layer"]
    assert small == ["first", "second", "shortcut", "fc"]


def test_a_float_model_is_linted_only_for_dla(net):
    with pytest.raises(calib.CalibError, match="has no Q/DQ nodes"):
        calib.lint(net)
    assert found(net, dla=True) == [("dla-fallback", "average"), ("dla-fallback", "flatten")]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Conv<pads = [2, 2, 2, 2], strides = [8, 8]>(x, w)", None),
        ("Conv<strides = [9, 1]>(x, w)", "its strides reach 9, and the limit is 8"),
        ("Conv<pads = [0, 0, 0, 3]>(x, w)", "its padding is not smaller than its kernel"),
        ("Conv(x, x)", "its second input is not constant"),
        ("ConvTranspose<strides = [2, 2]>(x, w)", None),
        ("ConvTranspose<pads = [1, 1, 1, 1]>(x, w)", "its pads reach 1, and the limit is 0"),
        ("MaxPool<kernel_shape = [8, 8]>(x)", None),
        ("MaxPool<kernel_shape = [9, 9]>(x)", "its window is 9 wide, and the limit is 8"),
        ("Concat<axis = -3>(x, x)", None),
        ("Concat<axis = 2>(x, x)", "it does not concatenate along the channel axis, the third from the end"),
        ("Reshape(x, square)", None),
        ("Reshape(x, long)", "it has an axis of size 16,384, and the limit is 8,192"),
        ("Flatten(x)", "its input and output are not both 4-D"),
        ('Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", twice)', None),
        ('Resize<mode = "cubic">(x, "", twice)', "DLA has no cubic resize with half_pixel coordinates"),
        ('Resize<mode = "linear">(x, "", half)', "its scale factors are not whole numbers up to 4"),
        ("Slice(x, one, nine, two, two)", "its steps are not all 1"),
        ("Softmax<axis = 0>(x)", "its axis is the batch axis"),
        ("LRN<size = 4>(x)", "its size is not 3, 5, 7 or 9"),
        ("Pad(x, edges)", "DLA does not support Pad"),
        ("Pad(x, edges)  u = Conv(t, w)", None),
        ("HardSwish(x)", "DLA does not support HardSwish"),
    ],
)
def test_dla_s_restrictions(tmp_path, node, cause):
    numbers = {
        "square": [1, 1, 128, 128],
        "long": [1, 1, 1, -1],
        "one": [1],
        "edges": [0, 0, 1, 1] * 2,
        "two": [2],
        "nine": [9],
    }
    scales = {"twice": np.float32([1, 1, 2, 2]), "half": np.float32([1, 1, 0.5, 0.5])}
    result = "u" if " u = " in node else "t"
    text = f"g (float[1, 16, 32, 32] x) => (float[] y) {{ [n] t = {node}  y = Identity({result}) }}"
    model = onnx.load(save_model(tmp_path / "m.onnx", text, w=gaussian(16, 16, 3, 3), **numbers, **scales))
    messages = [each.message for each in calib.lint(model, dla=True) if each.tensor == "n"]
    assert messages == ([f"'n' runs on the GPU: {cause}."] if cause else [])


def test_on_dla_a_layer_without_lines_leaves_int8(net, table):
    findings = found(calib.Table({name: 1 for name in table if name != "p"}), model=net, dla=True)
    assert [name for rule, name in findings if rule == "dla-fp16"] == ["pool", "first", "shortcut"]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (None, [("dla-qdq", "warning")]),
        ("10.3", [("dla-qdq", "error")]),
        ("11.2", [("unsupported", "error")]),
        ("11.4.1", []),
    ],
)
def test_few_versions_take_qdq_nodes_on_dla(tmp_path, version, expected):
    findings = calib.lint(convolution(tmp_path / "m.onnx"), trt_version=version, dla=True)
    assert [(each.rule, each.severity) for each in findings] == expected


def test_a_reshape_that_changes_nothing_needs_one_line_for_both_sides(tmp_path):
    text = (
        "g (float[N, 4] x) => (float[N, 2, 2] y) { a = Relu(x)  b = Reshape(a, same)  y = Reshape(b, other) }"
    )
    model = save_model(tmp_path / "m.onnx", text, same=[-1, 4], other=[-1, 2, 2])

    def missing(*names, **options):
        findings = calib.lint(calib.Table(dict.fromkeys(names, 1)), model=model, **options)
        return [each.tensor for each in findings if each.rule == "missing-tensor"]

    assert missing("x", "a", "y") == missing("x", "b", "y") == []
    assert missing("x", "y") == ["a", "b"]
    assert missing("x", "a") == ["y"]
    assert missing("x", "a", exclude="y") == []


def test_a_transpose_of_a_free_batch_leaves_dla(tmp_path):
    text = """g (float[N, 4, 8, 8] x) => (float[] y) {
        [kept] t = Transpose<perm = [0, 2, 3, 1]>(x)
        [moved] y = Transpose<perm = [1, 0, 2, 3]>(t)
    }"""
    assert found(save_model(tmp_path / "m.onnx", text), dla=True) == [("dla-fallback", "moved")]


@pytest.mark.parametrize("kind", ["FP8", "INT4"])
def test_tensorrt_s_own_qdq_nodes_are_not_taken_for_float(tmp_path, kind):
    model = private_convolution(tmp_path / "m.onnx", kind)
    for given, options in ((model, {}), (model, {"dla": True}), (calib.Table({"x": 1}), {"model": model})):
        with pytest.raises(calib.CalibError, match=f"quantized with TensorRT's own TRT_{kind}"):
            calib.lint(given, **options)


def test_dla_s_equal_ranges(tmp_path):
    text = """g (float[1, 16, 16, 16] x) => (float[1, 16, 2, 2] y) {
        a = Conv(x, w)  sum = Add(a, x)  y = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(sum)
    }"""
    model = save_model(tmp_path / "m.onnx", text, w=gaussian(16, 16, 1, 1))

    def widened(**scales):
        return found(calib.Table({"x": 1, "a": 1.5, "sum": 2, "y": 2} | scales), model=model, dla=True)

    assert widened() == []
    assert widened(y=0.25) == [("dla-ranges", "y")]
    assert widened(a=8) == [("dla-ranges", "x")]


def test_a_grouped_convolution_is_slow_in_fp8_only(tmp_path):
    text = "g (float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) { [depthwise] y = Conv<group = 32>(~x, ~w) }"
    w = gaussian(32, 1, 1, 1)
    assert found(qdq_model(tmp_path / "a.onnx", text, w=w)) == []
    fp8 = qdq_model(tmp_path / "b.onnx", text, w=w, stored=FP8)
    assert found(fp8) == [("fp8-grouped", "depthwise")]
    assert ("slow-version", None) in found(fp8, trt_version="10.1")


def test_speed_is_forecast_wherever_there_is_a_graph(net, table):
    assert calib.lint(table).speed is None
    assert "100% of the multiply-adds" in calib.lint(table, model=net).speed
    assert "100% of the multiply-adds" in calib.lint(calib.export(net, table)).speed
    assert "100%" not in calib.lint(calib.export(net, table, exclude="first")).speed


def test_float32_attention_is_a_fault_only_for_a_tensorrt_that_would_keep_it_so(tmp_path):
    path = encoder(tmp_path / "m.onnx", size=96, tokens=16)
    exported = calib.export(path, minmax(path, padded(8)))
    severities = [
        [
            each.severity
            for each in calib.lint(exported, trt_version=version)
            if each.rule == "unfused-attention"
        ]
        for version in ("10.3", None, "11")
    ]
    assert severities == [[], ["info"], ["warning"]]


def test_no_remedy_is_what_made_the_model(tmp_path):
    """The head size fuses in no precision, and the residual is left in float on request."""
    path = encoder(tmp_path / "m.onnx", size=8, tokens=16)
    exported = calib.export(path, minmax(path, padded(8)), fp16=True)
    remedies = [each.remedy for each in calib.lint(exported) if each.rule == "unfused-attention"]
    net = residual_net(tmp_path / "net.onnx")
    exported = calib.export(net, minmax(net, gaussian(8, 3, 8, 8)), exclude="Add", fp16=True)
    remedies += [each.remedy for each in calib.lint(exported) if each.rule == "float-residual"]
    assert len(remedies) == 2
    assert not any("fp16" in each or "calib tune" in each for each in remedies)


@pytest.mark.slow
def test_the_original_statistics_raise_no_alarm_about_a_tuned_model(tmp_path):
    net, images = (
        residual_net(tmp_path / "m.onnx", gains=np.logspace(-2, 2, 8, dtype="f")),
        gaussian(200, 3, 8, 8),
    )
    statistics, tuned = calib.collect(net, images), calib.tune(net, images).model
    assert (
        calib.Table.from_bytes(tuned.to_proto().SerializeToString())["a"] * 127
        < statistics.histograms["a"].peak / 8
    )
    assert found(tuned, stats=statistics) == []


def test_statistics_show_boxes_joined_with_scores(tmp_path):
    statistics = calib.collect(joined_detector(tmp_path / "m.onnx"), gaussian(40, 3, 8, 8))
    assert found(statistics.table("minmax"), stats=statistics) == []
    whole = statistics.table("minmax", quantize_head=True)
    assert found(whole, ["error"], stats=statistics) == [("mixed-ranges", "joined")]
    with pytest.raises(calib.CalibError, match="shares no tensor with the statistics"):
        calib.lint(calib.Table({"stranger": 1}), stats=statistics)
