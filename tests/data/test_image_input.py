import json

import numpy as np
import pytest
from PIL import Image

from calib import BatchStream, CalibWarning, Preprocess
from calib.data.resize import Geometry
from calib.graph.inputs import InputSpec

IMAGE = InputSpec("images", np.dtype("float32"), (None, 3, 8, 8))
TARGET_SIZE = InputSpec("orig_target_sizes", np.dtype("int64"), (None, 2))
PADDLE = [InputSpec(name, np.dtype("float32"), (None, 2)) for name in ("im_shape", "scale_factor")]
WHOLE = Geometry((20, 40), (20, 40), (0, 0), (20, 40))


@pytest.fixture
def decode(tmp_path):
    Image.new("RGB", (40, 20), "white").save(tmp_path / "wide.png")

    def decoded(preprocess, *beside):
        stream = BatchStream(tmp_path / "wide.png", preprocess=preprocess).for_inputs([*beside, IMAGE])
        return stream.data.feeder.decode(next(stream.data.samples()))

    return decoded


@pytest.mark.parametrize(
    ("preset", "size", "frame"),
    [("unit", [40, 20], WHOLE), ("yolo", [40, 40], Geometry((20, 40), (20, 40), (10, 0), (40, 40)))],
)
def test_a_target_size_puts_the_boxes_in_the_originals_pixels(decode, preset, size, frame):
    row = decode(preset, TARGET_SIZE)
    assert (row.feeds["orig_target_sizes"].tolist(), row.geometry) == ([size], frame)
    assert row.feeds["orig_target_sizes"].dtype == np.int64


def test_paddle_gets_the_inputs_shape_and_the_factors(decode):
    row = decode("unit", *PADDLE)
    assert (row.feeds["im_shape"].tolist(), row.geometry) == ([[8, 8]], WHOLE)
    np.testing.assert_allclose(row.feeds["scale_factor"], [[8 / 20, 8 / 40]])
    assert decode("unit", PADDLE[0]).geometry.canvas == (8, 8)


@pytest.mark.parametrize(("spec", "value"), [(TARGET_SIZE, [40, 20]), (PADDLE[1], [0.4, 0.2])])
def test_a_function_that_fills_the_second_input_states_the_frame(decode, spec, value):
    row = decode(lambda _: {"images": np.zeros((3, 8, 8)), spec.name: np.array(value)}, spec)
    assert row.geometry == WHOLE


@pytest.mark.parametrize(("side", "rows"), [(None, [1] * 4 + [0] * 4), (4, [1, 1, 0, 0])])
def test_a_pixel_mask_leaves_out_the_padding(decode, side, rows):
    spec = InputSpec("pixel_mask", np.dtype("int64"), (None, side, side))
    mask = decode(Preprocess(resize="letterbox-corner"), spec).feeds["pixel_mask"]
    assert mask.tolist() == [[[row] * len(rows) for row in rows]]


def test_detrs_config_takes_the_size_of_a_fixed_model(tmp_path):
    size = {"shortest_edge": 800, "longest_edge": 1333}
    config = {"image_processor_type": "DetrImageProcessor", "size": size, "do_normalize": False}
    (path := tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    Image.new("RGB", (40, 20), "white").save(tmp_path / "wide.png")
    with pytest.warns(CalibWarning, match="stretched"):
        stream = BatchStream(tmp_path / "wide.png", preprocess=path).for_inputs([IMAGE])
    assert (next(iter(stream)) == 1).all()
    assert "800" not in stream.data.preprocessing
    padded = BatchStream(tmp_path / "wide.png", preprocess=Preprocess.read(path, resize="letterbox-corner"))
    assert next(iter(padded.for_inputs([IMAGE]))).mean() == 0.5
