import re

import pytest

from calib.errors import CalibError
from calib.trt.shapes import ShapeOptions, ShapeRange

INPUTS = {"image:0": (-1, 3, -1, -1), "sizes": (-1, 2), "prior": (1, 4)}


def test_shapes_are_written_as_for_trtexec_and_missing_ones_follow_the_usual():
    flags = ShapeOptions(usual=["'image:0':2x3x8x8, sizes:2X2"], largest=["image:0:4x3x16x8", "prior:1x4"])
    assert flags.ranges(INPUTS) == {
        "image:0": ShapeRange((2, 3, 8, 8), (2, 3, 8, 8), (4, 3, 16, 8)),
        "sizes": ShapeRange((2, 2), (2, 2), (2, 2)),
    }


def test_an_only_input_needs_no_name_and_a_free_batch_no_shape():
    assert ShapeOptions(usual=["8x2"]).ranges({"x": (-1, 2)})["x"].usual == (8, 2)
    assert ShapeOptions().ranges({"x": (-1, 2)})["x"].usual == (1, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (ShapeOptions(), "Fill in shapes image:0:?x3x?x?"),
        (ShapeOptions(usual=["1x3x8x8"]), "Say which a shape is for"),
        (ShapeOptions(usual=["size:1x2"]), "Did you mean 'sizes'?"),
        (ShapeOptions(usual=["sizes:1x3"]), "is ?x2, so it cannot be 1x3"),
        (ShapeOptions(usual=["sizes:-1x2"]), "is not a shape"),
        (ShapeOptions(usual=["image:0:0x3x8x8"]), "would be empty at 0x3x8x8"),
        (ShapeOptions(["image:0:2x3x8x8"], ["image:0:1x3x8x8"]), "out of order"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(CalibError, match=re.escape(message)):
        flags.ranges(INPUTS)
