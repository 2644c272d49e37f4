import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from calib import CalibError
from calib.data.images import read_image


def saved(image, path, **options):
    image.save(path, **options)
    return read_image(path, path.name)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "png", [90]),
        ("1", 1, "png", [255]),
        ("1", 1, "pbm", [255]),
        ("LA", (90, 0), "png", [90]),
        ("RGBA", (10, 20, 30, 0), "png", [10, 20, 30]),
        ("P", (10, 20, 30), "gif", [10, 20, 30]),
        ("CMYK", (255, 0, 255, 0), "jpg", [0, 255, 0]),
        ("I;16", 257 * 100, "png", [100]),
        ("I;16", 257 * 100, "tiff", [100]),
        ("RGB", (10, 20, 30), "bmp", [10, 20, 30]),
    ],
)
def test_every_mode_becomes_grey_or_rgb_on_one_scale(tmp_path, mode, colour, suffix, expected):
    pixels = saved(Image.new(mode, (8, 4), colour), tmp_path / f"x.{suffix}")
    assert pixels.shape == (4, 8, len(expected))
    assert pixels[0, 0].tolist() == expected


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.fromarray(np.array([[1, 2, 3]], np.uint8))
    assert saved(sideways, tmp_path / "x.png", exif=exif)[..., 0].tolist() == [[1], [2], [3]]


def test_the_content_decides_and_not_the_suffix(tmp_path):
    assert saved(Image.new("L", (1, 1), 7), tmp_path / "x.ppm", format="PNG").item() == 7


def test_formats_that_start_a_program_are_not_opened(tmp_path):
    with pytest.raises(CalibError, match="not an image in a known format"):
        saved(Image.new("L", (1, 1)), tmp_path / "x.jpg", format="EPS")


def test_a_cut_off_jpeg_is_refused(tmp_path):
    path = tmp_path / "x.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(CalibError, match=r"x\.jpg is damaged or cut off"):
        read_image(path, path.name)


def test_a_huge_picture_is_refused_before_it_is_decoded(tmp_path):
    path = tmp_path / "x.pbm"
    path.write_bytes(b"P4 50000 50000 ")
    with pytest.raises(CalibError, match="above the limit"):
        read_image(path, path.name)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_the_scale_of_32_bit_pixels_is_not_guessed(tmp_path, mode):
    with pytest.raises(CalibError, match="no standard scale"):
        saved(Image.new(mode, (1, 1), 200), tmp_path / "x.tiff")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_oddly_typed_exif_tag_does_not_stop_the_rotation(tmp_path, orientation):
    image = Image.radial_gradient("L").crop((0, 0, 24, 16))
    turn = struct.pack("<HHII", 274, 3, 1, orientation)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    for name, tags in (("plain.jpg", [turn]), ("odd.jpg", [turn, resolution_as_text])):
        image.save(
            tmp_path / name,
            exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4),
        )
    with Image.open(tmp_path / "plain.jpg") as plain:
        expected = np.asarray(ImageOps.exif_transpose(plain))
    np.testing.assert_array_equal(read_image(tmp_path / "odd.jpg", "odd.jpg")[..., 0], expected)
