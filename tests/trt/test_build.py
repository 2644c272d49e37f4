"""`calib build`. Every engine here is a real one, made by TensorRT-RTX with no GPU."""

import json
import logging
import re
import shlex
import signal
import threading
from unittest.mock import create_autospec

import numpy as np
import onnx
import pytest

import calib
from calib.runtime.tensorrt.log import TENSORRT_LOG
from calib.table.targets import Release
from calib.trt.builder import Settings
from calib.trt.routes import plan_build, run_build
from tests.support import gaussian, save_model
from tests.trt.native import fields_received
from tests.trt.qdq_models import FP8, convolution
from tests.trt.rtx import rtx_precisions


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two convolutions in m.onnx and their table in m.cache, in the current folder."""
    monkeypatch.chdir(tmp_path)
    save_model(
        "m.onnx",
        "g (float[N, 16, 8, 8] x) => (float[N, 16, 4, 4] y) "
        "{ [first] a = Conv(x, v)\n r = Relu(a)\n [second] y = Conv(r, w) }",
        v=gaussian(16, 16, 3, 3),
        w=gaussian(16, 16, 3, 3, seed=1),
    )
    calib.Table({"x": 0.03, "a": 0.3, "r": 0.3, "y": 3}).write("m.cache")
    return tmp_path


@pytest.fixture
def build(cli, files):
    return lambda *words: cli("build", "m.onnx", *words, "-o", "m.engine")


def precisions(outcome):
    assert outcome.code == 0, outcome.err
    return {layer["name"]: layer["precision"] for layer in json.loads(outcome.out)["layers"]}


def test_the_demo_becomes_an_int8_engine(rtx, cli, tmp_path):
    demo, table, engine = calib.demo(), tmp_path / "demo.cache", tmp_path / "demo.engine"
    assert cli("run", demo.model, demo.images, "--preset", "unit", "--samples", 64, "-o", table).code == 0
    outcome = cli("build", demo.model, table, "-o", engine, "--int8", "--arch", "sm_89", "--format", "json")

    weighted = [node.name for node in onnx.load(demo.model).graph.node if node.op_type in ("Conv", "Gemm")]
    assert precisions(outcome) == dict.fromkeys(weighted, "int8")
    report = json.loads(outcome.out)
    assert (report["route"], report["int8_layers"], report["fallbacks"]) == ("export", len(weighted), [])
    assert engine.read_bytes()[1:4] == b"trt"
    assert engine.stat().st_size == report["bytes"]


@pytest.mark.parametrize(("flags", "rest"), [([], "FP32"), (["--fp16"], "FP16")])
def test_a_layer_that_falls_back_is_named(rtx, build, flags, rest):
    calib.Table({"x": 0.03, "y": 3}).write("m.cache")
    lines = build("m.cache", "--arch", "L4", *flags).out.splitlines()
    # The first layer writes 6x6 values, and the second 4x4.
    assert lines[1:3] == [
        f"Of 2 weighted layers: 1 in INT8, 1 in {rest}.",
        f"Multiply-adds: 69% in INT8, 31% in {rest}.",
    ]
    assert lines[lines.index("Fell back from INT8:") + 1] == f"  {rest}  second"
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
        (["m.cache", "--useDLA", 0], "has no DLA"),
        (["m.cache", "--trt-version", "8.6"], "only used by --print-command"),
        (["m.cache", "--shapes", "1x3x8x8"], "cannot be 1x3x8x8"),
    ],
)
def test_trouble_leaves_the_old_engine(rtx, build, files, words, message):
    calib.Table({"data": 1, "prob": 1, "x": 1}).write("other.cache")
    (files / "m.engine").write_text("old")
    outcome = build(*words)
    assert (outcome.code, outcome.out, (files / "m.engine").read_text()) == (2, "", "old")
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
    monkeypatch.setattr("calib.trt.progress.NOTICE_SECONDS", 0.001)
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
    tensor.name, tensor.shape, tensor.is_shape_tensor = "x", (-1, 16, 8, 8), False
    network.num_inputs, network.num_layers, network.get_input.return_value = 1, 0, tensor
    builder.num_DLA_cores, builder.build_serialized_network.return_value = 2, b"plan"
    builder.create_network.return_value, builder.create_builder_config.return_value = network, config
    builder.create_optimization_profile.return_value = profile = like("IOptimizationProfile")
    monkeypatch.setattr(trt10, "Builder", lambda _: builder)
    parser = like("OnnxParser")
    monkeypatch.setattr(trt10, "OnnxParser", lambda *_: parser)

    settings = Settings(fp16=True, dla_core=1)
    run_build(
        trt10, plan_build(Release(trt10.__version__), "m.onnx", "m.cache", files / "m.engine", settings)
    )
    assert {call.args[0].name for call in config.set_flag.call_args_list} == {"INT8", "FP16", "GPU_FALLBACK"}
    assert (config.default_device_type, config.DLA_core) == (trt10.DeviceType.DLA, 1)
    config.set_calibration_profile.assert_called_once_with(profile)
    served = calib.Table.from_bytes(drive(config.int8_calibrator).read_cache())
    assert served == calib.Table.read("m.cache").with_header(trt10.__version__)
    assert (files / "m.engine").read_bytes() == b"plan"


SHAPES = "--minShapes=x:1x16x8x8 --optShapes=x:1x16x8x8 --maxShapes=x:1x16x8x8"


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (
            "--fp16 --useDLA 1 --plugin-library 'my lib.so'",
            "trtexec --onnx=m.onnx --saveEngine=m.engine --int8 --fp16 --calib=m.cache --useDLACore=1 "
            f"--allowGPUFallback {SHAPES} '--staticPlugins=my lib.so' --profilingVerbosity=detailed --skipInference",
        ),
        (
            "--trt-version 8.5.2 --plugin-library a.so",
            f"trtexec --onnx=m.onnx --saveEngine=m.engine --int8 --calib=m.engine.cache {SHAPES} --plugins=a.so "
            "--profilingVerbosity=detailed --buildOnly",
        ),
        (
            "--trt-version 11.4 --fp16",
            f"trtexec --onnx=m.engine.qdq.onnx --saveEngine=m.engine {SHAPES} "
            "--profilingVerbosity=detailed --skipInference",
        ),
        (
            "--arch sm_89",
            f"tensorrt_rtx --onnx=m.engine.qdq.onnx --saveEngine=m.engine --computeCapabilities=89 {SHAPES} "
            "--profilingVerbosity=detailed --skipInference",
        ),
    ],
)
def test_the_printed_command_needs_no_tensorrt_and_prepares_its_own_inputs(
    install, cli, build, files, words, line
):
    install()
    *preparations, last = build("m.cache", "--print-command", *shlex.split(words)).out.strip().split(" && ")
    assert last == line
    for preparation in preparations:
        assert cli(*shlex.split(preparation)[1:]).code == 0
    named = dict(word.split("=") for word in shlex.split(last) if "=" in word)
    assert (files / named["--onnx"]).exists()
    if "--calib" in named:
        version = "8502" if "8.5.2" in words else "100300"
        assert calib.Table.read(named["--calib"]).header == f"TRT-{version}-EntropyCalibration2"
    assert not (files / "m.engine").exists()


@pytest.mark.parametrize("engine", ["m.onnx", "m"])
def test_the_printed_command_never_writes_over_an_input(cli, files, engine):
    outcome = cli("build", "m.onnx", "m.cache", "-o", engine, "--print-command", "--trt-version", "8.5")
    assert (outcome.code, outcome.out) == (2, "")
    assert "is also an input" in outcome.err


@pytest.mark.parametrize(("version", "warns"), [("8.6.1", True), ("10.7.0", True), ("10.8", False)])
def test_older_dla_takes_no_qdq_model(cli, files, version, warns):
    calib.export("m.onnx", "m.cache", "q.onnx")
    outcome = cli("build", "q.onnx", "-o", "e", "--useDLA", 0, "--print-command", "--trt-version", version)
    assert (outcome.code, "DLA does not accept" in outcome.err) == (0, warns)


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        (
            {"stored": FP8},
            "--arch sm_86",
            "is in FP8, which needs a GPU of compute capability 8.9 or later, not sm_86",
        ),
        ({"stored": FP8}, "--useDLA 0 --trt-version 10.16", "8.9 or later, not DLA"),
        (
            {"stored": FP8},
            "--trt-version 8.6",
            "TensorRT 8.6 does not support FP8. Export the model with --precision",
        ),
        ({"dtype": np.float16}, "--trt-version 8.6", "does not support float16 scales in Q/DQ nodes"),
        ({}, "--trt-version 7.2", "TensorRT 7.2 does not support Q/DQ nodes"),
        ({}, "--useDLA 0 --trt-version 11.3", "TensorRT 11.3 does not support DLA on a Jetson"),
    ],
)
def test_what_the_target_lacks_gets_one_error(build, model, words, message):
    convolution("m.onnx", **model)
    outcome = build("--print-command", *words.split())
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


def test_dla_takes_one_shape(build):
    words = "m.cache", "--print-command", "--useDLA", 0, "--shapes", "2x16x8x8"
    assert build(*words).code == 0
    assert "DLA takes no range of shapes" in build(*words, "--max-shapes", "4x16x8x8").err


@pytest.mark.parametrize(
    ("model", "flags"), [({}, "--int8"), ({"dtype": np.float16}, "--int8 --fp16"), ({"stored": FP8}, "--fp8")]
)
def test_the_printed_command_allows_the_model_s_own_types(build, model, flags):
    convolution("m.onnx", **model)
    assert f"m.engine {flags} --profiling" in build("--print-command", "--trt-version", "10.3").out
