"""Holds the simulation, which computes in float, to OpenVINO's real INT8 kernels. It says nothing of TensorRT's own."""

import sys

import onnx
import pytest
from onnx.numpy_helper import from_array, to_array

import calib
from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from tests.graphs import minmax, sqnr
from tests.support import require

_KERNELS = ("Convolution", "FullyConnected")


@pytest.fixture(scope="module")
def core():
    """Importing OpenVINO sends a usage event, unless it finds no telemetry package and so takes its own stub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
        patch.setitem(sys.modules, "openvino_telemetry", None)
        core = require("openvino").Core()
        assert not any(name.startswith("openvino_telemetry.") for name in sys.modules)
        if "INT8" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            pytest.skip("OpenVINO has no INT8 kernels for this processor")
        yield core


def on_kernels(core, path, images, **more):
    """The model's first output, and the type in which each of its layers multiplied."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, **more}
    model = core.read_model(path)
    model.reshape(list(images.shape))
    compiled = core.compile_model(model, "CPU", settings)
    facts = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    types = [
        each["runtimePrecision"].astype(str) for each in facts if each["layerType"].astype(str) in _KERNELS
    ]
    return compiled(images)[0], types


def with_seven_bit_weights(proto):
    """Without VNNI, an x86 kernel adds pairs of products in 16 bits, which weights of 8 bits overflow."""
    for each in proto.graph.initializer:
        if each.name.endswith("_scale") and each.dims:
            each.CopyFrom(from_array(to_array(each) * 2, each.name))
    return proto


def assert_holds(core, model, quantized, images, tmp_path):
    onnx.save(with_seven_bit_weights(quantized.to_proto()), path := tmp_path / "q.onnx")
    real, types = on_kernels(core, path, images)
    assert types.count("i8") + types.count("u8") == len(quantized.int8_layers) > 0
    expected, simulated = (in_calib(each, images) for each in (model, path))
    assert sqnr(expected, real) == pytest.approx(sqnr(expected, simulated), abs=0.5)


def in_calib(path, images):
    """The output as `evaluate` computes it."""
    model = load_model(path)
    return OrtRunner(model, model.outputs)({model.inputs[0].name: images})[model.outputs[0]]


def test_the_check_tells_float_kernels_from_integer_ones(core, net, images):
    assert set(on_kernels(core, net, images)[1]) == {"f32"}


def test_the_demo_with_its_depthwise_convolution(core, tmp_path):
    """The layer after the Concat stays in float, for the reason that the next test gives."""
    demo = calib.demo()
    images = next(iter(calib.BatchStream(demo.images, batch_size=128, preprocess=demo.preprocess)))
    quantized = calib.export(demo.model, minmax(demo.model, images), exclude="head/Conv")
    assert_holds(core, demo.model, quantized, images, tmp_path)


def test_the_whole_demo_as_openvino_reads_its_nodes(core, tmp_path):
    """OpenVINO's rewriting to integers costs 8 dB in the layer after the Concat, against its own result without."""
    demo = calib.demo()
    images = next(iter(calib.BatchStream(demo.images, batch_size=128, preprocess=demo.preprocess)))
    calib.export(demo.model, minmax(demo.model, images), path := tmp_path / "q.onnx")
    real, types = on_kernels(core, path, images, LP_TRANSFORMS_MODE=False)
    expected, simulated = (in_calib(each, images) for each in (demo.model, path))
    assert set(types) == {"f32"}
    assert sqnr(expected, real) == pytest.approx(sqnr(expected, simulated), abs=0.5)


@pytest.mark.slow
def test_resnet18(core, resnet18, data, tmp_path):
    stream = calib.BatchStream(data / "imagenet_val", batch_size=16, preprocess="imagenet").for_inputs(
        load_model(resnet18).inputs
    )
    images = next(iter(stream))
    assert_holds(core, resnet18, calib.export(resnet18, minmax(resnet18, images)), images, tmp_path)
