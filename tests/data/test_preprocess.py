import sys

import numpy as np
import pytest
from PIL import Image

from calib import BatchStream, CalibError, CalibWarning, Preprocess
from calib.graph.inputs import InputSpec

COLOUR = (255, 51, 0)


@pytest.fixture
def flat(tmp_path):
    Image.new("RGB", (40, 20), COLOUR).save(tmp_path / "flat.ppm")
    return tmp_path / "flat.ppm"


def fed(path, preprocess, shape=(None, 3, 8, 8), dtype=np.float32):
    (batch,) = BatchStream(path, preprocess=preprocess).for_inputs([InputSpec("x", np.dtype(dtype), shape)])
    assert batch.dtype == dtype
    return batch


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        ("ssd", [1, -0.6, -1]),
        ("unit", [1, 0.2, 0]),
        ("yolo", [1, 0.2, 0]),
        ("raw", COLOUR),
        ("imagenet", [0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225]),
        (Preprocess.preset("imagenet", bgr=True), [-0.406 / 0.225, -0.256 / 0.224, 0.515 / 0.229]),
        (Preprocess.preset("ssd", std=2), [0.5, -0.3, -0.5]),
        (Preprocess(divide=1, mean=(100, 50, 5), bgr=True), [-100, 1, 250]),
    ],
)
def test_the_numbers(flat, preprocess, expected):
    np.testing.assert_allclose(fed(flat, preprocess)[0, :, 4, 4], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected", "first"),
    [
        ((1, 6, 8, 3), np.uint8, (1, 6, 8, 3), list(COLOUR)),
        ((None, 1, 6, 8), np.float16, (1, 1, 6, 8), [106] * 3),
        ((None, 3, None, None), np.float32, (1, 3, 20, 40), [255] * 3),
        ((3, 6, 8), np.float32, (3, 6, 8), [255] * 3),
        ((None, 6, 8), np.float32, (1, 6, 8), [106] * 3),
    ],
)
def test_size_channels_layout_and_type_come_from_the_model(flat, shape, dtype, expected, first):
    batch = fed(flat, "raw", shape, dtype)
    assert (batch.shape, batch.ravel()[:3].tolist()) == (expected, first)


def test_imagenet_resizes_the_shorter_side_to_256_and_crops_the_centre(tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 450, 3), np.uint8))
    picture.save(tmp_path / "x.png")
    expected = picture.resize((384, 256), Image.Resampling.BILINEAR).crop((80, 16, 304, 240))
    found = fed(tmp_path / "x.png", Preprocess.preset("imagenet", divide=1, mean=0, std=1), (1, 224, 224, 3))
    np.testing.assert_allclose(found[0], expected, atol=1)


def test_yolo_letterboxes_with_grey(flat):
    np.testing.assert_allclose(fed(flat, "yolo")[0, 0, :, 0] * 255, [114] * 2 + [255] * 4 + [114] * 2)


def test_sixteen_bits_keep_their_precision_through_resizing(tmp_path):
    (tmp_path / "x.pgm").write_bytes(b"P5 3 3 65535 " + b"\x01\x80" * 9)
    np.testing.assert_allclose(fed(tmp_path / "x.pgm", "unit"), 384 / 65535, rtol=1e-6)


@pytest.mark.parametrize(
    "preprocess", [Preprocess(mean=123, std=58), Preprocess(divide=1, mean=0.485, std=0.229)]
)
def test_mixed_units_get_a_warning(flat, preprocess):
    with pytest.warns(CalibWarning, match="mixed units"):
        BatchStream(flat, preprocess=preprocess)


@pytest.mark.parametrize(
    ("preprocess", "shape", "dtype", "message"),
    [
        ("imagnet", (1, 3, 8, 8), np.float32, "Did you mean 'imagenet'"),
        ("ssd", (1, 8, 8, 3), np.uint8, "preset raw"),
        ("imagenet", (1, 1, 8, 8), np.float32, "is grey"),
        ("unit", (1, 784), np.float32, "not one grey or colour image"),
        (Preprocess(size=(4, 4)), (1, 3, 8, 8), np.float32, "makes images of 4x4"),
        (lambda pixels: sys.exit(0), (1, 3, 8, 8), np.float32, "function failed: SystemExit"),
        (lambda pixels: pixels[99], (1, 3, 8, 8), np.float32, r"function failed: IndexError.*line \d+"),
    ],
)
def test_what_cannot_make_the_input_is_refused(flat, preprocess, shape, dtype, message):
    with pytest.raises(CalibError, match=message):
        fed(flat, preprocess, shape, dtype)


def test_a_function_gets_rgb_pixels(flat):
    assert fed(flat, lambda pixels: pixels[0, 0], (None, 3)).tolist() == [list(COLOUR)]


def test_fit_keeps_the_aspect_within_both_bounds(flat):
    sizes = [
        fed(flat, Preprocess(resize="fit", size=size), (1, 3, None, None)).shape[2:]
        for size in [(10, 99), (10, 16)]
    ]
    assert sizes == [(10, 20), (8, 16)]


def test_an_int8_input_takes_shifted_pixels_and_never_wraps(flat):
    assert fed(flat, Preprocess(divide=1, mean=128), (1, 8, 8, 3), np.int8)[0, 0, 0].tolist() == [
        127,
        -77,
        -128,
    ]
    with pytest.raises(CalibError, match="preset raw with mean 128"):
        fed(flat, "raw", (1, 8, 8, 3), np.int8)
