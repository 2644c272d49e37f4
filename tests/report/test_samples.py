import base64
import io

import numpy as np
import pytest
from PIL import Image

from calib.data.sample import Held, Sample
from calib.judge.judge import Change, Mark
from calib.report.samples import exhibit

NO_IMAGE = Sample("s", Held({"x": np.zeros(5)}))


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.url.partition(",")[2]))))


def test_a_class_has_one_colour_in_both_masks_and_the_changed_pixels_show():
    before, after = np.zeros((2, 8, 12), int)
    before[:2], after[:2], after[7, 3] = 150, 150, 7
    fp32, quantized, changed = map(pixels, exhibit(Change(NO_IMAGE, "", maps=(before, after))).pictures)
    assert np.argwhere((fp32 != quantized).any(-1)).tolist() == np.argwhere(changed).tolist() == [[7, 3]]
    assert len(np.unique(quantized.reshape(-1, 3), axis=0)) == 3


@pytest.mark.parametrize("shape", [(16, 24), (1, 16, 24), (3, 16, 24)])
def test_images_share_the_float_models_scale(shape):
    before = np.broadcast_to(np.linspace(0, 1, 24), shape)
    after = before / 2
    after[..., 0, 0] = np.nan
    fp32, quantized, error = exhibit(Change(NO_IMAGE, "", images=(before, after))).pictures
    assert pixels(quantized).mean() == pytest.approx(pixels(fp32).mean() / 2, abs=2)
    assert error.title.endswith("0.5")


def test_only_the_tokens_that_differ_are_marked():
    fp32, quantized = exhibit(Change(NO_IMAGE, "", texts=("INT8 cache", "INTB cacho"))).texts
    assert [[text for text, differs in runs if differs] for runs in (fp32, quantized)] == [
        ["8", "e"],
        ["B", "o"],
    ]
    assert "".join(text for text, _ in quantized) == "INTB cacho"


def test_the_labels_of_boxes_in_one_place_do_not_cover_each_other():
    sample = Sample("s", Held(np.zeros((48, 64, 3), np.uint8)))
    marks = [Mark((0.1, 0.2, 0.4, 0.9), "dog 0.90", fate) for fate in ("lost", "kept", "invented")]
    kept, lost, invented = exhibit(Change(sample, "", marks)).pictures[0].boxes
    assert (lost.left, lost.top, lost.right, lost.bottom) == (64, 96, 256, 432)
    assert kept.baseline is None
    assert lost.baseline + 20 < invented.baseline < invented.bottom
