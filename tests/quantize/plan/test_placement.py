import pytest

import calib
from tests.graphs import quantizers, weights
from tests.support import save_model


def placed(tmp_path, nodes, scales):
    """For each quantized edge of an activation, its scale."""
    parameters = {f"w{count}": weights(4, 4 * count, 1, 1) for count in (1, 2, 3)}
    text = (
        f"m (float[1,4,4,4] x) => (y) {{ c = Conv (x, w1)  gate = Sigmoid (c)  a = Mul (c, gate)  {nodes} }}"
    )
    path = save_model(tmp_path / "m.onnx", text, twice=[1.0, 1, 2, 2], **parameters)
    exported = calib.export(path, calib.Table({"x": 1, "c": 1, "gate": 1} | scales))
    assert not exported.float_layers
    found = quantizers(exported).items()
    return {place: float(scale) for place, (name, scale, axis) in found if axis is None and name != "x"}


def test_a_residual_after_silu_has_its_skip_quantized_and_nothing_inside(tmp_path):
    nodes = "d = Conv (a, w1)  g = Sigmoid (d)  e = Mul (d, g)  sum = Add (a, e)  y = Conv (sum, w1)"
    scales = {"a": 2, "d": 3, "g": 4, "e": 5, "sum": 6}
    assert placed(tmp_path, nodes, scales) == {("d", 0): 2, ("sum", 0): 2, ("y", 0): 6}


def test_a_chain_of_max_pools_shares_the_scale_of_its_concat(tmp_path):
    pool = "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
    nodes = f"p = {pool} (a)  q = {pool} (p)  all = Concat <axis = 1> (a, p, q)  y = Conv (all, w3)"
    assert placed(tmp_path, nodes, {"a": 2, "p": 2, "q": 2, "all": 3}) == {
        ("p", 0): 3,
        ("q", 0): 3,
        ("y", 0): 3,
    }


@pytest.mark.parametrize(("joined", "shared"), [(3, 3), (100, 2)])
def test_a_concats_input_shares_its_scale_unless_that_is_far_too_coarse(tmp_path, joined, shared):
    nodes = "b = Conv (a, w1)  both = Concat <axis = 1> (a, b)  y = Conv (both, w2)"
    assert placed(tmp_path, nodes, {"a": 2, "b": joined, "both": joined}) == {
        ("b", 0): shared,
        ("y", 0): joined,
    }


def test_a_split_has_no_pair_and_a_resize_after_a_convolution_has_one(tmp_path):
    nodes = """factors = Cast <to = 1> (twice)  up = Resize (a, , factors)
        one, two = Split <axis = 1> (up)  both = Concat <axis = 1> (two, one)
        y = Conv (both, w1)  z = Conv (up, w1)"""
    scales = {"a": 2, "up": 2, "one": 1, "two": 1, "both": 3}
    assert placed(tmp_path, nodes, scales) == {("up", 0): 2, ("z", 0): 2, ("y", 0): 3}
