import numpy as np
import pytest

import calib


@pytest.fixture
def command(net, images, tmp_path):
    np.save(tmp_path / "x.npy", images)
    for name in ("old.cache", "old.onnx"):
        (tmp_path / name).write_text("precious")
    return "tune", net, tmp_path / "x.npy", "-o", tmp_path / "old.cache", "--export", tmp_path / "old.onnx"


@pytest.mark.parametrize("stop", [KeyboardInterrupt, MemoryError])
def test_a_search_that_is_cut_short_leaves_the_old_files(cli, command, tmp_path, monkeypatch, stop):
    def fail(*_, **__):
        raise stop

    monkeypatch.setattr("calib.runtime.device.Device.cholesky", fail)
    before = set(tmp_path.iterdir())
    outcome = cli(*command, "--device", "cpu")
    assert outcome.code > 1
    assert "Traceback" not in outcome.err
    assert set(tmp_path.iterdir()) == before
    assert [(tmp_path / name).read_text() for name in ("old.cache", "old.onnx")] == ["precious"] * 2


def test_far_too_little_memory_still_gives_a_result(cli, command, net, images, tmp_path):
    assert cli(*command, "--memory", "1K").code == 0
    assert calib.evaluate(net, tmp_path / "old.onnx", images).sqnr_db > 25
