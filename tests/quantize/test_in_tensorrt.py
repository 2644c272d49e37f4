"""A real builder, TensorRT-RTX, must accept what is exported and run it in INT8."""

import json

import pytest

import calib
from tests.graphs import encoder, minmax, padded
from tests.trt.rtx import require_rtx, rtx_precisions

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::calib.CalibWarning")]

CONVOLUTIONS = {"demo": 9, "resnet18": 20, "ultraface": 52, "yunet": 59}
TOKENS = "--shapes", "input_ids:1x64,attention_mask:1x64"


def subject(name, request):
    if name == "demo":
        return calib.demo().model, calib.BatchStream(calib.demo().images, preprocess="unit", samples=40)
    data = request.getfixturevalue("data")
    if name == "resnet18":
        return request.getfixturevalue(name), calib.BatchStream(
            data / "imagenet_calib", preprocess="imagenet", samples=8
        )
    file, recipe = {
        "ultraface": ("ultraface_RFB-320.onnx", calib.Preprocess(divide=1, mean=127, std=128)),
        "yunet": ("yunet_n_dynamic.onnx", calib.Preprocess(divide=1, bgr=True, size=(160, 160))),
    }[name]
    return data / "models" / file, calib.BatchStream(data / "coco128/images", preprocess=recipe, samples=16)


def encoder_and_text(exporter, request, data):
    model = request.getfixturevalue(exporter)
    tokenizer = model.with_suffix(".tokenizer.json")
    return model, calib.BatchStream(data / "sst2/dev.tsv", tokenizer=tokenizer, samples=10)


def precisions(exported, sizes=(1, 3, 160, 160)):
    proto = exported.to_proto()
    for value in proto.graph.input:
        for dimension, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
            dimension.dim_value = dimension.dim_value or size
    return rtx_precisions(proto), {
        node.name or f"node_of_{node.output[0]}": node.op_type for node in proto.graph.node
    }


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_every_convolution_of_plain_and_tuned_exports_runs_in_int8(name, request):
    require_rtx()
    model, stream = subject(name, request)
    tuned = calib.tune(model, stream, max_float=0)
    for exported in (
        calib.export(model, minmax(model, stream)),
        calib.export(model, tuned.table, fp16=True),
        tuned.model,
    ):
        found, operators = precisions(exported)
        assert [each for layer, each in found.items() if operators[layer] == "Conv"] == [
            "int8"
        ] * CONVOLUTIONS[name]


@pytest.mark.parametrize(("fp16", "rest"), [(False, "fp32"), (True, "fp16")])
def test_an_excluded_layer_runs_in_float_beside_one_that_shares_its_input(net, table, fp16, rest):
    found, _ = precisions(calib.export(net, table, exclude="first", fp16=fp16))
    assert [found[name] for name in ("stem", "first", "second", "shortcut")] == ["int8", rest, "int8", "int8"]


@pytest.mark.parametrize("name", ["yolov5n_320", "yolov8n_320", "yolox_nano"])
def test_every_convolution_of_a_tuned_yolo_runs_in_int8(data, tmp_path, name):
    require_rtx()
    changes = {"divide": 1, "bgr": True, "resize": "letterbox-corner"} if name == "yolox_nano" else {}
    stream = calib.BatchStream(
        data / "coco128/images", preprocess=calib.Preprocess.preset("yolo", **changes), samples=12
    )
    result = calib.tune(data / f"models/{name}.onnx", stream, export=tmp_path / "tuned.onnx", max_float=0)
    # On YOLOX fitting wins by several dB even with few samples, so the builder sees fitted weights.
    assert result.to_frame().kept["weights"] or name != "yolox_nano"
    tuned = result.model
    found, _ = precisions(tuned)
    assert not tuned.float_layers
    assert {found[layer] for layer in tuned.int8_layers} == {"int8"}


@pytest.fixture
def built(cli, tmp_path):
    """The precision in which each attention block is fused, if it is, and the precisions of the other layers."""
    require_rtx()

    def build(quantized, *flags):
        quantized.write(tmp_path / "q.onnx")
        outcome = cli(
            "build", tmp_path / "q.onnx", "-o", tmp_path / "e", "--arch", "sm_89", "--format", "json", *flags
        )
        assert outcome.code == 0, outcome.err
        engine = json.loads(outcome.out)
        assert set(engine["fallbacks"]) <= quantized.float_layers.keys()
        linear = {
            each["precision"]
            for each in engine["layers"]
            if each["name"] in quantized.int8_layers + quantized.fp8_layers
        }
        return [block["fused"] and block["precision"] for block in engine["attention"]], linear

    return build


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("exporter", ["minilm", "minilm_dynamo"])
def test_minilm_keeps_all_six_attention_blocks_fused(request, data, built, exporter, precision):
    model, stream = encoder_and_text(exporter, request, data)
    exported = calib.export(model, minmax(model, stream), fp16=True, precision=precision)
    assert not exported.float_layers
    assert built(exported, *TOKENS) == ([precision] * 6, {precision})


@pytest.mark.parametrize(("exporter", "precision"), [("minilm", "fp8"), ("minilm_dynamo", "int8")])
def test_a_tuned_minilm_keeps_them_fused_too(request, data, tmp_path, built, exporter, precision):
    model, stream = encoder_and_text(exporter, request, data)
    path = tmp_path / "tuned.onnx"
    tuned = calib.tune(model, stream, export=path, fp16=True, precision=precision, max_float=0).model
    blocks, linear = built(tuned, *TOKENS)
    assert (len(blocks), all(blocks), linear) == (6, True, {precision})
    assert all("attention block" in reason for reason in tuned.float_layers.values())


def test_577_tokens_keep_their_attention_fused_in_fp16(tmp_path, built):
    path = encoder(tmp_path / "m.onnx", tokens=577, opset=21)
    assert built(calib.export(path, minmax(path, padded(2, length=577)), fp16=True)) == (["fp16"], {"int8"})
