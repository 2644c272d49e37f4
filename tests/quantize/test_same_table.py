"""The same data and options give the same measured table, however it is asked for.

There are more samples than the search draws, and the table needs a repair that depends on which it gets.
"""

import numpy as np
import pytest

import calib
from calib.runtime import choice
from tests.quantize import ruinous
from tests.support import gaussian


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ruinous.unread_outliers(tmp_path_factory.mktemp("same") / "m.onnx")[0]


@pytest.fixture(scope="module")
def x():
    return gaussian(300, 50, 8, seed=1) * np.float32([60, *[1] * 7])


@pytest.fixture(scope="module")
def expected(model, x):
    result = calib.calibrate(model, x, threads=1)
    assert result.to_dict()["measured"]["ranges_moved"]
    return result


def same(result, expected):
    return (result.table, result.sqnr_db) == (expected.table, expected.sqnr_db)


def test_whatever_the_threads_and_the_batches(model, x, expected):
    assert same(calib.calibrate(model, calib.BatchStream(x, batch_size=7), threads=3), expected)


@pytest.mark.slow
def test_from_a_generator(model, x, expected):
    assert same(calib.calibrate(model, (x[at : at + 10] for at in range(0, 300, 10))), expected)


@pytest.mark.slow
def test_after_a_resume(model, x, expected):
    def batches(stop):
        for at in range(0, 300, 10):
            if at == stop:
                raise KeyboardInterrupt
            yield x[at : at + 10]

    with pytest.raises(KeyboardInterrupt):
        calib.calibrate(model, batches(200), checkpoint="c", checkpoint_seconds=1e-9)
    assert 0 < calib.Statistics.read("c").samples <= 200
    assert same(calib.calibrate(model, batches(None), checkpoint="c", resume=True), expected)


@pytest.mark.slow
def test_through_merged_shards(cli, model, x, expected):
    np.save("x.npy", x)
    for shard in range(2):
        assert cli("run", model, "x.npy", "--shard", f"{shard}/2", "--stats", f"{shard}.npz").code == 0
    assert cli("merge", "0.npz", "1.npz", "-o", "all.npz").code == 0
    assert cli("run", model, "x.npy", "--from-stats", "all.npz", "-o", "t").code == 0
    assert calib.Table.read("t") == expected.table


@pytest.mark.slow
@pytest.mark.parametrize("command", [("run",), ("tune",), ("tune", "--export", "q.onnx")])
def test_from_every_command(cli, model, x, expected, command):
    np.save("x.npy", x)
    assert cli(command[0], model, "x.npy", "-o", "t", *command[1:]).code == 0
    assert calib.Table.read("t") == expected.table


@pytest.mark.slow
def test_beside_a_gpu_that_is_not_worth_starting(model, x, expected, monkeypatch):
    """Deciding that reads a sample, which must not pass for a pass over the data."""
    monkeypatch.setattr(choice, "_has_driver", lambda: True)
    result = calib.calibrate(model, x)
    assert same(result, expected)
    assert (result.to_dict()["measured"]["samples"], result.to_dict()["samples_held_out"]) == (48, 64)
