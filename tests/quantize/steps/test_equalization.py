import numpy as np
import onnx_ir as ir
import pytest

from calib.graph.load import load_model
from calib.graph.patterns.channels import find_channels
from calib.quantize.steps.equalization import equalized
from tests.graphs import run, sqnr, weights
from tests.support import gaussian, save_model


def equalize_with_random_peaks(model, width):
    names = [name for channels in find_channels(model.ir.graph) for name in channels.tensors]
    peaks = {name: np.tile(np.exp(gaussian(width, seed=seed)), (2, 1)) for seed, name in enumerate(names)}
    return ir.to_proto(equalized(model, dict.fromkeys(names, 5), peaks, cautious=False).ir)


def test_equalizing_changes_channels_but_not_what_a_model_computes(net, images, tmp_path):
    model = load_model(net)
    assert [sorted(each.tensors) for each in find_channels(model.ir.graph)] == [
        ["p", "r", "s"],
        ["a", "c1"],
        ["c2", "flat", "mean", "out", "skip", "sum"],
    ]
    edited = equalize_with_random_peaks(model, 8)
    assert not {each.raw_data for each in edited.graph.initializer if len(each.dims) > 1} & {
        each.raw_data for each in ir.to_proto(model.ir).graph.initializer
    }
    assert sqnr(run(net, x=images)["logits"], run(edited, x=images)["logits"]) > 100


@pytest.mark.parametrize(
    "between",
    [
        "b = Sigmoid (a)",
        "b = Add (a, x)",
        "b = Add (a, two)",
        "b = Clip (a, two)",
        "b = Mul (a, a)",
        "b = Relu (a)  z = Exp (b)",
    ],
)
def test_channels_that_meet_anything_else_are_left_alone(tmp_path, between):
    text = f"m (float[1,4,3,3] x) => (y) {{ a = Conv (x, w)  {between}  y = Conv (b, w) }}"
    path = save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1), two=np.float32(2))
    assert not find_channels(load_model(path).ir.graph)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_clips_bound_is_read_whatever_its_rank(tmp_path, shape):
    text = "m (float[1,4,3,3] x) => (y) { a = Conv (x, w)  b = Clip (a, low, high)  y = Conv (b, w) }"
    bounds = {"low": np.zeros(shape, "f"), "high": np.full(shape, 6, "f")}
    path = save_model(tmp_path / "m.onnx", text, w=weights(4, 4, 1, 1), **bounds)
    assert [each.ceilings for each in find_channels(load_model(path).ir.graph)] == [{"b": 6}]
