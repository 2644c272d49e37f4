from functools import partial

import numpy as np
import pytest

import calib
from calib.usercode import are_alike, describe_function
from tests.support import gaussian, save_model


def scaled(pixels, scale):
    return pixels / scale


def dividing_by(scale):
    return lambda pixels: pixels / scale


@pytest.mark.parametrize(
    "make", [dividing_by, lambda n: dividing_by(np.full(3, n)), lambda n: partial(scaled, scale=n)]
)
def test_a_function_is_known_by_its_source_and_constants(make):
    one, same, other = (describe_function(make(n)) for n in (1, 1, 2))
    assert are_alike(one, same)
    assert not are_alike(one, other)


def test_a_function_in_version_1_statistics_is_known_by_its_name():
    assert are_alike("function scaled (0123abcd)", describe_function(scaled))
    assert not are_alike("function other (0123abcd)", describe_function(scaled))
    assert not are_alike("function scaled (0123abcd)", "function scaled (4567abcd)")


def test_other_plugin_references_neither_merge_nor_resume(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { y = custom.Scale(x) }"
    model, data = save_model(tmp_path / "m.onnx", text, domains=["custom"]), gaussian(6, 4)

    def collect(factor, shard=(0, 1), **options):
        reference = calib.plugin("Scale")(lambda x: x * factor)
        return calib.collect(
            model, calib.BatchStream(data, shard=shard), plugins=reference, threads=1, **options
        )

    collect(2, (0, 2)).write(first := tmp_path / "first.npz")
    assert calib.merge([first, collect(2, (1, 2))]).samples == 6
    with pytest.raises(calib.CalibError, match="different plugin references"):
        calib.merge([first, collect(3, (1, 2))])
    saving = {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0}
    collect(2, **saving)
    with pytest.raises(calib.CalibError, match="differs in its plugin references"):
        collect(3, resume=True, **saving)
    assert collect(2, resume=True, **saving).samples == 6
