import shutil

import numpy as np
import onnx
import pytest

import calib
from tests.trt.rtx import require_rtx


@pytest.mark.parametrize(
    "command",
    [
        "diff t t --model m.onnx --html m.png",
        "diff t q.onnx --html q.png",
        "plot t --model m.onnx -o m.png",
        "plot q.onnx -o q.png",
        "convert q.onnx -o q.png",
        "export m.onnx q.onnx -o q.png",
        "export m.onnx q.model -o q.png",
        "eval m.onnx q.onnx x.npy --report q.png",
        "eval m.onnx t x.npy --compare q.onnx --report q.png",
        "build m.onnx q.onnx --arch sm_89 -o q.png",
        "build m.onnx q.onnx --arch sm_89 -o m.engine --report q.png",
    ],
)
def test_external_weights_are_never_replaced(cli, net, images, table, tmp_path, monkeypatch, command):
    if command.startswith("build"):
        require_rtx()
    monkeypatch.chdir(tmp_path)
    table.write("t")
    np.save("x.npy", images)
    calib.export(net, table, "whole.onnx")
    for name, source in (("m", net), ("q", "whole.onnx")):
        onnx.save(
            onnx.load(source),
            f"{name}.onnx",
            save_as_external_data=True,
            location=f"{name}.png",
            size_threshold=0,
        )
    shutil.copy("q.onnx", "q.model")
    weights = tmp_path / command.split()[-1]
    before = weights.read_bytes()
    assert "is also an input" in cli(*command.split()).err
    assert weights.read_bytes() == before


def test_a_model_that_is_read_as_a_table_needs_no_weights(cli, net, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calib.export(net, table, "whole.onnx")
    onnx.save(
        onnx.load("whole.onnx"), "q.onnx", save_as_external_data=True, location="q.data", size_threshold=200
    )
    (tmp_path / "q.data").unlink()
    (tmp_path / "out.onnx").touch()
    assert cli("export", net, "q.onnx", "-o", "out.onnx").code == 0
    assert calib.Table.read("out.onnx") == calib.Table.read("whole.onnx")
