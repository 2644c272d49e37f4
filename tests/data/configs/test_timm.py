import json

import numpy as np
import pytest
from PIL import Image

from calib import BatchStream, CalibError, Preprocess

CONFIG = {
    "input_size": [3, 224, 224],
    "test_input_size": [3, 288, 288],
    "crop_pct": 0.95,
    "test_crop_pct": 1,
    "mean": [0.5, 0.4, 0.3],
    "std": [0.2] * 3,
    "first_conv": "conv1",
    "label_offset": None,
}


@pytest.mark.parametrize(("mode", "width", "left"), [("center", 355, 66), ("squash", 235, 6)])
@pytest.mark.parametrize("nest", [lambda config: {"num_classes": 9, "pretrained_cfg": config}, dict])
def test_the_pixels_are_those_of_timms_evaluation_transform(tmp_path, nest, mode, width, left):
    (tmp_path / "config.json").write_text(json.dumps(nest(CONFIG | {"crop_mode": mode})))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (330, 499, 3), np.uint8))
    image.save(tmp_path / "x.ppm")
    # torchvision rounds a crop's offset: 5.5 to 6, and 65.5 to 66.
    expected = image.resize((width, 235), Image.Resampling.BICUBIC).crop((left, 6, left + 224, 230))
    (found,) = BatchStream(tmp_path / "x.ppm", preprocess=tmp_path / "config.json")
    np.testing.assert_allclose(
        (found[0].transpose(1, 2, 0) * 0.2 + CONFIG["mean"]) * 255, expected, atol=1.01
    )


@pytest.mark.parametrize(
    "change",
    [
        {"crop_mode": "border"},
        {"crop_border_pixels": 4},
        {"input_size": [4, 8, 8]},
        {"input_size": [3, 8, 16]},
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": CONFIG | change}))
    with pytest.raises(CalibError, match=f"'{next(iter(change))}'"):
        Preprocess.read(tmp_path / "config.json")


def test_a_number_that_no_float_holds_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"mean": [10**400]}))
    with pytest.raises(CalibError, match=r"config\.json: mean is"):
        Preprocess.read(tmp_path / "config.json")
