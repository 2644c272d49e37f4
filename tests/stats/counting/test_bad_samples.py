"""A sample on which the model fails leaves no count behind."""

import numpy as np
import pytest

import calib
from tests.support import gaussian, save_model

LOOKUP = """g (float[{0},4] x, int64[{0},2] ids) => (float[{0},4] r, float[{0},2] y)
    {{ r = Relu(x)  e = Gather(w, ids)  y = Tanh(e) }}"""


def with_a_bad_index(folder, batch):
    data = {"x": gaussian(8, 4), "ids": np.arange(16).reshape(8, 2) % 10}
    data["x"][5], data["ids"][5] = 1000, 99
    return save_model(folder / "m.onnx", LOOKUP.format(batch), w=gaussian(10)), data


def check_skipping(folder, batch, **options):
    model, data = with_a_bad_index(folder, batch)
    with pytest.warns(
        calib.CalibWarning, match="Skipped a sample: batch 0, sample 5: .*ONNX Runtime cannot run "
    ):
        statistics = calib.collect(model, calib.BatchStream(data, skip_bad=True), threads=1, **options)
    good = {name: np.delete(array, 5, axis=0) for name, array in data.items()}
    assert (statistics.samples, len(statistics.provenance.skipped)) == (7, 1)
    assert statistics.to_frame().equals(calib.collect(model, good, threads=1, **options).to_frame())


@pytest.mark.parametrize("batch", ["N", 4])
@pytest.mark.parametrize("memory", [None, 16])
def test_on_the_cpu(tmp_path, batch, memory):
    with pytest.raises(calib.CalibError, match="ONNX Runtime cannot run "):
        calib.collect(*with_a_bad_index(tmp_path, batch), device="cpu", memory=memory)
    check_skipping(tmp_path, batch, device="cpu", memory=memory)


def test_a_model_that_does_not_load_is_no_samples_fault(tmp_path):
    model = save_model(tmp_path / "m.onnx", "g (float[N,4] x) => (float[N,4] y) { y = MatMul(x, x, x) }")
    with pytest.raises(calib.CalibError, match=r"ONNX Runtime cannot load .*onnxruntime\.$"):
        calib.collect(model, calib.BatchStream(gaussian(2, 1, 4), skip_bad=True), threads=1, device="cpu")
