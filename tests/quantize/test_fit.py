import warnings

import onnx
import pytest
from onnxruntime import quantization

import calib
from calib.graph.load import load_model
from calib.graph.saving import save
from calib.outputs import STRIPPED_MODEL
from calib.quantize.fit import require_fit
from calib.quantize.float16 import float16_model
from calib.quantize.float_model import strip_qdq
from tests.graphs import minmax, residual_net, run, sqnr, weights
from tests.support import save_model


def chain(path, depth):
    """Networks of one family, which name their tensors alike."""
    lines = [f"c{i} = MatMul (r{i}, w)  r{i + 1} = Relu (c{i})" for i in range(depth)]
    text = f"m (float[N,4] r0) => (float[N,4] r{depth}) {{ {' '.join(lines)} }}"
    return load_model(save_model(path / f"{depth}.onnx", text, w=weights(4, 4)))


def table_of(model):
    return calib.Table(dict.fromkeys(model.activations, 0.1))


def test_a_deeper_model_s_table_is_refused_and_a_shallower_one_s_is_named(tmp_path):
    shallow, deep = chain(tmp_path, 9), chain(tmp_path, 17)
    with pytest.raises(calib.CalibError, match="belongs to another model"):
        require_fit(shallow, table_of(deep))
    with pytest.warns(calib.CalibWarning, match="covers only"):
        require_fit(deep, table_of(shallow))


@pytest.mark.filterwarnings("error")
def test_a_table_still_fits_once_the_model_s_head_is_cut_off(tmp_path):
    require_fit(chain(tmp_path, 15), table_of(chain(tmp_path, 17)))


def test_a_model_made_from_older_weights_is_named(net, tmp_path):
    save(float16_model(load_model(net)).model.ir, tmp_path / "made.onnx")
    made, resaved = load_model(tmp_path / "made.onnx"), onnx.load(net)
    resaved.doc_string = "Another file with the same weights."
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        require_fit(load_model(resaved), made)
    with pytest.warns(calib.CalibWarning, match="other weights"):
        require_fit(load_model(residual_net(tmp_path / "net.onnx", gains=2)), made)


def test_a_stripped_model_s_table_is_refused_with_the_original(net, table, images, tmp_path):
    stripped = strip_qdq(load_model(calib.export(net, table).to_proto()))
    save(stripped.model.ir, path := tmp_path / "float.onnx", STRIPPED_MODEL)
    its_table = stripped.table(minmax(path, images))
    assert calib.lint(its_table, model=path) == ()
    with pytest.raises(calib.CalibError, match="stripped"):
        require_fit(load_model(net), its_table)


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtime_s_int32_biases_become_float_for_dla(net, images, tmp_path, per_channel):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": images}])

        def get_next(self):
            return next(self.feeds, None)

    path, settings = tmp_path / "q.onnx", {"ActivationSymmetric": True}
    quantization.quantize_static(net, path, Reader(), per_channel=per_channel, extra_options=settings)
    assert any(each.data_type == onnx.TensorProto.INT32 for each in onnx.load(path).graph.initializer)
    save(strip_qdq(load_model(path)).model.ir, tmp_path / "float.onnx", STRIPPED_MODEL)
    assert not load_model(tmp_path / "float.onnx").has_qdq
    assert sqnr(run(net, x=images)["logits"], run(tmp_path / "float.onnx", x=images)["logits"]) > 30


@pytest.mark.parametrize(
    ("pattern", "floats"),
    [("first", {"first"}), ("Gemm", {"fc"}), ("first_relu", {"second"}), ("MaxPool", {"first", "shortcut"})],
)
def test_what_exclude_keeps_out_of_a_qdq_model_it_keeps_out_of_a_cache(net, table, images, pattern, floats):
    assert set(calib.export(net, table, exclude=pattern).float_layers) == floats
    excluded = calib.collect(net, images).table("minmax", exclude=pattern)
    assert set(calib.export(net, excluded).float_layers) >= floats
    assert not [each for each in calib.lint(excluded, model=net, exclude=pattern) if each.severity != "info"]
