"""`calib build`. Every engine here is a real one, made by TensorRT-RTX with no GPU."""

import json
import logging
import re
import signal
import threading
from unittest.mock import create_autospec

import onnx
import pytest

import calib
from calib.graph.load import load_model
from calib.runtime.tensorrt.bindings import TENSORRT_LOG
from calib.runtime.tensorrt.network import parsed
from calib.trt.plan import float_layers
from tests.support import gaussian, save_model
from tests.trt.native import fields_received
from tests.trt.rtx import rtx_precisions


def precisions(outcome):
    assert outcome.code == 0, outcome.err
    return {layer["name"]: layer["precision"] for layer in json.loads(outcome.out)["layers"]}


def test_the_demo_becomes_an_int8_engine(rtx, cli, tmp_path):
    demo, table, engine = calib.demo(), tmp_path / "demo.cache", tmp_path / "demo.engine"
    assert (
        cli(
            "run",
            demo.model,
            demo.images,
            "--preset",
            "unit",
            "--samples",
            64,
            "--method",
            "mse",
            "-o",
            table,
        ).code
        == 0
    )
    outcome = cli("build", demo.model, table, "-o", engine, "--int8", "--arch", "sm_89", "--format", "json")

    weighted = [node.name for node in onnx.load(demo.model).graph.node if node.op_type in ("Conv", "Gemm")]
    assert precisions(outcome) == dict.fromkeys(weighted, "int8")
    report = json.loads(outcome.out)
    assert (report["route"], report["int8_layers"], report["fallbacks"]) == ("export", len(weighted), [])
    assert engine.read_bytes()[1:4] == b"trt"
    assert engine.stat().st_size == report["bytes"]


@pytest.mark.parametrize(("flags", "rest"), [([], "FP16"), (["--no-fp16"], "FP32")])
def test_a_layer_that_the_table_leaves_in_float_runs_in_fp16(rtx, build, flags, rest):
    calib.Table({"x": 0.03, "y": 3}).write("m.cache")
    lines = build("m.cache", "--arch", "L4", *flags).out.splitlines()
    # The first layer writes 6x6 values, and the second 4x4.
    assert lines[1:3] == [
        f"Of 2 weighted layers: 1 in INT8, 1 in {rest}.",
        f"Multiply-adds: 69% in INT8, 31% in {rest}.",
    ]
    assert lines[lines.index("Left in float by the table:") + 1] == f"  {rest}  second"
    assert not any("are not quantized" in line for line in lines)
    assert any("in FP32, which moves twice the data" in line for line in lines) == (rest == "FP32")


def test_the_count_comes_from_the_engine_and_not_from_the_model(files):
    model = calib.export("m.onnx", "m.cache").to_proto()
    assert rtx_precisions(model) == {"first": "int8", "second": "int8"}
    last = next(node for node in model.graph.node if node.name == "second")
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "axis" and last.input[1].startswith(node.input[0][0]):
                attribute.i = 1
    assert rtx_precisions(model) == {"first": "int8", "second": "fp32"}


@pytest.mark.parametrize(("flags", "precision"), [([], "fp32"), (["--fp16"], "fp16")])
def test_without_a_table_nothing_falls_back(rtx, build, flags, precision):
    outcome = build(*flags, "--format", "json")
    assert precisions(outcome) == {"first": precision, "second": precision}
    assert json.loads(outcome.out)["fallbacks"] == []


def test_a_qdq_model_needs_no_table_and_takes_none(rtx, cli, files):
    calib.export("m.onnx", "m.cache", "q.onnx")
    assert set(precisions(cli("build", "q.onnx", "-o", "e", "--int8", "--format", "json")).values()) == {
        "int8"
    }
    assert "Drop m.cache" in cli("build", "q.onnx", "m.cache", "-o", "e").err


def test_fp16_leaves_a_qdq_model_s_layers_in_int8(rtx, cli, net, table, tmp_path):
    calib.export(net, table, tmp_path / "q.onnx", exclude="first")
    found = precisions(cli("build", tmp_path / "q.onnx", "-o", tmp_path / "e", "--fp16", "--format", "json"))
    assert found == dict.fromkeys(["stem", "second", "shortcut", "fc"], "int8") | {"first": "fp16"}


def test_a_refusal_gives_tensorrt_s_cause_and_the_remedy(rtx, build):
    save_model("m.onnx", "g (float[32, 64] x) => (float[32, 64] y) { y = MatMul(x, w) }", w=gaussian(64, 64))
    error = build("--arch", "T4").err
    assert "FP32 GEMM is not supported" in error
    assert error.endswith("Add --fp16.\n")
    assert build("--arch", "T4", "--fp16").code == 0


def test_shapes_reach_the_engine(rtx, build):
    outcome = build(
        "m.cache",
        "--minShapes",
        "x:2x16x8x8",
        "--shapes",
        "4x16x8x8",
        "--max-shapes",
        "8x16x8x8",
        "--verbose",
    )
    assert "MinShape: [2,16,8,8], OptShape: [4,16,8,8], MaxShape: [8,16,8,8]" in outcome.err
    assert "MinShape" not in build("m.cache").err


def test_a_plugin_node_needs_its_library(rtx, build, plugin_library):
    save_model("m.onnx", "g (float[1, 4] x) => (float[1, 4] y) { [odd] y = Unheard_TRT(x) }")
    assert re.search("the Unheard_TRT node 'odd'.*--plugin-library", build().err)
    assert "absent.so: no such file" in build("--plugin-library", "absent.so").err

    save_model(
        "m.onnx",
        'g (float[1, 4] x) => (float[1, 4] y) { y = SsdHead<plugin_version = "2", nms_topk = 7>(x) }',
    )
    build("--plugin-library", plugin_library)
    assert fields_received(plugin_library) == "nms_topk=7 "


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--int8"], "--int8 needs a table"),
        (["absent.cache"], "absent.cache: no such file"),
        (["other.cache"], "other.cache belongs to another model"),
        (["m.cache", "--arch", "H100"], "does not build for sm_90. Choose from sm_75"),
        (["m.cache", "--arch", "Orin"], "supports no Jetson"),
        (["m.cache", "--useDLA", 0], "has no DLA"),
        (["m.cache", "--trt-version", "8.6"], "only used by --print-command"),
        (["m.cache", "--shapes", "1x3x8x8"], "cannot be 1x3x8x8"),
    ],
)
def test_trouble_leaves_the_old_engine(rtx, build, files, words, message):
    calib.Table({"data": 1, "prob": 1, "x": 1}).write("other.cache")
    (files / "m.engine").write_text("vtrt old")
    outcome = build(*words)
    assert (outcome.code, outcome.out, (files / "m.engine").read_text()) == (2, "", "vtrt old")
    assert message in outcome.err


@pytest.mark.parametrize("name", ["m.onnx", "m.cache"])
def test_an_input_is_never_replaced(rtx, cli, files, name):
    assert "is also an input" in cli("build", "m.onnx", "m.cache", "-o", name).err


def test_ctrl_c_inside_the_builder_is_not_swallowed(rtx, build, files):
    class Interrupt(logging.Handler):
        def emit(self, record):
            if "Detected 1 inputs" in record.getMessage():
                signal.raise_signal(signal.SIGINT)

    TENSORRT_LOG.addHandler(handler := Interrupt())
    try:
        assert build("m.cache", "--verbose").code == 130
    finally:
        TENSORRT_LOG.removeHandler(handler)
    assert not (files / "m.engine").exists()


def test_a_long_build_says_where_it_is(rtx, build, monkeypatch):
    monkeypatch.setattr("calib.trt.builder.NOTICE_SECONDS", 0.001)
    heard = threading.Event()

    def hold_the_builder_until_it_is_heard(record):
        if re.search("Still building.*step", record.getMessage()):
            heard.set()
        elif "Detected 1 inputs" in record.getMessage():
            heard.wait(60)
        return True

    for log in (TENSORRT_LOG, logging.getLogger("calib")):
        monkeypatch.setattr(log, "filters", [hold_the_builder_until_it_is_heard])
    assert re.search(
        r"note: Still building after \d+ s. .+, step \d+ of \d+", build("m.cache", "--verbose").err
    )


def test_a_shape_input_takes_its_values_from_the_flags(rtx, build):
    save_model(
        "m.onnx",
        "g (float[1, 16, 8, 8] x, int64[4] size) => (float[1, 16, H, W] y) "
        '{ big = Resize(x, "", "", size) [conv] y = Conv(big, w) }',
        w=gaussian(16, 16, 1, 1),
    )
    assert "is a shape tensor, so an engine needs its 4 values. Fill in --shapes size:?x?x?x?" in build().err
    flags = "--shapes", "size:1x16x12x12", "--max-shapes", "size:1x16x20x20"
    outcome = build(*flags, "--format", "json")
    assert json.loads(outcome.out)["layers"] == [
        {"name": "conv", "precision": "fp32", "multiply_adds": 144 * 256}
    ]
    assert "--optShapes=size:1x16x12x12 --maxShapes=size:1x16x20x20" in build(*flags, "--print-command").out


@pytest.mark.filterwarnings("error::calib.CalibWarning")
def test_python_builds_and_explains_as_the_command_does(rtx, build, files):
    table = calib.Table.read("m.cache")
    engine = calib.build("m.onnx", table, output="p.engine", arch="sm_89", shapes="2x16x8x8", report="p.html")
    printed = json.loads(build("m.cache", "--arch", "sm_89", "--shapes", "2x16x8x8", "--format", "json").out)
    assert (engine.to_dict()["layers"], engine.shares) == (printed["layers"], {"int8": 1})
    assert "Wrote p.engine" in (files / "p.html").read_text()
    with pytest.raises(calib.CalibError, match="so int8 needs a table"):
        calib.build("m.onnx", output="p.engine", int8=True)


def test_float_layers_are_pinned_under_the_names_that_the_parser_gives(rtx, files):
    text = "g (float[1, 4] x) => (float[1, 4] y) { a = MatMul(x, w)\n [last] y = MatMul(a, w) }"
    names = float_layers(load_model(save_model("m.onnx", text, w=gaussian(4, 4))), calib.Table({"y": 1}))
    with parsed(rtx, "m.onnx", "m.onnx") as (_, network):
        layers = map(network.get_layer, range(network.num_layers))
        assert names == tuple(each.name for each in layers if each.type.name == "MATRIX_MULTIPLY")


def test_with_no_working_tensorrt_it_says_what_to_install(install, build):
    install()
    assert "pip install tensorrt-rtx" in build("m.cache").err


def test_a_builder_that_cannot_start_is_trouble(trt10, build):
    assert f"TensorRT {trt10.__version__} could not start" in build("m.cache").err


def test_the_cache_route_uses_only_what_the_real_bindings_have(trt10, drive, files, monkeypatch):
    """The builder is a mock cut to the bindings' own classes: this shows our calls, and nothing of TensorRT."""

    def like(name):
        return create_autospec(getattr(trt10, name), instance=True, spec_set=True)

    builder, config, network, tensor = map(
        like, ("Builder", "IBuilderConfig", "INetworkDefinition", "ITensor")
    )
    layers = [like("ILayer"), like("ILayer")]
    for layer, name in zip(layers, ("first", "second"), strict=True):
        layer.name, layer.precision = name, None
    network.get_layer.side_effect = layers.__getitem__
    tensor.name, tensor.shape, tensor.is_shape_tensor = "x", (-1, 16, 8, 8), False
    network.num_inputs, network.num_layers, network.get_input.return_value = 1, 2, tensor
    builder.num_DLA_cores, builder.build_serialized_network.return_value = 2, b"plan"
    builder.create_network.return_value, builder.create_builder_config.return_value = network, config
    builder.create_optimization_profile.side_effect = lambda: like("IOptimizationProfile")
    monkeypatch.setattr(trt10, "Builder", lambda _: builder)
    parser = like("OnnxParser")
    monkeypatch.setattr(trt10, "OnnxParser", lambda *_: parser)

    table = calib.Table({"r": 0.3, "a": 0.3, "y": 3})
    calib.build("m.onnx", table, output="m.engine", dla_core=1, shapes={"x": (2, 16, 8, 8)})
    flags = {call.args[0].name for call in config.set_flag.call_args_list}
    assert flags == {"INT8", "FP16", "GPU_FALLBACK", "PREFER_PRECISION_CONSTRAINTS"}
    assert [layer.precision for layer in layers] == [trt10.float16, None]
    assert (config.default_device_type, config.DLA_core) == (trt10.DeviceType.DLA, 1)
    (profile,) = config.set_calibration_profile.call_args.args
    assert profile is not config.add_optimization_profile.call_args.args[0]
    profile.set_shape.assert_called_once_with("x", *[(2, 16, 8, 8)] * 3)
    served = calib.Table.from_bytes(drive(config.int8_calibrator).read_cache())
    assert served == table.with_header(trt10.__version__)
    assert (files / "m.engine").read_bytes() == b"plan"
