import numpy as np
import pytest
from PIL import Image

import calib
from calib import BatchStream, CalibError, Preprocess
from tests.support import missing, save_model


@pytest.fixture(scope="module")
def cv2():
    try:
        import cv2
    except ImportError:
        missing("OpenCV is absent; pip install opencv-python-headless")
    return cv2


def noise(path, *shape, dtype=np.uint8):
    """Any other filter, or a shift of one pixel, moves noise by many grey levels."""
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape, dtype)
    Image.fromarray(pixels).save(path)
    return pixels


@pytest.mark.parametrize(
    "shape", [(1080, 1920), (1280, 960), (501, 333), (427, 640), (37, 50), (1, 7), (900, 5)]
)
def test_yolo_gives_the_pixels_of_opencvs_letterbox(cv2, tmp_path, shape):
    pixels = noise(tmp_path / "x.ppm", *shape, 3)
    height, width = (round(side * 640 / max(shape)) for side in shape)
    top, left = (640 - height) // 2, (640 - width) // 2
    borders = (top, 640 - height - top, left, 640 - width - left)
    scaled = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    expected = cv2.copyMakeBorder(scaled, *borders, cv2.BORDER_CONSTANT, value=(114,) * 3)
    (found,) = BatchStream(tmp_path / "x.ppm", preprocess=Preprocess.preset("yolo", size=640, divide=1))
    assert np.abs(found[0].transpose(1, 2, 0) - expected).max() <= 1


def test_opencvs_filter_crops_grey_images_of_sixteen_bits(cv2, tmp_path):
    pixels = noise(tmp_path / "x.png", 90, 180, dtype=np.uint16)
    preprocess = Preprocess(resize="crop", size=20, interpolation="bilinear-opencv")
    (found,) = BatchStream(tmp_path / "x.png", preprocess=preprocess)
    expected = cv2.resize(pixels.astype(np.float32) / 65535, (40, 20))[:, 10:30]
    np.testing.assert_allclose(found[0, 0], expected, atol=1e-5)


def test_statistics_made_with_pillows_filter_open_but_do_not_merge_with_new_ones(cli, tmp_path):
    model = save_model(tmp_path / "m.onnx", "g (float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }")
    for name, flags in {"old": ["--interpolation", "bilinear"], "new": []}.items():
        noise(tmp_path / f"{name}.ppm", 30, 40 + len(flags), 3)
        outputs = ["-o", tmp_path / f"{name}.cache", "--stats", tmp_path / f"{name}.npz"]
        assert cli("run", model, tmp_path / f"{name}.ppm", "--preset", "yolo", *flags, *outputs).code == 0
    old = calib.Statistics.read(tmp_path / "old.npz")
    assert old.provenance.preprocessing == "letterbox, fill 114, RGB, (x / 255 - 0) / 1"  # As 0.1.0 wrote it.
    with pytest.raises(CalibError, match=r"different preprocessing .*bilinear-opencv"):
        calib.merge([old, tmp_path / "new.npz"])
