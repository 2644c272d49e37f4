"""`evaluate`, `sensitivity` and `tune` on a card give the CPU's figures, but for roundings that tip over."""

import pytest
from pandas.testing import assert_frame_equal

import calib

pytestmark = pytest.mark.usefixtures("cuda_is_the_card")

DEMO = calib.demo()
DEVICES = ("cuda", "cpu")


@pytest.fixture(scope="module")
def stream():
    return calib.BatchStream(DEMO.images, preprocess=DEMO.preprocess)


@pytest.fixture(scope="module")
def table(stream):
    return calib.collect(DEMO.model, stream, device="cpu").table("mse")


def test_evaluate(stream, table):
    found, expected = (
        calib.evaluate(DEMO.model, table, stream, device=each).to_dict()["results"][0] for each in DEVICES
    )
    assert found["samples"] == expected["samples"]
    assert found["sqnr_db"] == pytest.approx(expected["sqnr_db"], abs=0.2)


def test_sensitivity_on_more_samples_than_go_to_the_card_at_once(stream, table):
    found, expected = (
        calib.sensitivity(DEMO.model, table, stream, samples=37, device=each, threads=5).to_frame()
        for each in DEVICES
    )
    assert_frame_equal(found.set_index("layer"), expected.set_index("layer"), check_like=True, atol=0.1)


def test_tune(stream):
    found, expected = (calib.tune(DEMO.model, stream, device=each, threads=4) for each in DEVICES)
    assert found.to_dict()["method_sqnr_db"] == pytest.approx(expected.to_dict()["method_sqnr_db"], abs=0.3)
    assert found.sqnr_db == pytest.approx(expected.sqnr_db, abs=1)
