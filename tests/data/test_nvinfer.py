import numpy as np
import pytest
from PIL import Image

from calib import BatchStream, CalibError, Preprocess
from calib.data.nvinfer import NVINFER_LINES, nvinfer_lines
from calib.graph.inputs import InputSpec

OPENCV = {"interpolation": "bilinear-opencv"}


def inputs(*shape):
    return [InputSpec("x", np.dtype(np.float32), shape)]


@pytest.mark.parametrize(
    ("preprocess", "shape"),
    [
        (Preprocess.preset("ssd", **OPENCV), (1, 3, 8, 12)),
        (Preprocess.preset("yolo", fill=0, size=(8, 12)), (1, 3, None, None)),
        (
            Preprocess.preset("raw", bgr=True, resize="letterbox-corner", interpolation="nearest"),
            (1, 8, 12, 3),
        ),
        (Preprocess(mean=(0.485, 0.456, 0.406), std=0.226, bgr=True, **OPENCV), (None, 3, 8, 12)),
        (Preprocess(mean=1, std=-1, size=(8, 12), **OPENCV), (1, 1, 8, 12)),
    ],
)
def test_the_lines_read_back_as_the_same_preprocessing(tmp_path, preprocess, shape):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 40, 3), np.uint8)).save(tmp_path / "x.ppm")
    lines = nvinfer_lines(preprocess, "m.cache", inputs(*shape))
    (tmp_path / "c.txt").write_text("\n".join(lines))
    (ours,), (theirs,) = (
        BatchStream(tmp_path / "x.ppm", preprocess=each).for_inputs(inputs(*shape))
        for each in (preprocess, tmp_path / "c.txt")
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-6)
    assert nvinfer_lines(tmp_path / "c.txt", "m.cache", inputs(*shape)) == lines


def test_the_table_layout_and_channels_are_stated():
    lines = nvinfer_lines(Preprocess(divide=2, mean=3, **OPENCV), "my\ntables/m.cache", inputs(1, 8, 8, 1))
    assert "Delete that file" in lines.pop(1)
    assert lines == [
        *("[property]", "network-mode=1", r"int8-calib-file=my\ntables/m.cache", "net-scale-factor=0.5"),
        *("offsets=6", "model-color-format=2", "network-input-order=1", "maintain-aspect-ratio=0"),
        *("symmetric-padding=0", "scaling-filter=1"),
    ]
    assert "offsets=0;0;0" in nvinfer_lines(Preprocess(**OPENCV), "m.cache")


def test_layers_in_float_get_fp16_and_are_pinned(tmp_path):
    lines = nvinfer_lines(Preprocess(**OPENCV), "m.cache", inputs(1, 3, 8, 8), ["/stem/Conv", "a;b"])
    assert {"network-mode=3", r"layer-device-precision=/stem/Conv:fp16:gpu;a\;b:fp16:gpu"} <= set(lines)
    (config := tmp_path / "c.txt").write_text("\n".join(lines))
    assert nvinfer_lines(config, "m.cache", inputs(1, 3, 8, 8), ["/stem/Conv", "a;b"]) == lines
    assert NVINFER_LINES.recognises(config)
    config.write_text("\n".join([*lines, "onnx-file=m.onnx"]))
    assert not NVINFER_LINES.recognises(config)


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        ("imagenet", "whole image.*all channels alike.*Pillow's bilinear"),
        ("yolo", "black, not with 114.*preset unit resize letterbox interpolation bilinear-opencv"),
        (Preprocess(crop_fraction=0.9, **OPENCV), "whole image"),
        (lambda pixels: pixels, "cannot run a preprocessing function"),
    ],
)
def test_what_nvinfer_cannot_do_is_refused(preprocess, message):
    with pytest.raises(CalibError, match=message):
        nvinfer_lines(preprocess, "m.cache")
