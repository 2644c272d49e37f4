import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib import CalibError, CalibWarning
from calib.data import netpbm


def decoded(data):
    return [
        netpbm.decode(*frame, "x.ppm")
        for frame in netpbm.frames(io.BufferedReader(io.BytesIO(data)), "x.ppm")
    ]


def test_real_files_hold_the_samples_that_netpbm_finds(data):
    rows = list(csv.DictReader((data / "ppm/SOURCES.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == 14
    for row in rows:
        (pixels,) = decoded((data / "ppm" / row["file"]).read_bytes())
        assert pixels.shape[:2] == (int(row["height"]), int(row["width"]))
        assert np.rint(pixels.astype(np.float64) * int(row["maxval"]) / 255).sum() == int(row["sample_sum"])


@st.composite
def images(draw):
    magic, maxval = (
        draw(st.sampled_from(netpbm.MAGICS)),
        draw(st.sampled_from([1, 15, 255, 256, 1023, 65535])),
    )
    shape = (draw(st.integers(1, 3)), draw(st.integers(1, 3)), 3 if magic in (b"P3", b"P6") else 1)
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(0, maxval + 1, shape)
    gaps = st.sampled_from([b" ", b"\n", b"\t", b" \n\n ", b"# P6 12\n", b" #\xa8\r"])
    data = magic + b"".join(draw(gaps) + b"%d" % number for number in (shape[1], shape[0], maxval))
    if magic in (b"P2", b"P3"):
        data += b"".join(draw(gaps) + b"%d" % value for value in values.flat) + b"\n"
    else:
        data += (
            b"\n"
            + values.astype("u1" if maxval < 256 else ">u2").tobytes()
            + draw(st.sampled_from([b"", b"\n"]))
        )
    return data, values * 255 / maxval


@given(st.lists(images(), min_size=1, max_size=3))
def test_any_run_of_images_reads_back(written):
    found = decoded(b"".join(data for data, _ in written))
    for pixels, (_, expected) in zip(found, written, strict=True):
        np.testing.assert_allclose(pixels, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "data",
    [
        b"P5\r\n2 1\r\n255\r\n\n\x07",
        b"P5\n2 1\n255\r\n\x07",
        b"P5 2 1 255#note\n\n\x07",
        b"\xef\xbb\xbfP2\r\n2 1\r\n255\r\n10 007",
    ],
)
def test_the_raster_begins_in_the_right_place(data):
    assert decoded(data)[0].ravel().tolist() == [10, 7]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"GIF89a", "not a Netpbm image"),
        (b"P6\n2 2", "header is cut off"),
        (b"P6\n2 -2\n255\n", "b'-' in place of a number"),
        (b"P6\n0 2\n255\n", "says 0x2"),
        (b"P6\n2 2\n65536\n", "maxval 65536"),
        (b"P6\n2 2\n255\nabc", "has 3 of its 12 bytes"),
        (b"P2\n2 2\n255\n1 2 3", "has 3 of its 4 values"),
        (b"P2\n1 1\n255\n1 2", "holds 2 values"),
        (b"P2\n1 1\n255\n1.5", "not a pixel value"),
        (b"P5\n1 1\n15\n\x10", "value 16, above its maxval of 15"),
        (b"P6\n99999 99999\n255\n", "above the limit"),
    ],
)
def test_damage_is_named(data, message):
    with pytest.raises(CalibError, match=f"x.ppm[: ].*{message}"):
        decoded(data)


def test_bytes_after_the_last_image_are_not_dropped_silently():
    with pytest.warns(CalibWarning, match="extra bytes"):
        assert len(decoded(b"P5 1 1 255 abc")) == 1
